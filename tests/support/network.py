"""Daemons on a network. The `network` fixture gives a Network:

network.shape(1)
daemon = start_daemon(programs, "-m", model, "--listen", endpoint_of(network), "--insecure", host=network.ram)
programs.run("expert", "status", "--experts", endpoint_of(network), prefix=network.gpu.prefix)
network.cut()
"""

import json
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from harness.namespaces import Host, Network, NetworkError
from support.programs import Programs


@contextmanager
def network_or_skip() -> Iterator[Network]:
    with ExitStack() as stack:
        try:
            network = stack.enter_context(Network())
        except NetworkError as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        yield network


def endpoint_of(network: Network, port: int = 7000) -> str:
    return f"tcp://{network.ram.address}:{port}"


def new_key(programs: Programs, path: Path) -> Path:
    programs.run("expertd", "--new-key", path)
    return path


def start_daemon(
    programs: Programs, *flags: object, host: Host | None = None, prefix: Sequence = ()
) -> subprocess.Popen:
    """Returns when it is ready."""
    prefix = (*(host.prefix if host else ()), *prefix)
    process = programs.start("expertd", *flags, prefix=prefix, stderr=subprocess.PIPE, text=True)
    lines = []
    for line in process.stderr:
        if line.startswith("ready"):
            return process
        lines.append(line)
    pytest.fail(f"expertd ended with {process.wait()}:\n{''.join(lines)}")


def daemon_status(programs: Programs, *flags: object) -> dict:
    return json.loads(programs.run("expert", "status", "--json", *flags).stdout)
