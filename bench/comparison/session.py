"""Measures the rows that share one work. Their runs take turns, so that a change in load falls on all."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from comparison.llama import LlamaTest, Setting, Tuner, has_cuda
from comparison.models import Model
from comparison.ours import Ours, plan_of
from comparison.runs import PEAK, Run, Sample, measure
from comparison.table import Llama, Metric, Row
from harness.running import BenchError


@dataclass
class Side:
    run: Run
    samples: list[Sample] = field(default_factory=list)
    error: str = ""

    def median(self, key: str) -> float:
        return median(float(sample[key]) for sample in self.samples)

    def speed(self, metric: Metric) -> float:
        return 1 / self.median(metric) if metric == Metric.START else self.median(metric)


@dataclass
class Result:
    """Holds both sides and the profiled run, or else the reason why the row was not measured."""

    row: Row
    ours: Side | None = None
    baseline: Side | None = None
    profiled: Sample = field(default_factory=dict)
    reason: str = ""
    has_failed: bool = False

    @property
    def ratio(self) -> float | None:
        metric = self.row.metric
        return self.ours.speed(metric) / self.baseline.speed(metric) if self.ours and self.baseline else None

    @property
    def verdict(self) -> str:
        if self.ratio is None:
            return "unmeasured"
        if self.row.goal is None:
            return "no goal"
        return "met" if self.ratio >= self.row.goal else "missed"


@dataclass(frozen=True)
class Session:
    ours: Ours
    llama_folder: Path
    round_count: int
    ubatch_sizes: Sequence[int]

    def baselines(self, row: Row, model: Model, tuner: Tuner) -> list[Run]:
        if not isinstance(row.baseline, Llama):
            return [self.ours.run(model, row.work, row.metric, flags) for flags in row.baseline]
        if row.work.on_gpu and not has_cuda(self.llama_folder):
            raise BenchError(f"the llama.cpp in {self.llama_folder} finds no CUDA card")
        test = LlamaTest(self.llama_folder, self.ours.threads, model, row.work, row.metric)
        setting = tuner.best(test) if row.baseline == Llama.EQUAL_VRAM else Setting()
        # llama.cpp may start sooner from a mapped file, so a start is timed both ways.
        mapped = replace(setting, maps_file=True)
        return [test.run(setting), *([test.run(mapped)] if row.metric == Metric.START else [])]

    def take_turns(self, sides: Sequence[Side]) -> None:
        for number in range(1, self.round_count + 1):
            for side in sides:
                if side.error:
                    continue
                print(f"round {number}: {side.run.program.name} {side.run.settings}".rstrip(), file=sys.stderr)
                try:
                    side.samples.append(measure(side.run))
                except BenchError as error:
                    side.error = str(error)

    def compare(self, rows: Sequence[Row], model: Model) -> list[Result]:
        """A profiled run comes first. It gives the ceilings, the floors and the VRAM to match, but no speed."""
        profiled = measure(self.ours.run(model, rows[0].work, Metric.DECODE, ("--profile",)))
        layer_bytes = plan_of(self.ours.expert, model.path, "-ngl", "0")["daemon_bytes"] // model.layer_count
        tuner = Tuner(profiled[PEAK], layer_bytes, self.ubatch_sizes)

        sides: dict[Run, Side] = {}
        entrants: dict[Row, list[Side]] = {}
        results = []
        for row in rows:
            try:
                runs = [self.ours.run(model, row.work, row.metric, row.flags), *self.baselines(row, model, tuner)]
                entrants[row] = [sides.setdefault(run, Side(run)) for run in runs]
            except BenchError as error:
                results.append(Result(row, reason=str(error), has_failed=True))
        self.take_turns(list(sides.values()))
        return results + [judge(row, ours, others, profiled) for row, (ours, *others) in entrants.items()]


def judge(row: Row, ours: Side, others: Sequence[Side], profiled: Sample) -> Result:
    for side in (ours, *others):
        if side.error:
            return Result(row, profiled=profiled, reason=side.error, has_failed=True)
    return Result(row, ours, max(others, key=lambda side: side.speed(row.metric)), profiled)
