"""Thinking, tools and text as the server's clients get them, from models with scripted answers."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from support.chat_models import GEMMA, QWEN
from support.scripts import (
    AWKWARD_TEXT,
    GREETING,
    PATCH,
    SCRIPTED_GEMMA,
    SCRIPTED_QWEN,
    THOUGHT,
    WEATHER_ARGUMENTS,
    WEATHER_SCHEMA,
    WEATHER_TOOL,
)
from support.server import user

PUBLISHED = {SCRIPTED_QWEN: "qwen3.6", SCRIPTED_GEMMA: "gemma4-2026-07"}
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
CLOCK_TOOL = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}


class Speaker:
    def __init__(self, server, model):
        self.server, self.model = server, model

    def say(self, script, messages="Hello", **fields):
        """The answer's text, thinking, calls and finish reason, which a stream of it must join to."""
        messages = [user(messages)] if isinstance(messages, str) else messages
        body = {"messages": messages, "logit_bias": self.model.bias(script), "seed": 1, **fields}
        (choice,) = self.server.call("/v1/chat/completions", body)["choices"]
        message = choice["message"]
        calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", [])]
        whole = message["content"], message.get("reasoning_content", ""), calls, choice["finish_reason"]
        assert join_chunks(self.server.stream("/v1/chat/completions", body)) == whole
        return whole

    def prompt(self, messages, **fields):
        return self.server.call("/apply-template", {"messages": messages, **fields})["prompt"]

    def count(self, messages):
        return self.server.chat(messages, max_tokens=1)["usage"]["prompt_tokens"]

    def tokenize(self, text, **fields):
        return self.server.call("/tokenize", {"content": text, **fields})["tokens"]


def join_chunks(events):
    first, *chunks, last, done = events
    assert (first["choices"][0]["delta"]["role"], last["choices"][0]["delta"], done) == ("assistant", {}, "[DONE]")
    assert "timings" in last
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
        assert ("id" in call) == ("name" in call["function"]) == (call["index"] == len(calls))
        if "id" in call:
            calls.append([call["function"]["name"], ""])
        calls[call["index"]][1] += call["function"]["arguments"]
    content, reasoning = ("".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning_content"))
    return content, reasoning, calls, last["choices"][0]["finish_reason"]


@pytest.fixture(scope="module")
def start(serve_for_module, tiny_models):
    @functools.cache
    def speaker(model, *flags):
        return Speaker(serve_for_module("-m", tiny_models.path(model), "-t", 1, *flags), model)

    return speaker


@pytest.fixture(params=["own", "published"])
def speaker_of(request, start):
    """With the file's template, which the tests wrote, or else with the publisher's."""
    if request.param == "own":
        return start
    folder = request.getfixturevalue("shared") / "data/templates"
    return lambda model: start(model, "--chat-template-file", folder / f"{PUBLISHED[model]}.jinja")


@pytest.fixture
def qwen(speaker_of):
    return speaker_of(SCRIPTED_QWEN)


@pytest.fixture
def gemma(speaker_of):
    return speaker_of(SCRIPTED_GEMMA)


def test_gemma_has_one_bos_and_ends_its_turn_unseen(gemma):
    tokens = gemma.tokenize(gemma.prompt([user("Hello")]))
    assert (tokens[0], tokens.count(tokens[0])) == (GEMMA.tokens.index("<bos>"), 1)
    assert gemma.count("Hello") == len(tokens)
    assert gemma.say("greeting") == (GREETING, "", [], "stop")
    assert gemma.say("eos") == ("By EOS.", "", [], "stop")
    content, _, calls, finish = gemma.say("call", tools=[WEATHER_TOOL])
    assert (content, len(calls), finish) == ("", 1, "tool_calls")


def test_gemmas_thinking_follows_each_request(gemma):
    assert gemma.say("thought", **THINKS) == ("Thought through.", THOUGHT, [], "stop")
    assert "<|think|>" in gemma.prompt([user("Hello")], **THINKS)
    assert "<|think|>" not in gemma.prompt([user("Hello")])


def test_the_template_is_the_files_own(start):
    template = start(SCRIPTED_GEMMA).server.call("/props")["chat_template"]
    assert template == GEMMA.keys()["tokenizer.chat_template"]


def test_several_system_messages_are_fitted_to_the_template(qwen):
    history = [{"role": "developer", "content": "One."}, {"role": "developer", "content": "Two."}, user("Hello")]
    later = [*history, {"role": "system", "content": "Three."}]
    assert qwen.say("greeting", later)[0] == GREETING
    start = qwen.prompt(history, add_generation_prompt=False)
    assert start.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>")
    assert qwen.prompt(later).startswith(f"{start}<|im_start|>user\nThree.<|im_end|>")

    refused = qwen.server.request("/v1/chat/completions", {"messages": history[:1]})
    assert refused.status == 400 and "No user query found in messages." in refused.json["error"]["message"]


def test_a_call_inside_the_thinking_counts_and_a_mention_does_not(qwen):
    content, reasoning, [(name, arguments)], finish = qwen.say("call_in_thought", tools=[WEATHER_TOOL])
    assert (content, reasoning, name, finish) == ("", "No time to finish.", "weather", "tool_calls")
    assert json.loads(arguments) == WEATHER_ARGUMENTS
    assert qwen.say("mention", tools=[WEATHER_TOOL]) == (
        "No call.",
        "I could write <tool_call> but need not.",
        [],
        "stop",
    )


def test_the_schema_types_the_arguments(qwen, gemma):
    def arguments(speaker, tool):
        [(_, text)] = speaker.say("call", tools=[tool])[2]
        return json.loads(text)

    assert arguments(qwen, WEATHER_TOOL) == WEATHER_ARGUMENTS
    all_text = {"type": "object", "properties": {key: {"type": "string"} for key in WEATHER_ARGUMENTS}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": all_text}}
    assert arguments(qwen, tool) == {"zip": "02134", "days": "30", "tags": '["a"]'}
    assert arguments(gemma, WEATHER_TOOL) == {"zip": AWKWARD_TEXT, "days": 30}


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("model", PUBLISHED, ids=PUBLISHED.values())
def test_constraints_hold_from_the_end_of_the_thinking(start, model, thinks):
    def say(**fields):
        script = "thought" if model is SCRIPTED_GEMMA else "greeting"
        answer = start(model).say(script, chat_template_kwargs={"enable_thinking": thinks}, max_tokens=500, **fields)
        assert answer[1] == (THOUGHT if thinks else "")
        return answer

    for choice, tools in (("required", [WEATHER_TOOL]), (WEATHER_TOOL, [CLOCK_TOOL, WEATHER_TOOL])):
        _, _, [(name, arguments)], finish = say(tools=tools, tool_choice=choice, parallel_tool_calls=False)
        assert (name, finish) == ("weather", "tool_calls")
        jsonschema.validate(json.loads(arguments), WEATHER_SCHEMA)
    content, _, _, finish = say(response_format={"type": "json_schema", "json_schema": {"schema": WEATHER_SCHEMA}})
    jsonschema.validate(json.loads(content), WEATHER_SCHEMA)
    assert finish == "stop"


def test_a_schema_that_cannot_be_enforced_is_refused(start):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}}}
    body = {"messages": [user("Hello")], "response_format": wanted, "stream": True}
    refused = start(SCRIPTED_QWEN).server.request("/v1/chat/completions", body)
    assert refused.status == 400 and "uniqueItems" in refused.json["error"]["message"]


