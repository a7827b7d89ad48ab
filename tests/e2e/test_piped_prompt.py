"""`expert run` with a prompt from a flag, and more on standard input."""

import fcntl
import os
import subprocess

import pytest

from support.programs import TIMEOUT_S
from support.server import wait_for
from support.tiny_models import Llama

SHOWS_PROMPT = ["--chat-template", "{{ raise_exception(messages[0].content|tojson) }}"]


@pytest.fixture
def start(programs, tiny_models, tmp_path):
    """Returns the process, and a function that reads its standard error."""

    def start(*flags, stdin=subprocess.PIPE, **options):
        log = tmp_path / "log"
        command = ["run", "-m", tiny_models.path(Llama(), "Q8_0"), "-ngl", 0, "-t", 1, "-n", 1, *flags]
        with log.open("w") as stderr:
            options = {"stdout": subprocess.DEVNULL} | options
            return programs.start("expert", *command, stdin=stdin, stderr=stderr, **options), log.read_text

    return start


@pytest.mark.sanitized
def test_piped_text_follows_the_prompt(start, tmp_path):
    def prompt(*flags, piped=None, **options):
        process, log = start(*flags, *SHOWS_PROMPT, **options)
        process.communicate(piped, TIMEOUT_S)
        return log().strip().partition("line 1: ")[2]

    question, notes = tmp_path / "question", tmp_path / "notes"
    question.write_text("Sum up.\n")
    notes.write_bytes("\ufeffOne\r\nTwo\r\n".encode())
    expected = r'"Sum up.\n\nOne\nTwo"'
    assert prompt("-p", "Sum up.", piped=notes.read_bytes()) == expected
    assert prompt("-f", question, piped=notes.read_bytes()) == expected
    with notes.open() as file:
        assert prompt("-p", "Sum up.", stdin=file) == expected

    assert prompt("-p", "Sum up.", piped=b"") == prompt("-p", "Sum up.", stdin=subprocess.DEVNULL) == '"Sum up."'
    assert prompt("-p", "Sum up.", prefix=("sh", "-c", 'exec "$@" <&-', "sh")) == '"Sum up."'
    with question.open() as file:
        assert prompt("-f", "/dev/stdin", stdin=file) == '"Sum up."'


def test_an_idle_pipe_does_not_hang_and_is_named(start):
    process, log = start("-p", "Hi")
    with process.stdin:
        assert process.wait(TIMEOUT_S) == 0
    assert "standard input sent nothing" in log()


def test_a_producer_that_pauses_is_waited_for(start):
    process, log = start("-p", "Sum up.", *SHOWS_PROMPT)
    process.stdin.write(b"One ")
    process.stdin.flush()
    wait_for(lambda: "waiting for the end of standard input" in log())
    process.communicate(b"Two", TIMEOUT_S)
    assert r'"Sum up.\n\nOne Two"' in log()


def test_a_command_that_is_slow_to_start_its_output_is_waited_for(start):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as producer:
        process, log = start("-p", "Sum up.", *SHOWS_PROMPT, stdin=producer.stdout)
        wait_for(lambda: "standard input" in log())
        producer.stdin.write(b"Late")
    process.wait(TIMEOUT_S)
    assert r'"Sum up.\n\nLate"' in log()


def test_text_that_comes_too_late_fails_the_command(start):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as answer:
        # A full pipe holds the answer back until the text has been sent.
        os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
        process, log = start("-p", "Hi", "-l", f"{ord('x')}+100", stdout=writer)
        os.close(writer)
        wait_for(lambda: "standard input sent nothing" in log())
        with process.stdin:
            process.stdin.write(b"Late")
        assert answer.read().endswith(b"x\n")
    assert process.wait(TIMEOUT_S) == 1
    assert "came too late" in log()
