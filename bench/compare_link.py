#!/usr/bin/env python3
"""Measures tcp:// between two network namespaces, without and with a key, and exits with status 1 if a goal is missed.

A miss is compared with the daemon's own compute time plus a bare ZeroMQ round trip of the same sizes, and FETCH with
the link's rate. It needs root.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness.namespaces import Network, NetworkError
from harness.running import BenchError, measure, running

ROUNDS = 3
GOAL_GIGABITS, MISS_GOAL, FETCH_GOAL = 1, 1.25, 0.9


def compare(network: Network, programs: Path, gigabits: float, client_flags: list[object], key: str) -> bool:
    """Prints a row of the table, and returns whether it meets the goals."""
    rounds = []
    for _ in range(ROUNDS):
        ours = measure(*network.gpu.prefix, programs / "link_speed", *client_flags)
        sizes = ("--request", ours["request_bytes"], "--reply", ours["reply_bytes"], "-n", 400)
        bare = measure(
            *network.gpu.prefix, programs / "zmq_round_trip", "--at", f"tcp://{network.ram.address}:7001", *sizes
        )
        rounds.append(ours | bare)
    trip, compute, bare_trip, fetch = (
        median(figures[name] for figures in rounds)
        for name in ("round_trip_us", "compute_us", "median_us", "fetch_bytes_per_second")
    )
    ratio, share = trip / (compute + bare_trip), 8 * fetch / (gigabits * 1e9)
    times = f"{trip:.0f} | {compute:.0f} | {bare_trip:.0f} | {ratio:.2f}"
    print(f"| {gigabits:g} | {key} | {times} | {fetch / 1e6:.0f} | {share:.0%} |", flush=True)
    return gigabits != GOAL_GIGABITS or (ratio <= MISS_GOAL and share >= FETCH_GOAL)


def compare_all(args: argparse.Namespace, network: Network, key_file: Path) -> bool:
    programs, endpoint = args.build / "bin", f"tcp://{network.ram.address}:7000"
    subprocess.run([programs / "expertd", "--new-key", key_file], check=True, capture_output=True)
    print("| Gb/s | Key | Miss, us | Compute, us | Bare trip, us | Ratio | FETCH, MB/s | Of the link |")
    print("|---" * 8 + "|")
    results = []
    for key, key_flags in (("no", []), ("yes", ["--key-file", key_file])):
        daemon = ("-m", args.model, "-t", args.threads, "--listen", endpoint, *(key_flags or ["--insecure"]))
        with (
            running(*network.ram.prefix, programs / "expertd", *daemon),
            running(
                *network.ram.prefix, programs / "zmq_round_trip", "--serve", "--at", f"tcp://{network.ram.address}:7001"
            ),
        ):
            for gigabits in args.gigabits:
                network.shape(gigabits)
                flags = ["--experts", endpoint, "--misses", args.misses, *key_flags]
                results.append(compare(network, programs, gigabits, flags, key))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", type=Path, required=True)
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("-t", "--threads", type=int, default=1, help="the daemon's; default: %(default)s")
    parser.add_argument("--misses", type=int, default=2, help="experts in a request; default: %(default)s")
    parser.add_argument("--gigabits", type=float, nargs="+", default=[1, 2.5, 10], help="default: %(default)s")
    args = parser.parse_args()
    try:
        with Network() as network, tempfile.TemporaryDirectory() as folder:
            return 0 if compare_all(args, network, Path(folder, "key")) else 1
    except (NetworkError, BenchError, OSError) as error:
        print(f"compare_link: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