@pytest.mark.parametrize("choice", ["auto", pytest.param("required", marks=pytest.mark.sanitized)])
def test_a_hundred_large_tools_reach_the_prompt_and_one_is_called(start, choice):
    def tool(number):
        properties = {f"text{i}": {"type": "string", "maxLength": 10000, "pattern": r"^(?!x)\w+$"} for i in range(26)}
        properties["tree"] = {"$ref": "#/$defs/tree"}
        tree = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "uniqueItems": True}
        schema = {"type": "object", "properties": properties, "$defs": {"tree": tree}}
        return {"type": "function", "function": {"name": f"t{number}", "parameters": schema}}

    tools = [*map(tool, range(99)), WEATHER_TOOL]
    assert len(json.dumps(tools)) > 200_000
    qwen = start(SCRIPTED_QWEN)
    assert len(qwen.prompt([user("Hello")], tools=tools)) > 200_000
    fields = {"tools": tools, "tool_choice": choice, "chat_template_kwargs": {"only_names": True}}
    [(name, arguments)] = qwen.say("call", **fields)[2]
    assert (name, json.loads(arguments)) == ("weather", WEATHER_ARGUMENTS)
    if choice == "auto":
        # Sixteen of these are more than may be parsed at once, and must wait rather than be refused.
        with ThreadPoolExecutor(16) as pool:
            answers = pool.map(lambda _: qwen.server.chat("Hello", **fields)["choices"][0]["message"], range(16))
            assert {answer["content"] for answer in answers} == {GREETING}


@pytest.mark.parametrize("quoted", ["<|im_end|>", "</think>"])
def test_quoted_special_tokens_stay_text(qwen, quoted):
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}

    def count(text):
        result = {"role": "tool", "tool_call_id": "1", "content": f"1{text}1"}
        return qwen.count([user(f"1{text}1"), {"role": "assistant", "tool_calls": [call]}, result])

    assert qwen.tokenize(quoted) == [QWEN.tokens.index(quoted)]
    spelt_out = len(qwen.tokenize(quoted[:-1])) + 1
    assert count(quoted) - count("") == 2 * spelt_out


@pytest.mark.sanitized
def test_a_call_that_is_cut_short_finishes_with_length(qwen):
    length = len(SCRIPTED_QWEN.scripts["call"])
    finishes = [qwen.say("call", tools=[WEATHER_TOOL], max_tokens=count)[3] for count in range(length + 1)]
    assert finishes == ["length"] * length + ["tool_calls"]


