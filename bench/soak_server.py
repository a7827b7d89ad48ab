#!/usr/bin/env python3
"""Keeps many clients on a server that it starts, and exits with status 1 at a wrong answer, a stall or a leak.

Every answer must be the one that its request got alone. A third of the clients hang up at random, another sends what
must be refused, and SIGTERM comes while all are busy. With --outages the experts are served over ZeroMQ, by a daemon
that is killed and restarted. Flags after `--` go to `expert serve`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

from harness.running import BenchError, loopback_endpoint, memory_bytes, positive, running

MIB = 1 << 20
CHAT = "/v1/chat/completions"
SLOT_COUNT, SLOT_TOKENS = 16, 512
CONVERSATION_COUNT, TURN_COUNT = 8, 3
MOST_BODY_BYTES = 64 * MIB
MOST_STOP_SECONDS = 10
WORDS = ("river", "stone", "seven", "why", "the", "of", "blue", "engine", "é", "世界")

Body = dict[str, Any]


def text_of(message: Body) -> str:
    return str(message.get("reasoning_content") or "") + str(message.get("content") or "")


class UnavailableError(BenchError):
    """A 503, which is right only for a request that met an outage."""


class Soak:
    def __init__(self, address: str, stall_seconds: float, reuses: bool) -> None:
        self.address, self.stall_seconds, self.reuses = address, stall_seconds, reuses
        self.cases: list[tuple[Body, str]] = []
        self.is_over = threading.Event()
        self.lock = threading.Lock()
        self.counts: Counter[str] = Counter()
        self.longest: dict[str, float] = {}
        self.faults: list[str] = []
        self.outage_end = 0.0  # infinite during one

    def send(self, path: str, body: bytes | None, headers: dict[str, str] | None = None) -> closing[HTTPConnection]:
        connection = HTTPConnection(self.address, timeout=self.stall_seconds)
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return closing(connection)

    def ask(self, body: Body) -> str:
        with self.send(CHAT, json.dumps(body).encode()) as connection, connection.getresponse() as response:
            if response.status != 200:
                error_type = UnavailableError if response.status == 503 else BenchError
                raise error_type(f"status {response.status}: {response.read().decode()}")
            if not body.get("stream"):
                return text_of(json.load(response)["choices"][0]["message"])
            *events, done = (line.removeprefix(b"data: ") for line in response if line.startswith(b"data: "))
            if done != b"[DONE]\n":
                error_type = UnavailableError if b"unavailable_error" in done else BenchError
                raise error_type(f"a stream ended in {done!r}")
            return "".join(text_of(json.loads(event)["choices"][0]["delta"]) for event in events)

    def learn_answers(self) -> None:
        """Records each request's answer when it runs alone. They share prefixes, so there is much to reuse."""
        rng = random.Random(1)
        for number in range(CONVERSATION_COUNT):
            messages = [{"role": "system", "content": f"You are assistant number {number % 2}."}]
            for _ in range(TURN_COUNT):
                messages = [*messages, {"role": "user", "content": " ".join(rng.choices(WORDS, k=rng.randint(1, 6)))}]
                body = {"messages": messages, "max_tokens": rng.randint(4, 24), "seed": number, "ignore_eos": True}
                body["reasoning_format"] = "none"
                self.cases.append((body, self.ask(body | {"cache_prompt": False})))
                messages = [*messages, {"role": "assistant", "content": rng.choice(WORDS)}]

    def choose_case(self, rng: random.Random) -> tuple[Body, str]:
        body, answer = rng.choice(self.cases)
        return body | {"stream": rng.random() < 0.5, "cache_prompt": self.reuses and rng.random() < 0.8}, answer

    def answer(self, rng: random.Random) -> None:
        body, expected = self.choose_case(rng)
        if (answer := self.ask(body)) != expected:
            raise BenchError(f"a wrong answer, {answer!r} for {expected!r}, to {json.dumps(body)}")

    def hang_up(self, rng: random.Random) -> None:
        """Disconnects in the queue, during prefill, or during an answer that would go on until its slot is full."""
        body = self.choose_case(rng)[0] | {"max_tokens": -1}
        with self.send(CHAT, json.dumps(body).encode()) as connection:
            if body["stream"] and rng.random() < 0.5:
                with connection.getresponse() as response:
                    response.read(rng.randrange(3000))
            else:
                self.is_over.wait(rng.uniform(0, 1.2 * self.longest.get("answer", 1)))

    def refusal(self, rng: random.Random) -> None:
        too_long = json.dumps({"messages": [{"role": "user", "content": "1 " * 100 * SLOT_TOKENS}]}).encode()
        body, headers, status, words = rng.choice(
            [
                (b'{"messages": [', {}, 400, b"not JSON"),
                (too_long, {}, 400, b"exceeds the available context size"),
                (b"", {"Content-Length": str(MOST_BODY_BYTES + 1)}, 413, b"above the limit"),
            ]
        )
        with self.send(CHAT, body, headers) as connection, connection.getresponse() as response:
            if response.status == 503:
                raise UnavailableError(response.read().decode())
            if (text := response.read()).count(words) != 1 or response.status != status:
                raise BenchError(f"status {response.status} for {status}: {text!r}")

    def repeat(self, action: Callable[[random.Random], None], seed: int, pause_seconds: float) -> None:
        rng, name = random.Random(seed), action.__name__
        while not self.is_over.wait(pause_seconds):
            start = time.monotonic()
            try:
                action(rng)
            except (BenchError, OSError, HTTPException, ValueError, LookupError) as error:
                if isinstance(error, UnavailableError) and start < self.outage_end:
                    self.is_over.wait(0.2)
                    continue
                if not self.is_over.is_set():
                    self.faults.append(f"{name}: {error!r}")
                    self.is_over.set()
                return
            with self.lock:
                self.counts[name] += 1
                self.longest[name] = max(self.longest.get(name, 0), time.monotonic() - start)

    def is_healthy(self) -> bool:
        with self.send("/health", None) as connection, connection.getresponse() as response:
            return response.status == 200

    def restart(self, daemon: "Daemon") -> None:
        self.outage_end = float("inf")
        daemon.stop()
        self.wait_for_health(False)
        daemon.start()
        self.wait_for_health(True)
        self.outage_end = time.monotonic()

    def wait_for_health(self, wanted: bool) -> None:
        end = time.monotonic() + self.stall_seconds
        while self.is_healthy() != wanted and not self.is_over.wait(0.05):
            if time.monotonic() > end:
                raise BenchError(f"/health did not notice that the daemon was {'back' if wanted else 'gone'}")

    def start_clients(self, count: int) -> list[threading.Thread]:
        jobs = [(self.hang_up if seed % 3 == 2 else self.answer, seed, 0.0) for seed in range(count)]
        threads = [
            threading.Thread(target=self.repeat, args=job, daemon=True) for job in [*jobs, (self.refusal, 0, 0.2)]
        ]
        for thread in threads:
            thread.start()
        return threads


