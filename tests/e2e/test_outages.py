"""A dead, frozen or cut-off peer costs the running requests, and never a wrong token, a hang, a crash or a leak."""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from harness.running import loopback_endpoint
from support.agreement import EVERY_BACKEND
from support.network import daemon_status, endpoint_of, new_key, start_daemon
from support.programs import end
from support.server import Server, wait_for
from support.tiny_models import Qwen35, random_tokens

TIMEOUT_S = 1.5
SLACK_S = 5  # for a loaded machine; far less than the default timeout of 30 s
# Short, since a daemon's sums for a longer prompt may round differently.
PROMPT = random_tokens(12)
ANSWER_TOKENS = 1000
GREEDY = {"temperature": 0, "cache_prompt": False}
CACHE = "--moe-expert-cache-size"


def recipe(seed=1):
    return Qwen35.narrow(expert_count=16, experts_used=3, seed=seed)


@pytest.fixture
def model(tiny_models):
    return tiny_models.path(recipe(), "Q8_0")


class Daemon:
    """One that can be started again at the same endpoint."""

    def __init__(self, programs, model, endpoint, *key, host=None):
        self.programs, self.endpoint, self.host = programs, endpoint, host
        admission = key or (("--insecure",) if endpoint.startswith("tcp") else ())
        self.flags = ("-t", 1, "--listen", endpoint, *admission)
        self.client_flags = ("--experts", endpoint, *key)
        self.start(model)

    def start(self, model, *flags):
        self.process = start_daemon(self.programs, "-m", model, *self.flags, *flags, host=self.host)

    def serve(self, serve, *flags, **options) -> Server:
        return serve(*self.client_flags, "--experts-timeout", TIMEOUT_S, "-t", 1, "-c", 1024, *flags, **options)


class Answer:
    """A stream that has begun."""

    def __init__(self, server: Server, token_count: int, begun_count: int = 2):
        body = {"prompt": PROMPT, "n_predict": token_count, "ignore_eos": True, "return_tokens": True}
        self.events = server.stream("/completion", body | GREEDY)
        self.tokens, self.error = [], None
        self.read(begun_count)

    def read(self, token_count=float("inf")) -> "Answer":
        while len(self.tokens) < token_count and (event := next(self.events, None)):
            if "error" in event:
                self.error = event["error"]["message"]
            elif not event["stop"]:
                self.tokens += event["tokens"]
        return self


def tokens_of(server: Server, count: int) -> list[int]:
    return server.complete(PROMPT, count, **GREEDY)["tokens"]


def await_health(server: Server, status: int):
    deadline = time.monotonic() + 4 * SLACK_S
    while (response := server.request("/health")).status != status:
        assert time.monotonic() < deadline, response.text + server.log
        time.sleep(0.02)
    return response


def endpoint_for(programs, scheme):
    return loopback_endpoint() if scheme == "tcp" else f"shm:{programs.home}/daemon"


@pytest.mark.sanitized
@pytest.mark.threaded
@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("scheme", ["shm", "tcp"])
def test_a_server_reports_a_killed_daemon_and_recovers_when_it_restarts(
    programs, serve, tiny_models, model, scheme, backend
):
    daemon = Daemon(programs, model, endpoint_for(programs, scheme))
    server = daemon.serve(serve, CACHE, 2, "--miss", "compute", backend=backend)
    expected = tokens_of(server, 8)

    answer = Answer(server, ANSWER_TOKENS)
    end(daemon.process)
    assert daemon.endpoint in answer.read().error
    assert answer.tokens[:8] == expected[: len(answer.tokens)]
    assert daemon.endpoint in await_health(server, 503).text
    assert server.request("/completion", {"prompt": PROMPT}).status == 503

    daemon.start(tiny_models.path(recipe(seed=2), "Q8_0"))
    wait_for(lambda: "another model" in await_health(server, 503).text)
    end(daemon.process)

    daemon.start(model)
    await_health(server, 200)
    assert tokens_of(server, 8) == expected


