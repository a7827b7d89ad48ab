"""Tool calls as models really write them, through the server. tests/unit/calls.c has many more."""

import json
import signal
import time
from contextlib import closing
from pathlib import Path

import anthropic
import pytest

from support.chat_models import GEMMA, QWEN, Scripted
from support.server import user

SCHEMA = {"type": "object", "properties": {"x": {"type": "string"}, "n": {"type": "integer"}, "l": {"type": "array"}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
BODIES = {
    CHAT: {"messages": [user("Hello")], "tools": [TOOL]},
    MESSAGES: {"messages": [user("Hello")], "tools": [{"name": "f", "input_schema": SCHEMA}], "max_tokens": 8000},
    RESPONSES: {"input": "Hello", "tools": [{"type": "function", **TOOL["function"]}]},
}

LONG_NUMBERS = [2**64 - 1, 0.1 + 0.2, 1767225600.1234567]

SLOPPY_QWEN = Scripted(
    QWEN,
    unclosed=("<tool_call>\n<function=f>\n<parameter=x>\nab", "c\n</func", "tion>\n</tool_call>", "<|im_end|>"),
    unopened=("<funct", "ion=f>\n<parameter=n>\n2\n</parameter>\n</function>", "<|im_end|>"),
    python=(
        "<tool_call>\n<function=f>\n<parameter=l>\n['p'",
        ", 'q']\n</parameter>\n</function>\n</tool_call>",
        "<|im_end|>",
    ),
    json=('<tool_call>\n{"name": "f", ', '"arguments": {"n": 2}}\n</tool_call>', "<|im_end|>"),
    glm=("<tool_call>f<arg_key>x</arg_key><arg_va", "lue>abc</arg_value></tool_call>", "<|im_end|>"),
    numbers=(f"<tool_call>\n<function=f>\n<parameter=l>\n{LONG_NUMBERS}\n</parameter>\n</function>", "<|im_end|>"),
    endless=("<tool_call>\n<function=f>\n<parameter=x>\nOn ", "and on ", "yet on ", "and on "),
)
SLOPPY_GEMMA = Scripted(
    GEMMA,
    quotes=("<|tool_call>call:f{x: 'one,", " two: three', n: 2}<tool_call|>", "<|tool_response>"),
    parentheses=('<|tool_call>call:f(x:<|"|>ls', ' -a<|"|>)<tool_call|>', "<|tool_response>"),
)

TOOL_LIST = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
GLM_CALL = (
    "<tool_call>{{ call.function.name }}{% for key, value in call.function.arguments | items %}"
    "<arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>"
    "{% endfor %}</tool_call>"
)
UNKNOWN_CALL = "<tool_call>{{ call.function.name }} with {{ call.function.arguments | tojson }}</tool_call>"


def write_template(folder: Path, tools: str, call: str) -> Path:
    path = folder / "template.jinja"
    path.write_text(
        f"{tools}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}} {{{{ m.content }}}}"
        f"{{% for call in m.tool_calls %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}"
        "{{ '<|im_start|>assistant ' if add_generation_prompt }}"
    )
    return path


def say(server, model, script, **fields):
    """The content, the calls with their arguments parsed, and the finish reason. A stream must give the same."""
    body = BODIES[CHAT] | {"logit_bias": model.bias(script), "temperature": 0} | fields
    (choice,) = server.call(CHAT, body)["choices"]
    content, calls = (
        choice["message"]["content"] or "",
        [c["function"] for c in choice["message"].get("tool_calls", [])],
    )

    chunks = [event["choices"][0] for event in server.stream(CHAT, body) if event != "[DONE]"]
    pieces = [call["function"] for chunk in chunks for call in chunk["delta"].get("tool_calls", [])]
    assert "".join(chunk["delta"].get("content") or "" for chunk in chunks) == content
    assert "".join(piece["arguments"] for piece in pieces) == "".join(call["arguments"] for call in calls)
    assert chunks[-1]["finish_reason"] == choice["finish_reason"]
    return content, [(call["name"], json.loads(call["arguments"])) for call in calls], choice["finish_reason"]


@pytest.fixture(scope="module")
def servers(serve_for_module, tiny_models):
    flags = ("-t", 1, "-rea", "off", "--sse-ping-interval", 1)
    return {model: serve_for_module("-m", tiny_models.path(model), *flags) for model in (SLOPPY_QWEN, SLOPPY_GEMMA)}


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        ("unclosed", {"x": "abc"}),
        ("unopened", {"n": 2}),
        ("python", {"l": ["p", "q"]}),
        ("json", {"n": 2}),
        ("quotes", {"x": "one, two: three", "n": 2}),
        ("parentheses", {"x": "ls -a"}),
    ],
)
def test_a_damaged_call_has_the_arguments_that_were_meant(servers, script, arguments):
    model = SLOPPY_QWEN if script in SLOPPY_QWEN.scripts else SLOPPY_GEMMA
    assert say(servers[model], model, script) == ("", [("f", arguments)], "tool_calls")


