#!/usr/bin/env python3
"""Measures total decode speed as slots are added, and exits with status 1 if it ever falls.

Each round takes every count of slots in turn, so that a change in the machine's load falls on all. Flags after `--` go
to `expert bench`, which runs the server's decode step and, unlike the server, takes a twin.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness.running import BenchError, output_of, positive, running


def measure(args: argparse.Namespace) -> dict[int, list[float]]:
    speeds: dict[int, list[float]] = {count: [] for count in sorted(args.slots)}
    with tempfile.TemporaryDirectory() as folder:
        endpoint, shared = f"shm:{folder}/daemon", ("-m", args.model, "-t", args.threads)
        with running(args.build / "bin/expertd", *shared, "--listen", endpoint):
            for number in range(1, args.rounds + 1):
                for count, found in speeds.items():
                    flags = ("--experts", endpoint, "-np", count, "-p", args.prompt, "-n", args.decode, *args.flags)
                    report = json.loads(output_of(args.build / "bin/expert", "bench", "--json", *shared, *flags))
                    found.append(report["decode_tps"])
                    print(f"round {number}, -np {count}: {found[-1]:.1f}", file=sys.stderr)
    return speeds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="DIR", help="the build folder")
    parser.add_argument("-m", "--model", type=Path, required=True)
    parser.add_argument("-t", "--threads", type=positive, required=True, metavar="N")
    parser.add_argument("-p", "--prompt", type=positive, default=16, metavar="TOKENS", help="for each slot")
    parser.add_argument("-n", "--decode", type=positive, default=32, metavar="TOKENS", help="for each slot")
    parser.add_argument("--slots", type=positive, nargs="+", default=[1, 2, 4, 8, 12, 16], metavar="N", help="counts")
    parser.add_argument("--rounds", type=positive, default=3, metavar="N", help="of which the median counts")
    parser.add_argument("flags", nargs="*", metavar="FLAG")
    args = parser.parse_args()
    try:
        speeds = measure(args)
    except BenchError as error:
        print(f"slot_scaling: {error}", file=sys.stderr)
        return 1

    print(f"{args.model.name}, -t {args.threads}, tokens/s of all slots, median of {args.rounds}\n")
    print("| Slots | Decode | Range | Against the first | Goal: above all earlier |\n|---|---|---|---|---|")
    first, best, has_fallen = median(speeds[min(speeds)]), 0.0, False
    for count, found in speeds.items():
        speed = median(found)
        verdict = "met" if speed > best else "missed"
        print(f"| {count} | {speed:.1f} | {min(found):.1f} to {max(found):.1f} | {speed / first:.2f} | {verdict} |")
        has_fallen, best = has_fallen or speed <= best, max(best, speed)
    return int(has_fallen)


if __name__ == "__main__":
    sys.exit(main())
