"""A prompt processes only what is new, and gets the answer that it would have got from the start."""

import functools
import random
from dataclasses import replace
from itertools import pairwise, takewhile

import pytest

from support.chat_models import CHATTY_GEMMA, CHATTY_QWEN, GEMMA, QWEN, Chatty
from support.scripts import WEATHER_TOOL
from support.server import user
from support.tiny_models import Llama, random_tokens
from support.tiny_qwen4 import Qwen4

TURN_MARKS = {QWEN: "<|im_start|>", GEMMA: "<|turn>"}
PUBLISHED = {QWEN: "qwen3.6", GEMMA: "gemma4-2026-07"}
STATEFUL = pytest.mark.parametrize("model", [CHATTY_QWEN, CHATTY_GEMMA], ids=["qwen35moe", "gemma4"])
# Pieces of 32 keep Gemma's ring of keys far shorter than any of these prompts.
SIZES = ("-c", 4096, "-ub", 32, "-t", 1, "--metrics")


def prose(seed: int, words: int = 20) -> str:
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghij", k=4)) for _ in range(words))


def system(text: str) -> dict:
    return {"role": "system", "content": text}


class Talker:
    """Checks each answer against a server that reuses nothing."""

    def __init__(self, server, plain, model):
        self.server, self.plain = server, plain
        self.turn_start = model.format.tokens.index(TURN_MARKS[model.format])
        # Only letters, so that an answer is the same text when it comes back.
        self.fields = {"logit_bias": {str(letter): 30 for letter in b"klmnopqrst"}, "temperature": 0, "max_tokens": 16}
        self.fields |= {
            "top_logprobs": 1,
            "thinking_budget_tokens": 6,
            "chat_template_kwargs": {"enable_thinking": True},
        }

    def say(self, messages, **fields):
        """The answer as a message, and the timings."""
        answers = [server.chat(messages, **self.fields | fields) for server in (self.server, self.plain)]
        ours, expected = (
            [entry["logprob"] for entry in answer["choices"][0]["logprobs"]["content"]] for answer in answers
        )
        assert ours == pytest.approx(expected, abs=2e-3) and answers[1]["timings"]["cache_n"] == 0
        return answers[0]["choices"][0]["message"], answers[0]["timings"]

    def tokenize(self, text):
        return self.server.call("/tokenize", {"content": text})["tokens"]

    def last_shared_turn(self, *conversations, **fields):
        """Where the last turn starts that comes before the first difference."""
        bodies = [self.fields | fields | {"messages": messages} for messages in conversations]
        prompts = [self.tokenize(self.server.call("/apply-template", body)["prompt"]) for body in bodies]
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(*prompts, strict=False))
        return max(at for at, (token, _) in enumerate(shared) if token == self.turn_start)


@pytest.fixture(scope="module")
def start(serve_for_module, tiny_models):
    def serve(model, *flags):
        return serve_for_module("-m", tiny_models.path(model), *SIZES, *flags)

    plain = functools.cache(serve)

    def talker(model, *flags, template=()):
        return Talker(serve(model, *template, *flags), plain(model, *template, "--no-cache-prompt"), model)

    return talker


@pytest.fixture(params=["own", "published"])
def template(request, model):
    if request.param == "own":
        return ()
    return "--chat-template-file", request.getfixturevalue("shared") / f"data/templates/{PUBLISHED[model.format]}.jinja"


@STATEFUL
def test_each_change_resumes_from_the_boundary_before_it(start, model, template):
    talker = start(model, "--cache-ram", 0, template=template)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"zip": "1"}'}}
    first = [system(prose(0, 40)), user(prose(1))]
    answer, _ = talker.say(first, tools=[WEATHER_TOOL])
    thought = answer | {"reasoning_content": prose(2)}
    second = [*first, thought, user(prose(3))]
    in_tools = [*second, thought | {"tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": prose(4)}]
    after_tools = [*in_tools, thought, user(prose(5))]
    edited = [*after_tools[:-1], user(prose(5) + " No, wait.")]
    new_chat = [first[0], user(prose(6))]

    for step, (earlier, messages) in enumerate(pairwise([first, second, in_tools, after_tools, edited, new_chat])):
        boundary = talker.last_shared_turn(earlier, messages, tools=[WEATHER_TOOL])
        assert talker.say(messages, tools=[WEATHER_TOOL])[1]["cache_n"] >= boundary > 200, step


