#!/usr/bin/env python3
"""Runs `expert bench` across a shaped link with each value of --miss, and exits with status 1 if a goal is missed.

The values take turns. `auto` is compared with the better fixed choice. The time that the client stands waiting in a
layer with a miss is compared with the daemon's compute time plus a bare ZeroMQ round trip. It needs root.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from harness.namespaces import Network, NetworkError
from harness.running import BenchError, measure, running

MODES = ("auto", "compute", "copy")
AUTO_GOAL, WAIT_GOAL, WAIT_GOAL_GIGABITS = 0.9, 1.25, 1
CACHE_DIVISOR = 4


class Hosts:
    def __init__(self, network: Network, args: argparse.Namespace) -> None:
        self.network, self.args = network, args
        self.programs: Path = args.build / "bin"
        self.endpoint, self.echo = (f"tcp://{network.ram.address}:{port}" for port in (7000, 7001))

    def on_client(self, program: str, *arguments: object) -> dict[str, Any]:
        return measure(*self.network.gpu.prefix, self.programs / program, *arguments)

    def expert(self, command: str, *flags: object) -> dict[str, Any]:
        return self.on_client("expert", command, "--json", "--experts", self.endpoint, *flags)

    def run(self, mode: str) -> dict[str, float]:
        model = ("-m", self.args.model, "-ngl", 0, "-t", self.args.threads)
        cache = ("--moe-expert-cache-size", self.expert("plan", *model)["experts_per_layer"] // CACHE_DIVISOR)
        report = self.expert("bench", *model, *cache, "--miss", mode, "-p", self.args.prompt, "-n", self.args.decode)
        stats = report["stats"]
        figures = {name: report[name] for name in ("prefill_tps", "decode_tps", "hit_rate")}
        figures["prompt_link_bytes"] = stats["prompt_link_bytes"]
        if mode == "compute":
            figures["wait_us"] = stats["blocked_ns"] / stats["requests"] / 1000
            figures["floor_us"] = self.floor_us(stats["computed"] / stats["requests"])
        print(mode, json.dumps(figures), file=sys.stderr)
        return figures

    def floor_us(self, miss_count: float) -> float:
        """The daemon's compute time plus a bare round trip, scaled from a request of the nearest whole size."""
        whole = round(miss_count)
        alone = self.on_client("link_speed", "--experts", self.endpoint, "--misses", whole)
        sizes = ("--request", alone["request_bytes"], "--reply", round(alone["reply_bytes"] * miss_count / whole))
        bare = self.on_client("zmq_round_trip", "--at", self.echo, *sizes, "-n", 400)
        return float(alone["compute_us"] * miss_count / whole + bare["median_us"])

    def compare(self, gigabits: float) -> bool:
        """Prints rows of the table, and returns whether they meet the goals."""
        self.network.shape(gigabits)
        # A run after `copy`, which leaves the machine mostly idle, starts slower.
        orders = [MODES, ("compute", "auto", "copy")]
        rounds = [{mode: self.run(mode) for mode in orders[number % 2]} for number in range(self.args.rounds)]

        def median_of(mode: str, name: str) -> float:
            return median(one[mode][name] for one in rounds)

        is_met = True
        for work, name in (("Prompt", "prefill_tps"), ("Decode", "decode_tps")):
            auto, compute, copy = (median_of(mode, name) for mode in MODES)
            ratio = auto / max(compute, copy)
            print(f"| {gigabits:g} | {work} | {auto:.1f} | {compute:.1f} | {copy:.1f} | {ratio:.2f} |")
            is_met &= ratio >= AUTO_GOAL
        wait, floor, hit_rate = (median_of("compute", name) for name in ("wait_us", "floor_us", "hit_rate"))
        print(f"At {hit_rate:.0%} hits a layer with a miss waits {wait:.0f} us; the floor is {floor:.0f}", flush=True)
        return is_met and (gigabits != WAIT_GOAL_GIGABITS or wait <= WAIT_GOAL * floor)

    def compare_all(self) -> bool:
        daemon = ("-m", self.args.model, "-t", self.args.threads, "--listen", self.endpoint, "--insecure")
        with (
            running(*self.network.ram.prefix, self.programs / "expertd", *daemon),
            running(*self.network.ram.prefix, self.programs / "zmq_round_trip", "--serve", "--at", self.echo),
        ):
            print(f"| Gb/s | Tokens/s | {' | '.join(MODES)} | auto / the better |\n" + "|---" * 6 + "|")
            results = [self.compare(gigabits) for gigabits in self.args.gigabits]
        return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", type=Path, required=True)
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("-t", "--threads", type=int, default=1, help="on each host; default: %(default)s")
    parser.add_argument("-p", "--prompt", type=int, default=128, metavar="TOKENS", help="default: %(default)s")
    parser.add_argument("-n", "--decode", type=int, default=64, metavar="TOKENS", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--gigabits", type=float, nargs="+", default=[1, 10], help="default: %(default)s")
    args = parser.parse_args()
    try:
        with Network() as network:
            return 0 if Hosts(network, args).compare_all() else 1
    except (NetworkError, BenchError, OSError) as error:
        print(f"compare_misses: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
