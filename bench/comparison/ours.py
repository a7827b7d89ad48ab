"""Our engine's command lines."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison.models import Model
from comparison.runs import Run
from comparison.table import Flags, Metric, Work
from harness.running import BenchError, failure


def plan_of(expert: Path, model: Path, *flags: str) -> dict[str, Any]:
    """The output of `expert plan`, whether or not the model fits."""
    try:
        done = subprocess.run([expert.absolute(), "plan", "--json", "-m", model, *flags], capture_output=True)
    except OSError as error:
        raise BenchError(f"cannot run {expert}: {error.strerror}; build it first, or give --build") from error
    if not done.stdout:
        raise failure(expert, done.returncode, done.stderr)
    return dict(json.loads(done.stdout))


@dataclass(frozen=True)
class Ours:
    expert: Path
    threads: int
    sockets: Path

    def run(self, model: Model, work: Work, metric: Metric, flags: Flags) -> Run:
        if not model.is_twin:
            flags = tuple(flag for flag in flags if flag != "--degrade-guesses")
        elif "--prefetch" not in flags:
            flags = (*flags, "--prefetch", "off")  # a twin's routers are too easy to predict
        shared: tuple[object, ...] = ("-m", model.path, "-t", self.threads)
        arguments = [*shared, "-np", work.sequences, "-p", work.prompt_tokens, "-n", work.decode_tokens, *flags]
        if work.follow_up_tokens:
            arguments += ["--follow-up", work.follow_up_tokens]
        if work.cached_share:
            arguments += ["--moe-expert-cache-size", round(work.cached_share * model.expert_count)]
        if work.vram:
            arguments += ["--vram", work.vram]
        if work.draft_acceptance is not None:
            arguments += ["--draft-acceptance", work.draft_acceptance]
        if not work.on_gpu:
            arguments += ["-ngl", 0]

        # Only a start is timed against a running daemon. Otherwise the client starts its own, which ends with it and
        # leaves the RAM to llama.cpp.
        daemon: tuple[object, ...] = ()
        if metric == Metric.START:
            daemon = (*shared, "--listen", f"shm:{self.sockets}/daemon")
            arguments += ["--experts", daemon[-1]]
        return Run(self.expert, ("bench", "--json", *arguments), " ".join(flags), daemon_arguments=daemon)
