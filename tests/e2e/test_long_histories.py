"""Histories of a million tokens fit the templates' limits."""

import pytest

from support.request_driver import CHAT, prepare_requests
from support.server import user


@pytest.mark.parametrize("name", ["qwen3.6", "gemma4-31b", "gemma4-2026-07"])
def test_seven_thousand_calls_are_rendered_whole(programs, shared, name):
    """Gemma's templates go through all the messages for each message."""
    messages = [user("Hello")]
    for number in range(7000):
        call = {"id": str(number), "function": {"name": "look", "arguments": '{"x": "here"}'}}
        result = {"role": "tool", "tool_call_id": str(number), "content": "found"}
        messages += [{"role": "assistant", "tool_calls": [call]}, result]
    template = (shared / f"data/templates/{name}.jinja").read_text()
    (result,) = prepare_requests(programs, template, [(CHAT, {"messages": messages})])
    assert result["prompt"].count("here") == result["prompt"].count("found") == 7000


def test_a_line_of_four_megabytes_is_rendered_whole_by_a_template_that_copies_it_often(programs):
    template = "{% set n = namespace(s=messages[0].content) %}{% for i in range(24) %}{% set n.s = ' ' + n.s %}"
    template += "{% endfor %}{{ n.s|trim }}"
    line = "word " * 800_000 + "end"
    assert prepare_requests(programs, template, [(CHAT, {"messages": [user(line)]})])[0]["prompt"] == line


def test_a_loss_is_noticed_among_more_texts_than_have_a_count_of_their_own(programs):
    template = "{% for m in messages %}{{ m.content if m.content != 'gone' }}{% endfor %}"
    many = [user("a")] * 40_000
    whole, cut = prepare_requests(programs, template, [(CHAT, {"messages": m}) for m in (many, [*many, user("gone")])])
    assert whole["prompt"] == "a" * 40_000
    assert cut["error"].startswith("messages[40000]: ")