@pytest.mark.sanitized
def test_a_server_recovers_from_a_daemon_killed_while_its_head_drafts(programs, serve, tiny_models):
    model = tiny_models.path(replace(recipe(), has_head=True), "Q8_0")
    daemon = Daemon(programs, model, loopback_endpoint())
    server = daemon.serve(serve, "--spec-type", "draft-mtp", "--spec-draft-n-min", 7)
    before = server.complete(PROMPT, 8, **GREEDY)
    assert before["timings"]["draft_n"]
    for _ in range(3):
        answer = Answer(server, ANSWER_TOKENS)
        end(daemon.process)
        assert daemon.endpoint in answer.read().error
        daemon.start(model)
        await_health(server, 200)
        assert tokens_of(server, 8) == before["tokens"]


def test_an_idle_server_notices_that_its_daemon_is_gone(programs, serve, model):
    daemon = Daemon(programs, model, loopback_endpoint())
    server = daemon.serve(serve)
    end(daemon.process)
    await_health(server, 503)


@pytest.mark.sanitized
@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("scheme", ["shm", "tcp"])
def test_a_silent_daemon_fails_the_request_in_time_and_the_server_recovers(programs, serve, model, scheme, backend):
    daemon = Daemon(programs, model, endpoint_for(programs, scheme))
    server = daemon.serve(serve, CACHE, 2, "--miss", "compute", backend=backend)
    expected = tokens_of(server, 8)

    answer = Answer(server, ANSWER_TOKENS)
    start = time.monotonic()
    daemon.process.send_signal(signal.SIGSTOP)
    assert daemon.endpoint in answer.read().error
    assert TIMEOUT_S / 2 < time.monotonic() - start < TIMEOUT_S + SLACK_S

    daemon.process.send_signal(signal.SIGCONT)  # it now answers what was asked long ago
    await_health(server, 200)
    assert tokens_of(server, 8) == expected


