"""What a daemon on tcp:// does about those without a key, and about a host that has gone."""

import socket
import struct
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from harness.running import loopback_endpoint, memory_bytes
from support.network import daemon_status, endpoint_of, start_daemon
from support.server import wait_for
from support.tiny_models import Llama

RELEASED_KEY = Path(__file__).resolve().parents[1] / "fixtures/key-1/key.txt"
KEY = ("--key-file", RELEASED_KEY)
MIB = 1 << 20


@pytest.fixture
def model(tiny_models) -> Path:
    return tiny_models.path(Llama())


@pytest.mark.parametrize(
    "place", ["tcp://127.0.0.1", "TCP://localhost", "tcp://127.8.9.10", "tcp://[::1]", "rdma://127.0.0.1"]
)
def test_loopback_too_needs_a_key_or_insecure(programs, model, place):
    endpoint = loopback_endpoint().replace("tcp://127.0.0.1", place)
    result = programs.run("expertd", "-m", model, "--listen", endpoint, check=False, timeout_s=60)
    assert result.returncode == 2
    assert "libibverbs" in result.stderr or all(
        part in result.stderr for part in (endpoint, "--key-file", "--insecure")
    )


@pytest.mark.sanitized
def test_the_key_of_version_0_1_0_admits_its_holders(programs, model):
    start_daemon(programs, "-m", model, "-t", 1, "--listen", endpoint := loopback_endpoint(), *KEY)
    assert daemon_status(programs, "--experts", endpoint, *KEY)["ready"]


def greeting(mechanism: bytes) -> bytes:
    """ZMTP 3.0, as rfc.zeromq.org/spec/23 has it."""
    return b"\xff" + bytes(8) + b"\x7f\x03\x00" + mechanism.ljust(20, b"\0") + bytes(32)


READY = b"\x05READY\x0bSocket-Type" + struct.pack(">I", 6) + b"DEALER"
FRAME_WITH_MORE = b"\x03" + struct.pack(">Q", 1 << 16) + bytes(1 << 16)
OPENINGS = {
    "no-security": (greeting(b"NULL") + bytes([4, len(READY)]) + READY, FRAME_WITH_MORE),
    "curve-without-a-handshake": (greeting(b"CURVE"), FRAME_WITH_MORE),
    "zmtp-2": (b"\xff" + bytes(8) + b"\x7f\x01\x05\x00\x00", FRAME_WITH_MORE),
    "zmtp-1": (b"\x01\x00", b"\xff" + struct.pack(">Q", 1 + (1 << 16)) + b"\x01" + bytes(1 << 16)),
}


def frames_taken(endpoint: str, opening: bytes, frame: bytes, count: int) -> int:
    sent = 0
    with (
        socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2])), 60) as link,
        suppress(ConnectionError),
    ):
        link.sendall(opening)
        answer = b""
        while READY in opening and b"READY" not in answer and (more := link.recv(4096)):
            answer += more
        while sent < count:
            link.sendall(frame)
            sent += 1
    return sent


@pytest.mark.parametrize("name", OPENINGS)
def test_a_message_of_8192_frames_without_the_key_is_cut_off_and_takes_no_memory(programs, model, name):
    keyed, plain = loopback_endpoint(), loopback_endpoint()
    daemon = start_daemon(programs, "-m", model, "-t", 1, "--listen", keyed, *KEY)
    before = memory_bytes(daemon.pid, "VmHWM")
    assert frames_taken(keyed, *OPENINGS[name], 8192) < 512
    assert memory_bytes(daemon.pid, "VmHWM") - before < 8 * MIB
    assert daemon_status(programs, "--experts", keyed, *KEY)["ready"]

    if name != "curve-without-a-handshake":  # The same bytes are sound ZeroMQ: it is the key that stops them.
        start_daemon(programs, "-m", model, "-t", 1, "--listen", plain, "--insecure")
        assert frames_taken(plain, *OPENINGS[name], 512) == 512


def test_a_host_that_vanishes_is_given_up_whether_idle_or_in_mid_reply(programs, model, network):
    local, remote = ("--experts", f"shm:{programs.home}/daemon"), ("--experts", endpoint_of(network), *KEY)
    start_daemon(programs, "-m", model, "-t", 1, "--listen", local[1], "--listen", *remote[1:], host=network.ram)
    endless = ("run", "-ngl", 0, "-t", 1, *remote, "--experts-timeout", 600, "--raw", "-p", "a", "-c", 256)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    network.shape(0.0005)
    programs.start("expert", *endless, prefix=network.gpu.prefix, **streams)

    def unsent_bytes() -> list[int]:
        table = subprocess.check_output([*network.ram.prefix, "ss", "-Htn", "state", "established"], text=True)
        return sorted(int(line.split()[1]) for line in table.splitlines())

    wait_for(lambda: (queues := unsent_bytes()) and queues[0] == 0 and queues[-1] > 100000)
    network.cut()
    deadline = time.monotonic() + 60  # Left to itself, Linux would try for 15 minutes.
    while daemon_status(programs, *local)["connections"]:
        assert time.monotonic() < deadline
        time.sleep(0.5)