@pytest.mark.sanitized
def test_the_conversation_goes_on_after_a_call_that_another_server_cut_short(qwen, gemma):
    for speaker in (qwen, gemma):
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"zip":"021'}}
        result = {"role": "tool", "tool_call_id": "1", "content": "Bad JSON"}
        messages = [user("Hello"), {"role": "assistant", "tool_calls": [call]}, result]
        assert "zip" in speaker.prompt(messages)
        assert speaker.server.chat(messages, max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.sanitized
def test_every_chunk_is_utf8(start):
    qwen = start(SCRIPTED_QWEN)
    assert qwen.say("emoji", reasoning_effort="none")[0] == "Hi 😀 and \ufffd bye."
    assert qwen.say("emoji", reasoning_effort="none", max_tokens=2, logprobs=True)[0] == "Hi \ufffd"
    body = {"prompt": "Hello", "logit_bias": SCRIPTED_QWEN.bias("emoji"), "n_probs": 3}
    pieces = [event["content"] for event in qwen.server.stream("/completion", body)]
    assert pieces == ["Hi ", "😀 and ", "\ufffd", " bye.", ""]
    assert qwen.server.call("/detokenize", {"tokens": [0xF0, 0x21]}) == {"content": "\ufffd!"}


@pytest.mark.sanitized
def test_the_custom_and_namespaced_tools_of_codex_are_accepted(qwen):
    read = {
        "type": "function",
        "name": "read",
        "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
    }
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: x"},
        },
        {"type": "namespace", "name": "files", "tools": [read]},
        {"type": "web_search"},
    ]

    def call(script):
        body = {"input": "Hello", "tools": tools, "logit_bias": SCRIPTED_QWEN.bias(script)}
        item = qwen.server.call("/v1/responses", body)["output"][-1]
        streamed = [event["item"] for event in qwen.server.stream("/v1/responses", body) if "item" in event][-1]
        assert streamed | {"id": item["id"], "call_id": item["call_id"]} == item
        return item

    patch, namespaced = call("patch"), call("namespaced")
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    assert (namespaced["type"], namespaced["namespace"], namespaced["name"]) == ("function_call", "files", "read")
    assert json.loads(namespaced["arguments"]) == {"path": "a.txt"}
    assert qwen.server.log.count("a hosted tool is left out: web_search") == 1

    result = {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done"}
    again = qwen.server.call("/v1/responses", {"input": [user("Hello"), patch, result], "tools": tools})
    assert again["output"][-1]["content"][0]["text"] == GREETING


def test_a_last_assistant_message_is_continued(qwen):
    messages = [user("Count"), {"role": "assistant", "content": "Zero."}]
    assert qwen.prompt(messages).endswith("Zero.")
    assert qwen.say("plain", messages) == ("One, two, three.", "", [], "stop")


def test_flags_set_what_a_request_starts_from(start):
    flags = ("-n", 4, "--reasoning-format", "none", "--chat-template-kwargs", '{"only_names": true}', "--top-k", 7)
    qwen = start(SCRIPTED_QWEN, *flags, "--no-cache-prompt")
    content, reasoning, _, finish = qwen.say("greeting")
    assert (content.removeprefix("<think>").strip(), reasoning, finish) == (
        f"{THOUGHT}\n</think>\n\nHello",
        "",
        "length",
    )
    assert qwen.say("greeting", max_tokens=20, reasoning_format="deepseek") == (GREETING, THOUGHT, [], "stop")
    assert "zip" not in qwen.prompt([user("Hello")], tools=[WEATHER_TOOL], **THINKS)
    assert "zip" in qwen.prompt([user("Hello")], tools=[WEATHER_TOOL], chat_template_kwargs={"only_names": False})
    assert qwen.server.call("/props")["default_generation_settings"]["params"]["top_k"] == 7
    assert qwen.server.chat("Hello")["timings"]["cache_n"] == 0
    assert qwen.server.chat("Hello", cache_prompt=True)["timings"]["cache_n"] > 0


def test_the_reasoning_budget_forces_its_message(start):
    qwen = start(SCRIPTED_QWEN, "--reasoning-budget", 2, "--reasoning-budget-message", "Enough.")
    content, reasoning, _, _ = qwen.say("endless", max_tokens=20)
    assert (reasoning, content[:10]) == ("On and on Enough.", "On and on ")


@pytest.mark.real_model
def test_the_trained_granite_calls_a_tool_unforced(serve, granite):
    """It writes <tool_call>, not the token that it is told to. Its default system prompt would hold today's date."""
    system = "You have tools. To use them, respond with <|tool_call|> followed by a JSON list of the calls."
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": schema}}
    messages = [{"role": "system", "content": system}, user("What is the weather in Paris?")]
    body = {"messages": messages, "tools": [tool], "temperature": 0, "max_tokens": 40}
    (choice,) = serve("-m", granite, "-c", 512).call("/v1/chat/completions", body)["choices"]
    (call,) = (call["function"] for call in choice["message"]["tool_calls"])
    assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Paris"})