@pytest.mark.parametrize("scheme", ["shm", "tcp"])
def test_signals_work_while_the_daemon_is_silent(programs, serve, model, scheme):
    daemon = Daemon(programs, model, endpoint_for(programs, scheme))
    patient = (*daemon.client_flags, "--experts-timeout", 600, "-t", 1, CACHE, 0, "--miss", "compute")
    server = serve(*patient)
    endless = ("run", "-ngl", 0, *patient, "--raw", "-p", "a", "--ignore-eos", "-c", 16384)
    client = programs.start("expert", *endless, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert client.stdout.read(1)
    answer = Answer(server, ANSWER_TOKENS)
    daemon.process.send_signal(signal.SIGSTOP)
    time.sleep(0.2)

    client.send_signal(signal.SIGINT)
    server.process.send_signal(signal.SIGINT)
    assert client.wait(SLACK_S) == -signal.SIGINT and server.process.wait(SLACK_S) == 0
    assert answer.read().error


def holdings(process) -> dict[str, int]:
    folder = Path(f"/proc/{process.pid}")
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    kib = sum(int(status[key].split()[0]) for key in ("RssAnon", "RssShmem"))
    return {"files": len(list((folder / "fd").iterdir())), "threads": int(status["Threads"]), "kib": kib}


class Chaos:
    """Two servers share a daemon across a link. The first is never killed, so it would gather any leak."""

    TOKENS = 400

    def __init__(self, programs, serve, model, network, key, seed):
        self.random = random.Random(seed)
        self.programs, self.serve, self.model, self.network = programs, serve, model, network
        self.expected = tokens_of(serve("-m", model, "-t", 1, "-c", 1024), self.TOKENS)
        self.daemon = Daemon(programs, model, endpoint_of(network), "--key-file", key, host=network.ram)
        self.servers = [self.daemon.serve(serve, CACHE, 4, "--miss", "compute"), self.new_server()]
        self.outcomes = Counter()

    def new_server(self):
        flags = (CACHE, self.random.choice([0, 2, 8]), "--miss", self.random.choice(["auto", "copy", "compute"]))
        return self.daemon.serve(self.serve, *flags)

    def pause(self):
        """Well within the timeout, or well past it."""
        time.sleep(self.random.choice([0.05, 0.2, TIMEOUT_S + 0.3]))

    def freeze(self, process):
        process.send_signal(signal.SIGSTOP)
        self.pause()
        process.send_signal(signal.SIGCONT)

    def restart_daemon(self):
        end(self.daemon.process)
        time.sleep(self.random.choice([0, 0.3]))
        self.restarts_left -= 1
        flags = self.random.choice([(), ("--ram", "1536K")])
        # The last daemon is compared with the first, and one that reads the disk has more threads.
        self.daemon.start(self.model, *(flags if self.restarts_left else ()))

    def stop_daemon(self):
        self.freeze(self.daemon.process)

    def partition(self):
        self.network.cut()
        self.pause()
        self.network.mend()

    def restart_daemon_unseen(self):
        self.network.cut()
        self.restart_daemon()
        self.network.mend()

    def stop_client(self):
        self.freeze(self.random.choice(self.servers).process)

    def restart_client(self):
        lost = self.answers.pop()
        end(self.servers[1].process)
        lost.events.close()
        self.servers[1] = self.new_server()

    FAULTS = (restart_daemon, stop_daemon, partition, restart_daemon_unseen, stop_client, restart_client)

    def await_recovery(self):
        """A fault that came too late for one request may fail the next."""
        for server in self.servers:
            body = {"prompt": PROMPT, "n_predict": 20, "ignore_eos": True, "return_tokens": True} | GREEDY
            deadline = time.monotonic() + 4 * SLACK_S
            while (response := server.request("/completion", body)).status != 200:
                assert response.status == 503 and time.monotonic() < deadline, response.text
                time.sleep(0.05)
            assert response.json["tokens"] == self.expected[:20]

    def run_round(self, fault):
        self.answers = [Answer(server, self.TOKENS, self.random.randint(1, 40)) for server in self.servers]
        fault(self)
        for answer in self.answers:
            tokens = answer.read().tokens
            assert tokens == (self.expected[: len(tokens)] if answer.error else self.expected)
            assert not answer.error or (self.daemon.endpoint in answer.error and fault != Chaos.restart_client)
            self.outcomes[fault.__name__, "failed" if answer.error else "whole"] += 1
        self.await_recovery()

    def settled_holdings(self, client_count):
        wait_for(lambda: daemon_status(self.programs, *self.daemon.client_flags)["clients"] <= client_count)
        return holdings(self.servers[0].process), holdings(self.daemon.process)


def test_chaos(programs, serve, model, network, tmp_path):
    """CHAOS_ROUNDS and CHAOS_SEED make it longer, or another."""
    round_count, seed = int(os.environ.get("CHAOS_ROUNDS", len(Chaos.FAULTS))), int(os.environ.get("CHAOS_SEED", 1))
    with network.gpu.entered():
        chaos = Chaos(programs, serve, model, network, new_key(programs, tmp_path / "key"), seed)
        chaos.run_round(Chaos.stop_client)
        before = chaos.settled_holdings(4)
        faults = [Chaos.FAULTS[number % len(Chaos.FAULTS)] for number in range(round_count)]
        chaos.random.shuffle(faults)
        chaos.restarts_left = sum(fault in (Chaos.restart_daemon, Chaos.restart_daemon_unseen) for fault in faults)
        for number, fault in enumerate(faults):
            print(f"seed {seed}, round {number}: {fault.__name__}")
            chaos.run_round(fault)
        after = chaos.settled_holdings(4)

    print(*sorted(chaos.outcomes.items()), before, after, sep="\n")
    assert chaos.outcomes["restart_daemon", "failed"] > 0
    for first, last in zip(before, after, strict=True):
        assert last["files"] <= first["files"] + 2 and last["threads"] <= first["threads"] + 2
        assert last["kib"] <= first["kib"] + 8192
