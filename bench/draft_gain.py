#!/usr/bin/env python3
"""Measures decode with a server's default drafts against none, on a trained model.

It exits with status 1 if an answer differs, or if drafts lose more than 3% in any row. Flags after `--` go to both
servers.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from urllib.request import ProxyHandler, build_opener

from harness.running import BenchError, positive, running

LEAST_RATIO = 0.97
SLOTS, SLOT_CONTEXT = 4, 2048
SOURCE = "\n".join(Path(__file__).with_name("slot_scaling.py").read_text().splitlines()[:60])
REWRITE = f"```python\n{SOURCE}\n```\nWrite this file again in full, with the name `speeds` changed to `rates`."
STORY = "Write a long story about a lighthouse keeper who finds {} letters."
# The prompts that run at once, and the tokens of each answer.
WORKS = {
    "A source file with one name changed": ([REWRITE], 600),
    "Prose": ([STORY.format(3)], 256),
    f"Prose, {SLOTS} requests": ([STORY.format(count) for count in range(2, 2 + SLOTS)], 128),
}


def ask(url: str, token_count: int, prompt: str) -> dict[str, Any]:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": token_count, "temperature": 0}
    data = json.dumps(body | {"cache_prompt": False}).encode()
    with build_opener(ProxyHandler({})).open(f"{url}/v1/chat/completions", data) as response:
        answer: dict[str, Any] = json.load(response)
    return answer


def compare(urls: list[str], name: str, rounds: int) -> bool:
    """Prints a row of the table, and returns whether it meets the goal. The plain server is the first."""
    prompts, token_count = WORKS[name]
    speeds: list[list[float]] = [[], []]
    texts, tried, kept = set(), 0, 0
    with ThreadPoolExecutor(len(prompts)) as pool:
        for number in range(rounds):
            for url, found in list(zip(urls, speeds, strict=True))[:: -1 if number % 2 else 1]:
                answers = list(pool.map(partial(ask, url, token_count), prompts))
                texts.add(json.dumps([answer["choices"] for answer in answers]))
                timings = [answer["timings"] for answer in answers]
                found.append(sum(each["predicted_per_second"] for each in timings))
                tried += sum(each.get("draft_n", 0) for each in timings)
                kept += sum(each.get("draft_n_accepted", 0) for each in timings)
    if len(texts) > 1:
        raise BenchError(f"{name}: the answers differ")
    plain, drafted = map(median, speeds)
    print(f"| {name} | {plain:.1f} | {drafted:.1f} | {drafted / plain:.2f} | {kept} of {tried} |", flush=True)
    return drafted >= LEAST_RATIO * plain


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="DIR", help="the build folder")
    parser.add_argument("-m", "--model", type=Path, required=True)
    parser.add_argument("--rounds", type=positive, default=4, metavar="N", help="of which the median counts")
    parser.add_argument("flags", nargs="*", metavar="FLAG")
    args = parser.parse_args()
    sizes = ("-np", SLOTS, "-c", SLOTS * SLOT_CONTEXT)
    serve = (args.build / "bin/expert", "serve", "-m", args.model, "--port", 0, *sizes, *args.flags)
    try:
        with running(*serve, "--spec-type", "none") as (_, plain), running(*serve) as (_, drafted):
            urls = [ready.rpartition(" ")[2] for ready in (plain, drafted)]
            print("| Work | Tokens/s without | With drafts | Ratio | Drafts kept |\n|---|---|---|---|---|")
            results = [compare(urls, name, args.rounds) for name in WORKS]
    except (BenchError, OSError) as error:
        print(f"draft_gain: {error}", file=sys.stderr)
        return 1
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
