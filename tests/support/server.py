"""Starts `expert serve` and calls it. The fixtures are `serve` and `serve_for_module`."""

import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPMessage
from pathlib import Path

from .programs import BACKENDS, TIMEOUT_S, Programs

# What users of a fork of llama-server run, after --model.
LAUNCH_LINE = shlex.split(
    "--host 127.0.0.1 --port 8080 -ngl all -fit off -c 65536 -b 8192 -ub 8192 -np 1 -t 12 -fa on -ctk f16 -ctv f16 "
    "-kvo --load-mode none --moe-expert-cache-size 96 --cache-ram 0 --jinja"
)


def wait_for(condition: Callable):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.01)
    return value


def user(text: str) -> dict:
    return {"role": "user", "content": text}


@dataclass(frozen=True)
class Response:
    status: int
    headers: HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def read_events(lines) -> Iterator:
    """The data of each server-sent event, parsed unless it is [DONE]. An event's name must be its type."""
    name = None
    for line in lines:
        key, _, value = line.decode().rstrip("\n").partition(": ")
        if key == "event":
            name = value
        elif key == "data":
            data = value if value == "[DONE]" else json.loads(value)
            assert name is None or name == data["type"]
            yield data


class Server:
    """A running `expert serve`. `headers` go with every request."""

    def __init__(self, process: subprocess.Popen, log_path: Path) -> None:
        self.process = process
        self.log_path = log_path
        self.headers: dict[str, str] = {}
        self.url, self.host, port = self.await_log(r"^listening on (http://\[?(.+?)\]?:(\d+))$").groups()
        self.port = int(port)

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def await_log(self, pattern: str) -> re.Match:
        def find():
            has_ended = self.process.poll() is not None
            found = re.search(pattern, self.log, re.MULTILINE)
            assert found or not has_ended, f"the server exited with {self.process.returncode}:\n{self.log}"
            return found

        return wait_for(find)

    def send(self, path: str, body=None, headers: dict | None = None, method: str | None = None) -> HTTPConnection:
        """Sends a request, and leaves the reading and the closing to the caller. A body is bytes, or becomes JSON."""
        connection = HTTPConnection(self.host, self.port, timeout=TIMEOUT_S)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, self.headers | (headers or {}))
        return connection

    def request(self, path: str, body=None, **options) -> Response:
        with closing(self.send(path, body, **options)) as connection:
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read().decode())

    def call(self, path: str, body=None):
        """The JSON of a request that must succeed: a POST with a body, or else a GET."""
        response = self.request(path, body)
        assert response.status == 200, response.text
        return response.json

    def stream(self, path: str, body: dict) -> Iterator:
        """The events of a streamed request. Closing the iterator hangs up."""
        with closing(self.send(path, body | {"stream": True})) as connection, connection.getresponse() as response:
            assert response.status == 200, response.read()
            assert response.headers["Content-Type"] == "text/event-stream"
            yield from read_events(response)

    def chat(self, messages: str | list, **fields) -> dict:
        listed = [user(messages)] if isinstance(messages, str) else messages
        return self.call("/v1/chat/completions", {"messages": listed, **fields})

    def complete(self, prompt: str | list, count: int, **fields) -> dict:
        """/completion of exactly `count` tokens, if they fit, with their ids."""
        body = {"prompt": prompt, "n_predict": count, "ignore_eos": True, "return_tokens": True}
        return self.call("/completion", body | fields)

    def connect(self, data: bytes = b"") -> socket.socket:
        """A bare connection that has sent `data`, for the caller to close."""
        connection = socket.create_connection((self.host, self.port), timeout=TIMEOUT_S)
        connection.sendall(data)
        return connection

    def memory(self, name: str) -> int:
        """A figure of /proc/PID/status, such as VmHWM, in bytes."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"^{name}:\s*(\d+) kB", status, re.MULTILINE)[1]) << 10

    def metrics(self) -> dict[str, float]:
        """By name, without the prefix. It needs --metrics."""
        rows = re.findall(r"^\w+:(\w+) (\S+)$", self.request("/metrics").text, re.MULTILINE)
        return {name: float(value) for name, value in rows}

    def await_idle(self) -> None:
        wait_for(lambda: not any(slot["is_processing"] for slot in self.call("/slots")))

    def stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(TIMEOUT_S)
        assert self.process.returncode == 0, f"status {self.process.returncode} after SIGTERM:\n{self.log}"


class Servers:
    """Called with the flags of `expert serve`, it starts one on a free port, unless they name another.

    `backend` is a key of BACKENDS, or None to add no flag. `env` and `prefix` go to Programs.start; a prefix must exec
    the program or pass SIGTERM on. Without `waits` the server may still be loading.
    """

    def __init__(self, programs: Programs) -> None:
        self.programs = programs
        self.started: list[Server] = []

    def __call__(self, *flags: object, backend: str | None = "cpu", waits: bool = True, **options) -> Server:
        program, *backend_flags = BACKENDS[backend] if backend else ("expert",)
        log, log_path = tempfile.mkstemp(".log", dir=self.programs.home)
        arguments = ["serve", "--port", 0, *backend_flags, *flags]
        process = self.programs.start(program, *arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
        os.close(log)
        server = Server(process, Path(log_path))
        self.started.append(server)
        if waits:
            server.await_log("^ready")
        return server

    def __enter__(self) -> "Servers":
        return self

    def __exit__(self, *exception) -> None:
        for server in self.started:
            if server.process.returncode is None:
                server.stop()