@pytest.mark.sanitized
def test_anthropics_sdk_gets_every_digit_of_a_number_streamed_or_not(servers):
    script = {"logit_bias": SLOPPY_QWEN.bias("numbers"), "temperature": 0}
    request = BODIES[MESSAGES] | {"model": "any", "extra_body": script}
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=servers[SLOPPY_QWEN].url, api_key="x", max_retries=0, http_client=http) as client:
        assert [block.input for block in client.messages.create(**request).content] == [{"l": LONG_NUMBERS}]
        with client.messages.stream(**request) as stream:
            assert [block.input for block in stream.get_final_message().content] == [{"l": LONG_NUMBERS}]


@pytest.mark.sanitized
@pytest.mark.parametrize(("script", "text"), [("unclosed", "abc"), ("python", '{"l":["p","q"]}')])
def test_a_custom_tool_gets_what_the_model_wrote_under_another_key_than_input(servers, script, text):
    server = servers[SLOPPY_QWEN]
    body = {"input": "Hello", "tools": [{"type": "custom", "name": "f"}], "temperature": 0}
    body["logit_bias"] = SLOPPY_QWEN.bias(script)
    assert [item["input"] for item in server.call(RESPONSES, body)["output"]] == [text]
    assert [event["delta"] for event in server.stream(RESPONSES, body) if "delta" in event] == [text]


@pytest.mark.sanitized
def test_a_call_cut_off_by_max_tokens_is_content_in_every_api(servers):
    server, text = servers[SLOPPY_QWEN], "<tool_call>\n<function=f>\n<parameter=x>\nOn and on "
    assert say(server, SLOPPY_QWEN, "endless", max_tokens=2) == (text, [], "length")

    script = {"logit_bias": SLOPPY_QWEN.bias("endless"), "temperature": 0}
    message = server.call(MESSAGES, BODIES[MESSAGES] | script | {"max_tokens": 2})
    assert (message["content"], message["stop_reason"]) == ([{"type": "text", "text": text}], "max_tokens")
    response = server.call(RESPONSES, BODIES[RESPONSES] | script | {"max_output_tokens": 2})
    assert (response["status"], [item["type"] for item in response["output"]]) == ("incomplete", ["message"])


@pytest.mark.parametrize(
    ("path", "opening_count", "is_keep_alive"),
    [
        (CHAT, 1, lambda event: event["choices"][0]["delta"] == {} and not event["choices"][0]["finish_reason"]),
        (MESSAGES, 1, lambda event: event == {"type": "ping"}),
        (RESPONSES, 2, lambda event: event["type"] == "response.in_progress"),
    ],
    ids=["chat", "messages", "responses"],
)
def test_a_stream_sends_events_while_a_long_call_is_held_back(servers, path, opening_count, is_keep_alive):
    server = servers[SLOPPY_QWEN]
    body = BODIES[path] | {"logit_bias": SLOPPY_QWEN.bias("endless"), "temperature": 0}
    with closing(server.stream(path, body)) as events:
        for _ in range(opening_count):
            next(events)
        # However fast the model is, the call then outlasts the interval.
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(1.1)
        server.process.send_signal(signal.SIGCONT)
        assert is_keep_alive(next(events))


def test_a_template_with_glms_calls_gets_them_parsed_and_forced(serve, tiny_models, tmp_path):
    template = write_template(tmp_path, TOOL_LIST, GLM_CALL)
    server = serve("-m", tiny_models.path(SLOPPY_QWEN), "-t", 1, "--chat-template-file", template)
    for choice in ("auto", "required"):
        assert say(server, SLOPPY_QWEN, "glm", tool_choice=choice) == ("", [("f", {"x": "abc"})], "tool_calls")
    assert "chat format: glm4.7" in server.log and "a request has tools" not in server.log


@pytest.mark.parametrize(
    ("tools", "call", "cause"),
    [("", "", "does not show tools"), (TOOL_LIST, UNKNOWN_CALL, "no known way to make a tool call")],
    ids=["no tools", "unknown calls"],
)
def test_tools_that_the_template_cannot_serve_are_logged_once_and_cannot_be_forced(
    serve, tiny_models, tmp_path, tools, call, cause
):
    template = write_template(tmp_path, tools, call)
    server = serve("-m", tiny_models.path(SLOPPY_QWEN), "-t", 1, "--chat-template-file", template)
    content, calls, finish = say(server, SLOPPY_QWEN, "glm")
    assert (content.startswith("<tool_call>f<arg_key>"), calls, finish) == (True, [], "stop")
    assert server.log.count(cause) == 1

    for choice in ("required", TOOL):
        refusal = server.request(CHAT, BODIES[CHAT] | {"tool_choice": choice})
        assert refusal.status == 400 and cause in refusal.json["error"]["message"]
