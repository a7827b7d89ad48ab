"""Two hosts on one machine: network namespaces joined by a veth pair. It needs root and iproute2."""

import ctypes
import os
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self


class NetworkError(Exception):
    """The namespaces, or a change to their link, could not be made."""


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    mac: str

    @property
    def prefix(self) -> tuple[str, ...]:
        """Put before a command, this runs it on that host, with the same process id."""
        return ("ip", "netns", "exec", self.namespace)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Within the block, the calling thread's new sockets, threads and processes are on this host."""
        with Path("/proc/thread-self/ns/net").open() as before, Path("/run/netns", self.namespace).open() as after:
            set_namespace(after.fileno())
            try:
                yield
            finally:
                set_namespace(before.fileno())


def set_namespace(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
        raise NetworkError(f"setns: {os.strerror(ctypes.get_errno())}")


def run(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)
    except OSError as error:
        raise NetworkError(f"{command}: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        raise NetworkError(f"{command}: {error.stderr.strip()}") from error


class Network:
    """`with Network() as network:` gives the hosts `ram` and `gpu`. They reach only each other, so any port is free."""

    def __init__(self) -> None:
        name = f"expertd-{os.getpid()}-{secrets.token_hex(2)}"
        self.ram = Host(f"{name}-ram", "192.0.2.1", "02:00:00:00:00:01")
        self.gpu = Host(f"{name}-gpu", "192.0.2.2", "02:00:00:00:00:02")
        self.made: list[Host] = []

    def __enter__(self) -> Self:
        try:
            self.create()
        except NetworkError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        while self.made:
            run(f"ip netns delete {self.made.pop().namespace}")

    def create(self) -> None:
        for host in (self.ram, self.gpu):
            run(f"ip netns add {host.namespace}")
            self.made.append(host)
        run(f"ip -n {self.ram.namespace} link add v0 type veth peer name v0 netns {self.gpu.namespace}")
        for host in self.made:
            run(f"ip -n {host.namespace} address add {host.address}/24 dev v0")
            run(f"ip -n {host.namespace} link set v0 address {host.mac} up")
            run(f"ip -n {host.namespace} link set lo up")

    def shape(self, gigabits: float) -> None:
        """Limits each direction's rate. A message below the burst passes at once, so this adds no latency."""
        for host in self.made:
            run(f"tc -n {host.namespace} qdisc replace dev v0 root tbf rate {gigabits}gbit burst 256kb latency 5ms")

    def cut(self) -> None:
        """Packets vanish, and neither side is told: each sends to a MAC address that nobody has."""
        self.address_packets("02:00:00:00:00:ff", "02:00:00:00:00:ff")

    def mend(self) -> None:
        self.address_packets(self.ram.mac, self.gpu.mac)

    def address_packets(self, ram_mac: str, gpu_mac: str) -> None:
        for host, peer, mac in ((self.gpu, self.ram, ram_mac), (self.ram, self.gpu, gpu_mac)):
            run(f"ip -n {host.namespace} neighbour replace {peer.address} lladdr {mac} dev v0 nud permanent")
