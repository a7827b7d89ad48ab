#!/usr/bin/env python3
"""Sends a server large inputs, and then ten times as much. Exits with status 1 if that takes 20 times as long.

The time is the server's CPU time, and the best of three. Flags after `--` go to `expert serve`.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from harness.running import BenchError, running

MOST_RATIO = 20
ROUNDS = 3
Body = dict[str, Any]


def letters(count: int) -> str:
    return "".join(random.Random(1).choices("abcdefghijklmnopqrstuvwxyz", k=count))


def conversation(turn_count: int) -> Body:
    turn = [{"role": "user", "content": "What next? " * 9}, {"role": "assistant", "content": "The next step. " * 9}]
    return {"messages": turn * turn_count + turn[:1]}


def properties(count: int) -> Body:
    return {"type": "object", "properties": {f"key{i}": {"type": "string"} for i in range(count)}}


def tools(count: int) -> Body:
    return conversation(0) | {"tools": [{"name": f"tool{i}", "input_schema": properties(8)} for i in range(count)]}


def constrained(schema: Body) -> Body:
    return {"prompt": "a", "n_predict": 0, "json_schema": schema}


COUNT = "/v1/messages/count_tokens"
CASES: dict[str, tuple[str, int, Callable[[int], Body]]] = {
    "Bytes of prose": ("/tokenize", 100_000, lambda n: {"content": "A few words.\n" * (n // 13)}),
    "Letters with no space": ("/tokenize", 100_000, lambda n: {"content": letters(n)}),
    "Copies of one letter": ("/tokenize", 100_000, lambda n: {"content": "a" * n}),
    "Spaces": ("/tokenize", 100_000, lambda n: {"content": " " * n}),
    "Digits": ("/tokenize", 100_000, lambda n: {"content": "7" * n}),
    "Turns": (COUNT, 200, conversation),
    "Tools": (COUNT, 50, tools),
    "Properties of a schema": ("/completion", 500, lambda n: constrained(properties(n))),
    "Values of an enum": ("/completion", 2000, lambda n: constrained({"enum": [f"value{i}" for i in range(n)]})),
}


def cpu_seconds(address: str, pid: int, path: str, body: Body) -> float:
    clock = (~pid << 3) | 2  # what clock_getcpuclockid gives, which Python lacks
    with closing(HTTPConnection(address)) as connection:
        start = time.clock_gettime(clock)
        connection.request("POST", path, json.dumps(body))
        with connection.getresponse() as response:
            text = response.read()
        if response.status != 200:
            raise BenchError(f"{path}: status {response.status}: {text.decode()}")
        return time.clock_gettime(clock) - start


def compare(address: str, pid: int) -> bool:
    print("| Input | Count | ms | Ten times as many, ms | Ratio |\n|---|---|---|---|---|")
    ratios = []
    for name, (path, count, make) in CASES.items():
        bodies = (make(count), make(10 * count))
        few, many = (min(cpu_seconds(address, pid, path, body) for _ in range(ROUNDS)) for body in bodies)
        ratios.append(many / few)
        print(f"| {name} | {count:,} | {1000 * few:.1f} | {1000 * many:.0f} | {ratios[-1]:.1f} |", flush=True)
    return max(ratios) < MOST_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="DIR", help="the build folder")
    parser.add_argument("-m", "--model", type=Path, required=True)
    parser.add_argument("flags", nargs="*", metavar="FLAG")
    args = parser.parse_args()
    flags = ("-m", args.model, "--port", 0, "-ngl", 0, "-t", 1, "-c", 256, *args.flags)
    try:
        with running(args.build / "bin/expert", "serve", *flags) as (server, ready):
            return int(not compare(ready.rpartition("//")[2], server.pid))
    except (BenchError, OSError) as error:
        print(f"input_scaling: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
