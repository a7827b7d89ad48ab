"""A daemon that stalls hangs nobody, an idle one takes no time, and a dead one leaves nothing behind."""

import fcntl
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness.running import loopback_endpoint
from support.network import new_key, start_daemon
from support.processes import children_of, processor_seconds
from support.programs import TIMEOUT_S
from support.server import wait_for
from support.stalled_disk import stalled_options
from support.tiny_models import Llama

SMALL = ("-c", 64, "-t", 1)


@pytest.fixture
def model(tiny_models) -> Path:
    return tiny_models.path(Llama.narrow(), "Q8_0")


def start_client(programs, *flags: object, **options) -> subprocess.Popen:
    command = ("bench", "-ngl", 0, "-p", 1, "-n", 1, *SMALL, *flags)
    return programs.start("expert", *command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def last_words(client: subprocess.Popen) -> str:
    log = client.communicate(timeout=TIMEOUT_S)[1]
    assert client.returncode == 1, log
    return log.splitlines()[-1]


def own_daemons_files(programs) -> list[Path]:
    return sorted(programs.home.glob("expertd-*/*"))


def test_a_daemon_that_stalls_while_loading_times_out_and_ends_on_sigterm(programs, model):
    socket = programs.home / "daemon"
    daemon = programs.start("expertd", "-m", model, "--listen", f"shm:{socket}", **stalled_options())
    wait_for(socket.exists)
    client = start_client(programs, "-m", model, "--experts", f"shm:{socket}", "--experts-timeout", 2)
    assert f"shm:{socket}: it has read nothing of its model for 2 s" in last_words(client)
    daemon.terminate()
    assert daemon.wait(TIMEOUT_S) == 0 and not list(programs.home.glob("daemon*"))


def test_an_own_daemon_that_stalls_while_loading_leaves_after_its_client(programs, model):
    client = start_client(programs, "-m", model, "--experts-timeout", 2, **stalled_options())
    assert "it has read nothing of its model" in last_words(client)
    wait_for(lambda: not own_daemons_files(programs))


def catches_sigterm(pid: int) -> bool:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return status["Name"].strip() == "expertd" and bool(int(status["SigBlk"], 16) >> signal.SIGTERM - 1 & 1)


def test_a_daemon_that_stalls_before_it_listens_times_out_and_ends_on_sigterm(programs, model):
    daemon = start_daemon(programs, "-m", model)
    _, lock_path = own_daemons_files(programs)
    daemon.terminate()
    assert daemon.wait(TIMEOUT_S) == 0 and not own_daemons_files(programs)

    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as an earlier daemon does while its memory is freed
        daemon = programs.start("expertd", "-m", model)
        wait_for(lambda: catches_sigterm(daemon.pid))
        daemon.terminate()
        client = start_client(programs, "-m", model, "--experts-timeout", 1)
        (own,) = wait_for(lambda: children_of(client.pid))
        assert "did not listen within 1 s" in last_words(client)
        assert daemon.wait(TIMEOUT_S) == 0
        wait_for(lambda: not Path(f"/proc/{own}/exe").exists())
        assert own_daemons_files(programs) == [lock_path]


@pytest.mark.sanitized
@pytest.mark.threaded
def test_an_own_daemon_that_dies_five_times_leaves_no_zombie_and_no_file(programs, serve, model):
    server = serve("-m", model, *SMALL)
    for count in range(1, 6):
        (daemon,) = children_of(server.process.pid)
        os.kill(daemon, signal.SIGKILL)
        wait_for(lambda count=count: server.log.count("ready again") == count)
        wait_for(lambda daemon=daemon: daemon not in children_of(server.process.pid))
    server.complete([1], 1)
    server.stop()
    wait_for(lambda: not own_daemons_files(programs))


def test_a_command_whose_own_daemon_is_killed_leaves_no_file(programs, model):
    flags = ("-m", model, "-ngl", 0, "-t", 1, "--moe-expert-cache-size", 0, "--miss", "compute", "-c", 16384)
    endless = ("run", *flags, "--raw", "-p", "a", "--ignore-eos")
    client = programs.start("expert", *endless, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert client.stdout.read(1)
    (daemon,) = children_of(client.pid)
    os.kill(daemon, signal.SIGKILL)
    client.communicate(timeout=TIMEOUT_S)
    assert client.returncode == 1 and not own_daemons_files(programs)


def test_the_daemons_of_idle_servers_sleep(programs, serve, model, tmp_path):
    key, endpoint = ("--key-file", new_key(programs, tmp_path / "key")), loopback_endpoint()
    remote = start_daemon(programs, "-m", model, "-t", 2, "--listen", endpoint, *key)
    flags = ("-c", 64, "-t", 2, "--moe-expert-cache-size", 0, "--miss", "compute")
    servers = serve("-m", model, *flags), serve("--experts", endpoint, *key, *flags)
    daemons = *children_of(servers[0].process.pid), remote.pid
    for server in servers:
        server.complete([1, 2], 4)
    time.sleep(1)

    start, before = time.monotonic(), list(map(processor_seconds, daemons))
    time.sleep(4)
    for daemon, earlier in zip(daemons, before, strict=True):
        assert (processor_seconds(daemon) - earlier) / (time.monotonic() - start) < 0.002
