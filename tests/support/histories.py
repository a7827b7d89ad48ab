"""Seeded histories as untidy as agents leave them, in each of the three chat APIs."""

import json
import random

from support.request_driver import CHAT, MESSAGES, RESPONSES

# What a text may quote between its two words. Templates search for most of these.
QUOTES = [" ", " ", " ", "\n\n", " 世界 ", ' "\\ ', "</think>", "<think>", "<|channel>", "<channel|>", "<|im_end|>"]
QUOTES += ["<tool_response>", "<|channel|>final<|message|>"]
SPELLINGS = {
    "system": ["system", "system", "developer", "System"],
    "user": ["user", "user", "user", "User", "human", " USER "],
    "assistant": ["assistant", "assistant", "assistant", "Assistant", "model", "ai"],
}
SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "A text."}}, "required": ["x"]}
FUNCTION = {"name": "look", "description": "Looks."}
IMAGE = "data:image/png;base64,iVBORw0KGgo="


class History:
    """`words` must all reach the prompt. Each is made up, and is in the request once."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.words: list[str] = []
        self.call_count = 0

    def text(self) -> str:
        self.words += [f"w{len(self.words)}a", f"w{len(self.words)}z"]
        return self.rng.choice(QUOTES).join(self.words[-2:])

    def role(self, meaning: str) -> str:
        return self.rng.choice(SPELLINGS[meaning])

    def content(self, part_type: str, image: dict | None = None):
        if self.rng.random() < 0.6:
            return self.text()
        parts = [{"type": part_type, "text": self.text()} for _ in range(self.rng.randint(1, 2))]
        return [*parts, image] if image and self.rng.random() < 0.5 else parts

    def arguments(self) -> dict:
        return {"x": self.text()} | ({"more": [{"deep": self.text()}, 1]} if self.rng.random() < 0.3 else {})

    def arguments_text(self) -> str:
        text = json.dumps(self.arguments())
        return text.removesuffix("}") if self.rng.random() < 0.15 else text

    def ids(self) -> tuple[list[str], list[str]]:
        """Of some calls and of their results, which may be out of order, missing, or for another call."""
        first, self.call_count = self.call_count, self.call_count + self.rng.choice([1, 1, 2, 3])
        calls = [f"call_{number}" for number in range(first, self.call_count)]
        results = self.rng.sample(calls, len(calls) - (self.rng.random() < 0.15))
        if self.rng.random() < 0.15:
            results.insert(self.rng.randint(0, len(results)), "lost")
        return calls, results

    def kinds(self) -> list[str]:
        """In any order, but with a question somewhere, since Qwen's templates refuse a history with none."""
        kinds = self.rng.choices(["system", "user", "assistant", "round", "stray"], [2, 3, 3, 4, 1], k=7)
        kinds = kinds[: self.rng.randint(1, len(kinds))]
        kinds.insert(self.rng.choice([0, 0, self.rng.randint(0, len(kinds))]), "user")
        return ["system"] * self.rng.randint(0, 2) + kinds

    def chat_turn(self, kind: str) -> list[dict]:
        def result(call_id: str) -> dict:
            content = self.content("text", {"type": "image_url", "image_url": {"url": IMAGE}})
            if self.rng.random() < 0.2:
                return {"role": "function", "name": "look", "content": content}
            return {"role": "tool", "tool_call_id": call_id, "content": content}

        if kind == "stray":
            return [result("lost")]
        if kind != "round":
            nothing = self.rng.choice([{}, {}, {"tool_calls": []}, {"tool_calls": None}])
            return [{"role": self.role(kind), "content": self.content("text")} | nothing]
        calls, results = self.ids()
        caller = {"role": self.role("assistant"), "content": self.text() if self.rng.random() < 0.5 else None}
        caller |= self.rng.choice([{}, {"reasoning_content": "Hm."}, {"reasoning": "Hm."}])
        functions = [{"name": "look", "arguments": self.arguments_text()} for _ in calls]
        if len(calls) == 1 and self.rng.random() < 0.2:
            caller["function_call"] = functions[0]
        else:
            pairs = zip(calls, functions, strict=True)
            caller["tool_calls"] = [{"id": i, "type": "function", "function": function} for i, function in pairs]
        return [caller, *map(result, results)]

    def responses_turn(self, kind: str) -> list[dict]:
        def result(call_id: str) -> dict:
            output = self.content("input_text", {"type": "input_image", "image_url": IMAGE})
            return {"type": "function_call_output", "call_id": call_id, "output": output}

        if kind == "stray":
            return [result("lost")]
        if kind != "round":
            return [{"role": self.role(kind), "content": self.content("input_text")}]
        calls, results = self.ids()
        items = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}]
        if self.rng.random() < 0.3:
            items.append({"type": "web_search_call", "action": {"type": "search", "query": self.text()}})
        if self.rng.random() < 0.5:
            items.append({"role": "assistant", "content": self.content("output_text")})
        items += [
            {"type": "function_call", "call_id": i, "name": "look", "arguments": self.arguments_text()} for i in calls
        ]
        return items + [result(i) for i in results]

    def messages_turn(self, kind: str) -> list[dict]:
        def result(call_id: str) -> dict:
            content = self.content("text", {"type": "tool_reference", "tool_name": "look"})
            return {"type": "tool_result", "tool_use_id": call_id, "content": content}

        if kind == "stray":
            return [{"role": "user", "content": [result("lost")]}]
        if kind != "round":
            return [{"role": self.role(kind), "content": self.content("text")}]
        calls, results = self.ids()
        blocks = [{"type": "thinking", "thinking": "Hm.", "signature": ""}]
        if self.rng.random() < 0.3:
            blocks.append({"type": "server_tool_use", "id": "s", "name": "web_search", "input": self.arguments()})
        if self.rng.random() < 0.5:
            blocks.append({"type": "text", "text": self.text()})
        blocks += [{"type": "tool_use", "id": i, "name": "look", "input": self.arguments()} for i in calls]
        answers = [result(i) for i in results]
        if self.rng.random() < 0.4 or not answers:
            answers.insert(self.rng.randint(0, len(answers)), {"type": "text", "text": self.text()})
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": answers}]

    def body(self, path: str) -> dict:
        turn, key, tool = {
            CHAT: (self.chat_turn, "messages", {"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}),
            RESPONSES: (self.responses_turn, "input", {"type": "function", "parameters": SCHEMA} | FUNCTION),
            MESSAGES: (self.messages_turn, "messages", FUNCTION | {"input_schema": SCHEMA}),
        }[path]
        body = {key: [item for kind in self.kinds() for item in turn(kind)]}
        if self.rng.random() < 0.6:
            body["tools"] = [tool]
        if self.rng.random() < 0.5:
            body["chat_template_kwargs"] = {"enable_thinking": self.rng.random() < 0.5}
        return body
