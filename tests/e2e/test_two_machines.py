"""Experts on another host: the same logits over any transport and any split, and a start-up that says what it does."""

import re
import socket
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from harness.running import loopback_endpoint
from support.agreement import DEVICES, EVERY_BACKEND
from support.network import daemon_status, endpoint_of, new_key, start_daemon
from support.tiny_gemma import GEMMA_MOE
from support.tiny_models import GraniteMoe, Qwen35, random_tokens

EXPERTS = 16
MODELS = {
    "qwen35moe": (Qwen35.narrow(expert_count=EXPERTS, experts_used=3), "Q8_0"),
    "granitemoe": (GraniteMoe.narrow(layer_count=3, expert_count=EXPERTS, experts_used=4), "MIXED"),
    "gemma4": (GEMMA_MOE.narrow(expert_count=EXPERTS, sliding_window=24), "Q4_0"),
}
CACHE = "--moe-expert-cache-size"
# A piece of up to 16 tokens gets each expert's own output from a daemon; a longer one gets sums.
SHORT_PROMPT, LONG_PROMPT, TOKENS = 12, 40, random_tokens(64)


@pytest.fixture
def model(tiny_models):
    return tiny_models.path(*MODELS["qwen35moe"])


@pytest.fixture
def daemon(programs, tmp_path):
    """Starts one, by default on tcp:// with a key, and gives the flags that reach it."""
    key_file = new_key(programs, tmp_path / "key")

    def start(model, *flags, endpoint=None):
        key = () if endpoint else ("--key-file", key_file)
        endpoint = endpoint or loopback_endpoint()
        start_daemon(programs, "-m", model, "-t", 1, "--listen", endpoint, *key, *flags)
        return ("--experts", endpoint, *key)

    return start


def refusal(programs, *flags) -> str:
    """The last line of a start-up that must fail, and must start no daemon of its own."""
    result = programs.run("expert", "bench", "-ngl", 0, "-p", 1, "-n", 1, *flags, check=False)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert not [path for path in programs.home.glob("expertd-*/*") if path.is_socket()]
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("name", MODELS)
def test_a_client_with_no_file_gets_the_local_logits(programs, tiny_models, daemon, name, backend):
    model = tiny_models.path(*MODELS[name])
    tokens = TOKENS if backend == "cpu" else TOKENS[:28]
    expected = programs.logits(model, tokens, SHORT_PROMPT, backend=backend)
    remote = daemon(model)
    for cache, miss in ((0, "compute"), (5, "compute"), (5, "copy"), (3, "auto")):
        flags = (*remote, CACHE, cache, "--miss", miss)
        logits, stats = programs.logits_and_stats(None, tokens, SHORT_PROMPT, *flags, backend=backend)
        assert logits.tobytes() == expected.tobytes(), flags
        assert miss == "auto" or (stats["copied"] > 0, stats["computed"] > 0) == (miss == "copy", miss == "compute")
        assert (stats["hits"] > 0) == (cache > 0) and stats["pinned_bytes"] == 0