@STATEFUL
def test_ten_turns_process_only_their_new_text_and_the_last_answer(start, model, template):
    talker = start(model, "--cache-ram", 0, "--ctx-checkpoints", 1, template=template)
    messages, new_text = [system(prose(0))], prose(0)
    for turn in range(1, 11):
        messages.append(user(prose(turn, 8)))
        answer, timings = talker.say(messages)
        assert timings["prompt_n"] <= len(talker.tokenize(new_text + messages[-1]["content"])) + 64, turn
        assert bool(answer.get("reasoning_content")) == (model.format is QWEN) and answer["content"]
        messages.append(answer)
        new_text = answer["content"]
    assert timings["cache_n"] > 500


@pytest.mark.parametrize("cache_mib", [0, pytest.param(16, marks=pytest.mark.sanitized)])
@STATEFUL
def test_a_conversation_comes_back_after_a_title_request(start, model, cache_mib):
    def stamped(value):
        return system(f"x-anthropic-billing-header: cc_version=2.1; cch={value};\n{prose(0)}")

    talker = start(model, "--cache-ram", cache_mib)
    first = [stamped("a1b2c"), user(prose(1))]
    answer, _ = talker.say(first)
    talker.say([user("Give it a title.")])
    second = [stamped("9f8e7"), first[1], answer, user(prose(2))]
    reused = talker.say(second)[1]["cache_n"]
    assert reused >= talker.last_shared_turn(first, second) > 200 if cache_mib else reused == 0


@pytest.mark.parametrize(
    "model",
    [CHATTY_QWEN, CHATTY_GEMMA, Chatty(Qwen4.narrow(), QWEN), Chatty(Llama.narrow(), QWEN)],
    ids=lambda model: model.architecture,
)
def test_any_order_of_turns_edits_and_evictions_gives_the_right_answers(start, model):
    talker = start(model, "--cache-ram", 1, "-np", 2, "--spec-draft-n-max", 1, "--spec-draft-n-min", 1)
    rng = random.Random(1)
    conversations = [[system(prose(number % 2, 10))] for number in range(6)]
    reused = saved = 0
    for turn in range(30):
        messages = rng.choice(conversations)
        del messages[1 + 2 * rng.choice([0, 1, 2, 2, 2]) :]
        messages.append(user(prose(turn, rng.randint(1, 12))))
        answer, timings = talker.say(messages, max_tokens=8)
        messages.append(answer)
        reused += timings["cache_n"]
        metrics = talker.server.metrics()
        saved = max(saved, metrics["saved_conversations"])
        assert metrics["saved_bytes"] <= 1 << 20
    assert reused > 1000 and 1 < saved < 15


@STATEFUL
def test_plain_text_that_grows_is_reused(serve, tiny_models, model):
    server = serve("-m", tiny_models.path(model), *SIZES)
    prompt = random_tokens(200)
    answer = server.complete(prompt, 10)["tokens"]
    assert server.complete([*prompt, *answer, 1], 1)["timings"]["cache_n"] == 209
    assert server.complete([*prompt[:-2], 2, 3, 4], 1)["timings"]["cache_n"] == 200 - 4


@pytest.mark.emulated
@STATEFUL
def test_checkpoints_and_saved_conversations_go_to_and_from_a_device(serve, tiny_models, model):
    flags = ("-c", 64, "-ub", 4, "--cache-ram", 1, "--metrics")
    server = serve("-m", tiny_models.path(replace(model.recipe, layer_count=2), "Q8_0"), *flags, backend="emulated")
    prompt = random_tokens(28)
    first, _, again = (server.complete(tokens, 2, seed=1, n_probs=2) for tokens in (prompt, [1, 2, 3], prompt))
    assert again["timings"]["cache_n"] == 28 - 4
    assert again["completion_probabilities"] == first["completion_probabilities"]
