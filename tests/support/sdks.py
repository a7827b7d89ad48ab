"""A whole answer through the vendors' own packages, streamed or not. They check each response against their types."""

import anthropic
import openai

STRICT = {"max_retries": 0, "_strict_response_validation": True}


def connect_openai(url: str, key: str) -> openai.OpenAI:
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=http, **STRICT)


def connect_anthropic(url: str, key: str) -> anthropic.Anthropic:
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key=key, http_client=http, **STRICT)


def get_chat(client: openai.OpenAI, streams: bool, **fields):
    if not streams:
        return client.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def get_response(client: openai.OpenAI, streams: bool, **fields):
    if not streams:
        return client.responses.create(model="any", **fields)
    with client.responses.stream(model="any", **fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        deltas = "".join(e.delta for e in events if e.type.endswith(".delta") and e.output_index == index)
        assert deltas == (item.arguments if item.type == "function_call" else item.content[0].text)
    return response


def get_message(client: anthropic.Anthropic, streams: bool, **fields):
    fields = {"model": "any", "max_tokens": 200, **fields}
    if not streams:
        return client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        return stream.get_final_message()
