"""What the cache's policy loses on recorded routing, by ranking its victims one step late."""

import re
from pathlib import Path

from harness.running import BenchError, output_of

POLICIES = ("Every miss admitted", "Admitted by a margin")
# Hits in % when the victims are ranked after each step's uses: for each policy, with 1/8 to 4/8 of the experts cached.
EAGER_HITS = {
    "kimi-linear-48b": (61.1, 75.3, 84.5, 90.5, 56.1, 71.3, 82.3, 89.7),
    "olmoe-1b-7b": (45.7, 63.9, 75.3, 84.0, 42.5, 59.7, 72.3, 81.7),
    "qwen3-30b-a3b": (66.6, 86.3, 94.9, 96.7, 62.8, 84.0, 93.5, 96.7),
    "gemma-4-26b-a4b": (65.8, 83.2, 93.1, 96.7, 62.3, 81.1, 91.9, 96.6),
    "gpt-oss-120b": (72.6, 83.2, 83.7, 83.7, 67.0, 82.9, 83.7, 83.7),
}


def lost_points(table: str, eager_hits: tuple[float, ...]) -> float:
    """The most in any cell of replay_trace's table."""
    rows = (row for row in table.splitlines() if any(policy in row for policy in POLICIES))
    hits = [float(cell) for row in rows for cell in re.findall(r"([\d.]+) \(", row)]
    if len(hits) != len(eager_hits):
        raise BenchError("replay_trace printed a table that cannot be read")
    return round(max(eager - late for eager, late in zip(eager_hits, hits, strict=True)), 1)


def most_lost_points(replay_trace: Path, folder: Path) -> float:
    return max(lost_points(output_of(replay_trace, folder / f"{name}.txt"), hits) for name, hits in EAGER_HITS.items())