class Daemon:
    def __init__(self, args: argparse.Namespace) -> None:
        self.endpoint = loopback_endpoint()
        self.folder = tempfile.TemporaryDirectory()
        self.key_flags = ("--key-file", Path(self.folder.name, "key"))
        subprocess.run([args.build / "bin/expertd", "--new-key", self.key_flags[1]], check=True, capture_output=True)
        self.args = args
        self.life = ExitStack()
        self.start_count = 0
        self.pid = 0

    def start(self) -> None:
        flags = ("-m", self.args.model, "-t", 1, "--listen", self.endpoint, *self.key_flags)
        self.pid = self.life.enter_context(running(self.args.build / "bin/expertd", *flags))[0].pid
        self.start_count += 1

    def stop(self) -> None:
        self.life.close()


def holdings(name: str, pid: int) -> dict[str, float]:
    return {
        f"{name}'s anonymous MiB": memory_bytes(pid, "RssAnon") / 2**20,
        f"{name}'s descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
    }


def check_growth(samples: list[dict[str, float]], args: argparse.Namespace) -> list[str]:
    """The plan's pools become resident as they are first used, so the first half is for settling."""
    faults = []
    for name in samples[0]:
        settled, final = (max(sample[name] for sample in part) for part in (samples[: len(samples) // 2 + 1], samples))
        print(f"{name} at most: {settled:.1f} by half time, {final:.1f} by the end")
        # A client that has hung up may be back before its last connection is closed.
        if final - settled > (args.growth if name.endswith("MiB") else args.clients // 3):
            faults.append(f"{name} grew in the second half")
    return faults


def soak_server(args: argparse.Namespace) -> list[str]:
    """Prints the figures, and returns the faults."""
    flags = ["-m", args.model, "--port", 0, "-np", SLOT_COUNT, "-c", SLOT_COUNT * SLOT_TOKENS, *args.flags]
    daemon = Daemon(args)
    with ExitStack() as programs:
        programs.callback(daemon.stop)
        if args.outages:
            daemon.start()
            flags += ["--experts", daemon.endpoint, *daemon.key_flags]
            flags += ["-ub", 16]  # a daemon sums a longer ubatch itself, which rounds differently
        # A ping would hide a stalled stream.
        server, ready = programs.enter_context(
            running(args.build / "bin/expert", "serve", "--sse-ping-interval", 0, *flags)
        )
        soak = Soak(ready.rpartition("//")[2], args.stall, not args.no_reuse)
        soak.learn_answers()
        threads = soak.start_clients(args.clients)
        samples, end, answer_count = [], time.monotonic() + args.seconds, 0
        next_outage = time.monotonic() + (args.outages or float("inf"))
        # A run is not over until each kind of client has got through once, and an answer after the last outage.
        while True:
            samples.append(
                holdings("the server", server.pid) | (holdings("the daemon", daemon.pid) if args.outages else {})
            )
            has_answered = soak.counts["answer"] > answer_count
            if soak.is_over.wait(0.2) or (time.monotonic() > end and len(soak.counts) == 3 and has_answered):
                break
            if time.monotonic() > next_outage and has_answered:
                soak.restart(daemon)
                next_outage, answer_count = time.monotonic() + args.outages, soak.counts["answer"]

        soak.is_over.set()
        start = time.monotonic()
        server.terminate()
        try:
            if status := server.wait(MOST_STOP_SECONDS):
                soak.faults.append(f"the server exited with status {status}")
        except TimeoutExpired:
            soak.faults.append(f"the server outlived SIGTERM by {MOST_STOP_SECONDS} s")
        stop_seconds = time.monotonic() - start
    for thread in threads:
        thread.join()

    for name, title in (("answer", "right answers"), ("hang_up", "hang-ups"), ("refusal", "right refusals")):
        print(f"{soak.counts[name]} {title}, the slowest in {soak.longest.get(name, 0):.2f} s")
    print(f"{max(daemon.start_count - 1, 0)} outages; stopped {stop_seconds:.2f} s after SIGTERM")
    return soak.faults + check_growth(samples, args)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="DIR", help="the build folder")
    parser.add_argument("-m", "--model", type=Path, required=True)
    parser.add_argument("--clients", type=int, choices=range(3, 129), default=64, metavar="N", help="3 to 128")
    parser.add_argument("--seconds", type=positive, default=600, help="how long to run")
    parser.add_argument("--stall", type=positive, default=60, metavar="SECONDS", help="the most that a client waits")
    parser.add_argument("--growth", type=positive, default=2, metavar="MIB", help="the most in the second half")
    parser.add_argument("--outages", type=positive, metavar="SECONDS", help="between the daemon's restarts")
    parser.add_argument("--no-reuse", action="store_true", help="for a back end that rounds a reused prefix otherwise")
    parser.add_argument("flags", nargs="*", metavar="FLAG")
    try:
        faults = soak_server(parser.parse_args())
    except (BenchError, OSError, HTTPException) as error:
        faults = [str(error)]
    for fault in faults:
        print(f"soak_server: {fault}", file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
