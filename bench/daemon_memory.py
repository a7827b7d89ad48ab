#!/usr/bin/env python3
"""Measures what a daemon takes with --ram at half the experts' size, and exits with status 1 if a goal is missed.

Clients come and go, each with a prompt and some tokens that the daemon computes, and a cache that it fills. The model
starts out in the page cache, as after a download, so nothing else may be using the file.
"""

import argparse
import ctypes
import mmap
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGUFReader

from harness.running import BenchError, loopback_endpoint, measure, memory_bytes, running

MIB = 1 << 20
OVERHEAD_GOAL = 64 * MIB
CACHED_SHARE_GOAL = 0.01  # Pages at a tensor's ends are shared with its neighbours.

libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Usage:
    """In bytes. `idle` is after the last client has left."""

    ram: int
    peak: int
    idle: int
    read: int
    cached: int


def expert_extents(model: Path) -> list[tuple[int, int]]:
    tensors = GGUFReader(model).tensors
    return [(int(t.data_offset), int(t.n_bytes)) for t in tensors if t.name.endswith("_exps.weight")]


def cached_bytes(model: Path, extents: list[tuple[int, int]]) -> int:
    mapped = np.memmap(model, mode="r")
    pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    if libc.mincore(mapped.ctypes, ctypes.c_size_t(mapped.size), pages.ctypes):
        raise OSError(ctypes.get_errno(), "mincore")
    page_ranges = (pages[offset // mmap.PAGESIZE : (offset + size) // mmap.PAGESIZE] for offset, size in extents)
    return mmap.PAGESIZE * sum(int(np.count_nonzero(flags & 1)) for flags in page_ranges)


def watch(args: argparse.Namespace, extents: list[tuple[int, int]], endpoint: str, key_flags: list[object]) -> Usage:
    programs, ram = args.build / "bin", sum(size for _, size in extents) // 2
    with args.model.open("rb") as file:
        while file.read(16 * MIB):
            pass
    daemon_flags = ("-m", args.model, "-t", args.threads, "--ram", ram, "--listen", endpoint, *key_flags)
    client_flags = ("--json", "--experts", endpoint, *key_flags)
    work = ("-ngl", 0, "-t", 1, "-p", args.prompt, "-n", 8, "--miss", "compute", "--moe-expert-cache-size", 8)
    with running(programs / "expertd", *daemon_flags) as (daemon, _):
        for _ in range(args.clients):
            measure(programs / "expert", "bench", *client_flags, *work)
        while (status := measure(programs / "expert", "status", *client_flags))["connections"]:
            pass
        peak, idle = memory_bytes(daemon.pid, "VmHWM"), memory_bytes(daemon.pid, "VmRSS")
        return Usage(ram, peak, idle, int(status["disk_bytes"]) - ram, cached_bytes(args.model, extents))


def report(args: argparse.Namespace, folder: Path) -> bool:
    """Prints a table, and returns whether it meets the goals."""
    subprocess.run([args.build / "bin/expertd", "--new-key", folder / "key"], check=True, capture_output=True)
    tcp = loopback_endpoint()
    extents, results = expert_extents(args.model), []
    print("| MiB | `--ram` | Peak over that | With no client left | Read after loading | Experts in the page cache |")
    print("|---" * 6 + "|")
    for name, endpoint, key_flags in (
        ("shm", f"shm:{folder}/socket", []),
        ("tcp", tcp, ["--key-file", folder / "key"]),
    ):
        usage = watch(args, extents, endpoint, [*key_flags])
        figures = (usage.ram, usage.peak - usage.ram, usage.idle - usage.ram, usage.read, usage.cached)
        print(f"| {name} |" + "".join(f" {figure / MIB:.1f} |" for figure in figures), flush=True)
        results.append(usage.peak - usage.ram <= OVERHEAD_GOAL and usage.cached <= CACHED_SHARE_GOAL * 2 * usage.ram)
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", type=Path, required=True, help="a GGUF of one file")
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("-t", "--threads", type=int, default=-1, help="the daemon's; default: one a core")
    parser.add_argument("-p", "--prompt", type=int, default=512, help="tokens; default: %(default)s")
    parser.add_argument("--clients", type=int, default=3, help="one after another; default: %(default)s")
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            return 0 if report(args, Path(folder)) else 1
    except (BenchError, OSError) as error:
        print(f"daemon_memory: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
