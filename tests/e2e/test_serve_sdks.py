"""The vendors' own Python packages, which check each response against their types."""

import json
from functools import partial

import anthropic
import jsonschema
import openai
import pytest

from support.scripts import GREETING, SCRIPTED_QWEN, THOUGHT, WEATHER_ARGUMENTS, WEATHER_SCHEMA, WEATHER_TOOL
from support.sdks import connect_anthropic, connect_openai, get_chat, get_message, get_response
from support.server import user

pytestmark = pytest.mark.sanitized

KEY = "secret"
CONTEXT = 1024
HELLO = {"model": "any", "messages": [user("Hello")]}
FLAT_TOOL = {"type": "function", **WEATHER_TOOL["function"]}
BLOCK_TOOL = {"name": "weather", "input_schema": WEATHER_SCHEMA}


def says(script: str) -> dict:
    return {"extra_body": {"logit_bias": SCRIPTED_QWEN.bias(script)}}


@pytest.fixture(scope="module")
def server(serve_for_module, tiny_models):
    started = serve_for_module(
        "-m", tiny_models.path(SCRIPTED_QWEN), "-c", CONTEXT, "--api-key", KEY, "-a", "tiny", "-t", 1
    )
    started.headers = {"X-Api-Key": KEY}
    return started


@pytest.fixture(scope="module")
def gpt(server):
    with connect_openai(server.url, KEY) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with connect_anthropic(server.url, KEY) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def streams(request):
    return request.param == "streamed"


@pytest.fixture
def chat(gpt, streams):
    return partial(get_chat, gpt, streams)


@pytest.fixture
def respond(gpt, streams):
    return partial(get_response, gpt, streams)


@pytest.fixture
def message(claude, streams):
    return partial(get_message, claude, streams)


def test_openai_lists_the_model(gpt):
    (model,) = gpt.models.list()
    assert (model.id, model.meta["n_ctx"], model.meta["n_ctx_train"]) == ("tiny", CONTEXT, 8192)


def test_openai_chat(chat):
    chat(**HELLO)
    answer = chat(**HELLO)
    (choice,) = answer.choices
    assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, GREETING)
    assert (choice.finish_reason, answer.model, answer.usage.completion_tokens) == ("stop", "tiny", 7)
    assert answer.usage.prompt_tokens_details.cached_tokens == answer.usage.prompt_tokens - 1
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + 7


def test_openai_chat_tool_round_trip(chat):
    first = chat(**HELLO, tools=[WEATHER_TOOL], **says("call"))
    (call,) = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == WEATHER_ARGUMENTS

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    second = chat(model="any", messages=[user("Hello"), first.choices[0].message, result], tools=[WEATHER_TOOL])
    assert second.choices[0].message.content == GREETING
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_openai_chat_json_schema(chat):
    wanted = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER_SCHEMA}}
    (choice,) = chat(**HELLO, response_format=wanted, seed=1).choices
    jsonschema.validate(json.loads(choice.message.content), WEATHER_SCHEMA)
    assert (choice.finish_reason, choice.message.reasoning_content) == ("stop", THOUGHT)


def test_openai_chat_logprobs(chat):
    (choice,) = chat(**HELLO, logprobs=True, top_logprobs=2).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == f"{THOUGHT}\n</think>\n\n{GREETING}"
    for entry in choice.logprobs.content:
        assert entry.logprob == entry.top_logprobs[0].logprob > entry.top_logprobs[1].logprob


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openai_completions(gpt, streams):
    # The package's type does not allow the null finish_reason that every chunk but the last has.
    client = gpt.copy(_extra_kwargs={"_strict_response_validation": not streams})
    answer = client.completions.create(
        model="any", prompt="Count", stop=" thr", logprobs=1, stream=streams, **says("plain")
    )
    choices = [chunk.choices[0] for chunk in (answer if streams else [answer])]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == ("One, two,", "stop")
    assert [token for choice in choices for token in choice.logprobs.tokens][:2] == ["One,", " two,"]