@pytest.mark.sanitized
@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=pytest.mark.threaded), *DEVICES])
@pytest.mark.parametrize("scheme", ["shm", "tcp"])
@pytest.mark.parametrize(("daemon_count", "is_on_disk"), [(1, True), (2, False), (2, True)])
def test_several_daemons_and_the_disk_give_the_same_logits(
    programs, model, daemon, scheme, daemon_count, is_on_disk, backend
):
    tokens = TOKENS[:24]
    expected = programs.logits(model, tokens, SHORT_PROMPT, backend=backend)
    held_bytes = programs.plan(model, backend="cpu")["bytes"]["experts", "daemon"] // daemon_count
    ram = ("--ram", held_bytes // 2) if is_on_disk else ()
    remotes = [
        daemon(model, "--layers", layers, *ram, endpoint=f"shm:{programs.home / layers}" if scheme == "shm" else None)
        for layers in (["0-3"] if daemon_count == 1 else ["2-3", "0-1"])
    ]
    flags = [flag for remote in remotes for flag in remote]
    before = [daemon_status(programs, *remote) for remote in remotes]
    for miss in ("compute", "copy"):
        logits = programs.logits(None, tokens, SHORT_PROMPT, *flags, CACHE, 3, "--miss", miss, backend=backend)
        assert logits.tobytes() == expected.tobytes(), miss
    for remote, first in zip(remotes, before, strict=True):
        last = daemon_status(programs, *remote)
        assert last["computed_experts"] > 0 and last["fetch_count"] > 0
        assert (last["disk_bytes"] > first["disk_bytes"]) == is_on_disk


@pytest.mark.sanitized
@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_long_prompt_is_exact_when_streamed_and_close_when_summed(programs, model, daemon, backend):
    tokens = TOKENS[: LONG_PROMPT + 3]
    expected = programs.logits(model, tokens, LONG_PROMPT, backend=backend)
    flags = (*daemon(model), CACHE, 4, "--miss")
    streamed, stats = programs.logits_and_stats(None, tokens, LONG_PROMPT, *flags, "copy", backend=backend)
    assert streamed.tobytes() == expected.tobytes()
    assert stats["prompt_computed"] == 0 < stats["prompt_link_bytes"]

    summed, stats = programs.logits_and_stats(None, tokens, LONG_PROMPT, *flags, "compute", backend=backend)
    assert stats["prompt_link_bytes"] == 0 < stats["prompt_computed"]
    # Another order of sums flips a few roundings to 8 bits. One zeroed expert moves a row by a tenth.
    assert np.median(np.linalg.norm(summed - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.02


def test_the_cache_follows_the_routing_while_misses_are_computed(programs, model, daemon):
    tokens = random_tokens(4) * 150
    _, stats = programs.logits_and_stats(None, tokens, 1, *daemon(model), CACHE, 6, "--miss", "compute")
    assert stats["copied"] == 0 < stats["evicted"]


@pytest.mark.parametrize("locks", [False, True])
def test_mlock_says_when_a_daemon_leaves_the_experts_unlocked(programs, model, daemon, locks):
    remotes = (*daemon(model, "--layers", "0-1", "--mlock"), *daemon(model, "--layers", "2-3", *["--mlock"] * locks))
    _, result = programs.logits_and_result(None, TOKENS[:2], 1, *remotes, "--mlock")
    assert ("the experts are not locked" in result.stderr) != locks


def test_a_missing_key_file_is_named_with_its_flag(programs, tmp_path):
    line = refusal(programs, "--experts", loopback_endpoint(), "--key-file", tmp_path / "absent")
    assert f"--key-file: {tmp_path}/absent" in line


def test_a_gap_in_the_layers_is_named(programs, model, daemon):
    remotes = (*daemon(model, "--layers", "0-0"), *daemon(model, "--layers", "3-3"))
    line = refusal(programs, *remotes)
    assert "layers 1-2" in line and "--layers" in line


@contextmanager
def relay_as_version(endpoint: str, version: int):
    """An endpoint whose requests reach the daemon as those of another wire version, and whose replies come back."""
    ours, other = (b"EXPD" + number.to_bytes(2, "little") for number in (2, version))

    def pump(source, sink, old_start, new_start):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                sink.sendall(data.replace(old_start, new_start))

    def accept(listener):
        with suppress(OSError):
            while True:
                near, _ = listener.accept()
                far = socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2])))
                for ends in ((near, far, ours, other), (far, near, other, ours)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.sanitized
def test_start_up_names_the_endpoint_and_the_fault(programs, tiny_models, model, daemon, tmp_path):
    def check(cause, endpoint, *flags):
        start = time.monotonic()
        line = refusal(programs, "--experts", endpoint, *flags)
        assert endpoint in line and re.search(cause, line.replace(endpoint, "")), line
        assert time.monotonic() - start < 15  # half of --experts-timeout

    for nowhere in (loopback_endpoint(), f"shm:{tmp_path}/none"):
        check("nothing listens|no daemon", nowhere, "-m", model)

    _, endpoint, *key = daemon(model)
    check("key", endpoint, "-m", model)
    check("key", endpoint, "--key-file", new_key(programs, tmp_path / "other"))
    other_weights = tiny_models.path(Qwen35.narrow(expert_count=EXPERTS, experts_used=3, seed=2), "Q8_0")
    check("another model", endpoint, *key, "-m", other_weights)

    start_daemon(programs, "-m", model, "--listen", plain := loopback_endpoint(), "--insecure")
    with relay_as_version(plain, 7) as relay:
        check("version 2, and the client version 7: upgrade expertd", relay, "-m", model)


def test_start_up_over_a_slow_link_does_not_time_out(programs, model, network):
    remote = ("--experts", endpoint_of(network))
    start_daemon(programs, "-m", model, "--listen", endpoint_of(network), "--insecure", host=network.ram)
    expected = programs.logits(model, TOKENS[:2], 1)
    dense_bytes = programs.plan(model, "--no-mmap", backend="cpu")["bytes"]["dense", "ram"]
    timeout_s = 1
    network.shape(8 * dense_bytes / (3 * timeout_s) / 1e9)

    def start_up(path):
        before = daemon_status(programs, *remote)["model_bytes"]
        start = time.monotonic()
        logits, result = programs.logits_and_result(path, TOKENS[:2], 1, *remote, "--experts-timeout", timeout_s)
        assert logits.tobytes() == expected.tobytes()
        return daemon_status(programs, *remote)["model_bytes"] - before, time.monotonic() - start, result.stderr

    with network.gpu.entered():
        sent_bytes, seconds, log = start_up(None)
        assert sent_bytes >= dense_bytes * 0.9 and seconds > 2 * timeout_s
        assert re.search(r"dense weights .* 100% of [\d.]+ [KM]iB, [\d.]+ [KM]iB/s", log), log
        assert start_up(model)[0] == 0


@pytest.mark.real_model
def test_the_real_model_answers_on_a_host_that_cannot_see_its_file(programs, granite, network, tmp_path):
    key = ("--key-file", new_key(programs, tmp_path / "key"))
    start_daemon(programs, "-m", granite, "--listen", endpoint_of(network), *key, host=network.ram)
    # `ip netns exec` gives its command mounts of its own.
    hiding = (*network.gpu.prefix, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', granite.resolve().parent)
    flags = ("--experts", endpoint_of(network), *key, "-ngl", 0, CACHE, 4, "--temp", 0, "-n", 16)
    result = programs.run("expert", "run", *flags, "-p", "What is the capital of France?", prefix=hiding)
    assert "Paris" in result.stdout and "computed by expertd" in result.stderr
