"""The largest requests and answers are served, and the memory for them stays within the plan."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.chat_models import CHATTY_QWEN, GEMMA, Chatty
from support.scripts import SCRIPTED_QWEN
from support.server import user
from support.tiny_gemma import Gemma4

MIB = 1 << 20
CHAT = "/v1/chat/completions"
PARSER_BYTES = 512 * MIB
PROSE = "the river and the stone "


@pytest.fixture(scope="module")
def server(serve_for_module, tiny_models):
    return serve_for_module("-m", tiny_models.path(CHATTY_QWEN), "-c", 256, "-t", 1)


@pytest.fixture(scope="module")
def scripted(serve_for_module, tiny_models):
    return serve_for_module("-m", tiny_models.path(SCRIPTED_QWEN), "-c", 8192, "-t", 1)


@contextmanager
def growing_at_most(server, most_bytes):
    """Checks the peak of resident memory, as the kernel saw it, and that the server gives the memory back."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    before = server.memory("VmRSS")
    yield
    assert server.memory("VmHWM") - before <= most_bytes
    assert server.memory("VmRSS") - before <= 24 * MIB


def prompt_tokens(server, path, body) -> int:
    """Of a request that is read to its end, and then does not fit the slot."""
    error = server.request(path, body).json["error"]
    assert error["type"] == "exceed_context_size_error", error
    return error["n_prompt_tokens"]


def chat_calls(count):
    messages = [user("Go.")]
    for number in range(count):
        call = {"id": f"call_{number}", "function": {"name": "f", "arguments": json.dumps({"x": f"ls {number}"})}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "ok"}
        messages += [{"role": "assistant", "content": None, "tool_calls": [call]}, result]
    return CHAT, {"messages": messages}


def anthropic_calls(count):
    messages = [user("Go.")]
    for number in range(count):
        call = {"type": "tool_use", "id": f"toolu_{number}", "name": "f", "input": {"x": f"ls {number}"}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": [{"type": "text", "text": "ok"}]}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return "/v1/messages", {"messages": messages}


HISTORIES = {
    "one_line": lambda: (CHAT, {"messages": [user(PROSE * 210_000)]}),
    "one_word": lambda: (CHAT, {"messages": [user("abcdefgh" * 262_144)]}),
    "escaped_chinese": lambda: (CHAT, {"messages": [user("世界和平" * 375_000)]}),
    "ids": lambda: ("/completion", {"prompt": [100] * 1_100_000}),
    "tool_calls": lambda: anthropic_calls(20_000),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_a_history_of_a_million_tokens_is_read(server, name):
    path, body = HISTORIES[name]()
    with growing_at_most(server, PARSER_BYTES):
        assert prompt_tokens(server, path, body) > 1_000_000


def test_the_plan_counts_the_memory_for_reading_and_for_the_longest_answers(programs, tiny_models):
    model = tiny_models.path(Chatty(Gemma4.narrow(context_length=1 << 20), GEMMA))
    plans = (programs.plan(model, "--serve", "-c", context, backend="cpu") for context in (256, 1 << 20))
    small, large = (plan["bytes"]["requests", "ram"] for plan in plans)
    logprob_bytes = 21 * 8 << 20
    assert small > PARSER_BYTES + 128 * MIB and large - small > 768 * MIB - PARSER_BYTES + logprob_bytes


@pytest.mark.parametrize(
    "body",
    [{"messages": [user("x" * 2_000_000)]}, {"messages": [user("世" * 364_000)]}, chat_calls(3500)[1]],
    ids=["line", "chinese", "calls"],
)
def test_large_requests_at_once_wait_for_each_other(server, body):
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(lambda _: prompt_tokens(server, CHAT, body), range(2)))) == 1


def test_a_body_as_large_as_the_limit_is_served(server):
    """Such as a history with screenshots."""
    start = b'{"prompt": [1], "n_predict": 1, "metadata": "'
    with growing_at_most(server, PARSER_BYTES):
        assert server.call("/completion", start.ljust(64 * MIB - 2, b"A") + b'"}')["tokens_predicted"] == 1