def test_openai_responses(respond):
    answer = respond(instructions="Be brief.", input="Hello")
    assert (answer.status, answer.output[0].content[0].text, answer.output_text) == ("completed", THOUGHT, GREETING)
    assert answer.usage.output_tokens == 7
    cut = respond(input="Hello", max_output_tokens=4)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "Hello")


def test_openai_responses_tool_round_trip(respond):
    first = respond(input="Hello", tools=[FLAT_TOOL], **says("call"))
    _, call = first.output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", WEATHER_ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    second = respond(input=[user("Hello"), *first.output, result], tools=[FLAT_TOOL])
    assert second.output_text == GREETING
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_openai_responses_json_schema(respond):
    wanted = {"type": "json_schema", "name": "weather", "schema": WEATHER_SCHEMA}
    answer = respond(input="Hello", text={"format": wanted}, extra_body={"seed": 1})
    jsonschema.validate(json.loads(answer.output_text), WEATHER_SCHEMA)


def test_openai_errors(gpt, chat):
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        gpt.files.list()
    with pytest.raises(openai.BadRequestError, match="n is not supported"):
        chat(**HELLO, n=2)
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size") as caught:
        chat(model="any", messages=[user("~" * CONTEXT)])
    assert caught.value.type == "exceed_context_size_error"


def test_anthropic_messages(claude, message):
    fields = {"system": [{"type": "text", "text": "Be brief."}], "messages": [user("Hello")]}
    answer = message(**fields)
    thinking, text = answer.content
    assert (thinking.thinking, thinking.signature, text.text, answer.stop_reason) == (THOUGHT, "", GREETING, "end_turn")
    counted = claude.messages.count_tokens(model="any", **fields).input_tokens
    assert (answer.usage.input_tokens + answer.usage.cache_read_input_tokens, answer.usage.output_tokens) == (
        counted,
        7,
    )

    stopped = message(**fields, stop_sequences=["e, u"])
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Hello ther",
        "stop_sequence",
        "e, u",
    )
    assert message(**fields, max_tokens=2).stop_reason == "max_tokens"


def test_anthropic_thinking_switch_and_budget(message):
    (text,) = message(messages=[user("Hello")], thinking={"type": "disabled"}, **says("plain")).content
    assert text.text == "One, two, three."
    thinking = {"type": "enabled", "budget_tokens": 2}
    answer = message(messages=[user("Hello")], thinking=thinking, max_tokens=12, **says("endless"))
    assert [block.type for block in answer.content] == ["thinking", "text"]
    assert answer.content[0].thinking.strip() == "On and on"


def test_anthropic_tool_round_trip(message):
    first = message(messages=[user("Hello")], tools=[BLOCK_TOOL], **says("call"))
    _, call = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", WEATHER_ARGUMENTS)

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}]}
    second = message(
        messages=[user("Hello"), {"role": "assistant", "content": first.content}, result], tools=[BLOCK_TOOL]
    )
    assert second.content[1].text == GREETING
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.cache_read_input_tokens


def test_anthropic_json_schema_and_forced_tool(message):
    fields = {"messages": [user("Hello")], "extra_body": {"seed": 1}}
    answer = message(**fields, output_config={"format": {"type": "json_schema", "schema": WEATHER_SCHEMA}})
    jsonschema.validate(json.loads(answer.content[-1].text), WEATHER_SCHEMA)
    forced = message(**fields, tools=[BLOCK_TOOL], tool_choice={"type": "tool", "name": "weather"})
    jsonschema.validate(forced.content[-1].input, WEATHER_SCHEMA)


def test_anthropic_errors(claude, message):
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(**HELLO, max_tokens=1)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="'image'"):
        message(messages=[{"role": "user", "content": [image]}])
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1023 maximum") as caught:
        message(messages=[user("~" * CONTEXT)])
    assert caught.value.body["type"] == "error"