def test_a_small_body_that_takes_much_memory_is_served(server):
    body = b'{"prompt": [1], "n_predict": 1, "metadata": [' + b"{}," * 42_000 + b"{}]}"
    assert server.call("/completion", body)["tokens_predicted"] == 1


def bomb_in_arguments():
    path, body = chat_calls(1)
    body["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"x": [' + "{}," * 4_000_000 + "{}]}"
    return path, body


BOMBS = {
    "objects": lambda: (CHAT, b'{"messages": [' + b"{}," * 4_000_000 + b"{}]}"),
    "arguments": bomb_in_arguments,
    "word": lambda: ("/tokenize", {"content": "a" * 14_000_000}),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_request_that_outgrows_its_memory_is_stopped_there(server, name):
    with growing_at_most(server, PARSER_BYTES + 24 * MIB):
        response = server.request(*BOMBS[name]())
    assert response.status == 413 and "more than 512.0 MiB of memory" in response.text
    assert server.complete([1], 1)["tokens_predicted"] == 1


def test_a_template_that_outgrows_the_memory_is_stopped_there(serve, tiny_models, tmp_path):
    template = tmp_path / "greedy.jinja"
    template.write_text("{% for m in messages %}{% for i in range(100) %}{{ m.content }}{% endfor %}{% endfor %}")
    server = serve("-m", tiny_models.path(CHATTY_QWEN), "-c", 256, "-t", 1, "--chat-template-file", template)
    with growing_at_most(server, PARSER_BYTES + 24 * MIB):
        response = server.request(CHAT, {"messages": [user("x" * 4_000_000)]})
    assert response.status in (400, 413) and "of memory" in response.text


LONG_ANSWERS = {
    CHAT: {"messages": [user("Hello")], "top_logprobs": 20},
    "/v1/completions": {"prompt": "Hello", "logprobs": 20},
    "/completion": {"prompt": "Hello", "n_probs": 20},
}


def entries_of(answer: dict) -> list:
    if "choices" not in answer:
        return answer.get("completion_probabilities", [])
    return (answer["choices"][0]["logprobs"] or {"content": []})["content"]


def test_6000_tokens_with_20_logprobs_each_are_served_whole_in_little_memory(scripted):
    """Their JSON is 9 MB. The limit includes the KV cache, which this request is the first to touch."""
    with growing_at_most(scripted, 16 * MIB):
        answer = scripted.chat("Hello", top_logprobs=20, max_tokens=6000, logit_bias=SCRIPTED_QWEN.bias("endless"))
    entries = entries_of(answer)
    assert len(entries) == 6000 and {len(entry["top_logprobs"]) for entry in entries} == {20}
    assert "".join(entry["token"] for entry in entries).strip() == answer["choices"][0]["message"]["reasoning_content"]


@pytest.mark.sanitized
@pytest.mark.parametrize("path", LONG_ANSWERS)
def test_logprobs_are_the_same_whole_and_streamed(scripted, path):
    body = LONG_ANSWERS[path] | {"logit_bias": SCRIPTED_QWEN.bias("endless"), "cache_prompt": False, "max_tokens": 50}
    streamed = [entry for event in scripted.stream(path, body) if event != "[DONE]" for entry in entries_of(event)]
    assert entries_of(scripted.call(path, body)) == streamed and len(streamed) == 50


@pytest.mark.sanitized
def test_the_columns_of_a_completions_logprobs_agree_with_its_entries(scripted):
    body = {"prompt": "Hello", "logprobs": 2, "max_tokens": 600, "logit_bias": SCRIPTED_QWEN.bias("endless")}
    (choice,) = scripted.call("/v1/completions", body)["choices"]
    columns = choice["logprobs"]
    assert "".join(columns["tokens"]) == choice["text"] and len(columns["tokens"]) == 600
    for index, entry in enumerate(columns["content"]):
        assert choice["text"].startswith(entry["token"], columns["text_offset"][index])
        assert columns["token_logprobs"][index] == entry["logprob"]
        assert columns["top_logprobs"][index] == {best["token"]: best["logprob"] for best in entry["top_logprobs"]}
    assert columns["text_offset"][-1] == len(choice["text"]) - len(columns["tokens"][-1])
