"""llama.cpp's command lines, and the search for its best settings within some VRAM."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from comparison.models import Model
from comparison.runs import PEAK, Run, Sample, measure
from comparison.table import Metric, Work
from harness.running import BenchError, output_of

UBATCH_SIZES, SHORT_UBATCH_SIZES = (256, 512, 1024, 2048, 4096), (512, 2048)
DEFAULT_BATCH_TOKENS, CONTEXT_UNIT = 2048, 256
PROBE_PROMPT_TOKENS, PROBE_DECODE_TOKENS = 4096, 4


@cache
def usage_of(program: Path) -> str:
    return output_of(program, "--help")


def has_cuda(folder: Path) -> bool:
    return "CUDA0" in output_of(folder / "llama-bench", "--list-devices")


@dataclass(frozen=True)
class Setting:
    cpu_layers: int = 0  # how many layers' experts stay in RAM: --n-cpu-moe
    ubatch_tokens: int = 512
    maps_file: bool = False


@dataclass(frozen=True)
class LlamaTest:
    folder: Path
    threads: int
    model: Model
    work: Work
    metric: Metric

    def run(self, setting: Setting, is_probe: bool = False) -> Run:
        """A probe takes the memory of the whole test, but does little of its work."""
        work = self.work
        arguments: list[object] = ["-m", self.model.path, "-t", self.threads, "-ngl", 999 if work.on_gpu else 0]
        shown: list[object] = ["-ub", setting.ubatch_tokens] if work.on_gpu else []
        if setting.cpu_layers:
            shown += ["--n-cpu-moe", setting.cpu_layers]
        if work.on_gpu:
            arguments += ["-b", max(setting.ubatch_tokens, DEFAULT_BATCH_TOKENS), *shown]
        settings = " ".join(map(str, shown)) + (", mmap" if setting.maps_file else "")

        # llama-batched-bench runs a long prompt only once, and lets the context be set apart from the prompt.
        if work.on_gpu and self.metric in (Metric.DECODE, Metric.PROMPT):
            program = self.folder / "llama-batched-bench"
            arguments += self.batched_test(usage_of(program), is_probe)
            renames = [("speed_pp", Metric.PROMPT), ("speed_tg", Metric.DECODE)]
            no_mmap = ["--no-mmap"]
        else:
            program = self.folder / "llama-bench"
            arguments += self.single_test(usage_of(program))
            renames = [] if self.metric == Metric.START else [("avg_ts", self.metric)]
            no_mmap = ["-mmp", "0"]
        if not setting.maps_file:
            arguments += ["--load-mode", "none"] if "--load-mode" in usage_of(program) else no_mmap
        return Run(program, tuple(arguments), settings, tuple(renames), watches_vram=work.on_gpu)

    def batched_test(self, usage: str, is_probe: bool) -> list[object]:
        prompt, decode, sequences = self.work.prompt_tokens, self.work.decode_tokens, self.work.sequences
        context = sequences * (prompt + decode + -(prompt + decode) % CONTEXT_UNIT)
        if is_probe:
            prompt, decode = min(prompt, PROBE_PROMPT_TOKENS // sequences), min(decode, PROBE_DECODE_TOKENS)
        test = ["-c", context, "-npp", prompt, "-ntg", decode, "-npl", sequences]
        return [*test, "-fa", "on", "--output-format", "jsonl", *(["--fit", "off"] if "--fit " in usage else [])]

    def single_test(self, usage: str) -> list[object]:
        work = self.work
        tests: dict[Metric, list[object]] = {
            Metric.PROMPT: ["-p", work.prompt_tokens, "-n", 0],
            Metric.DECODE: ["-p", 0, "-n", work.decode_tokens, "-d", work.prompt_tokens],
            Metric.FOLLOW_UP: ["-p", work.follow_up_tokens, "-n", 0, "-d", work.prompt_tokens + work.decode_tokens],
            Metric.START: ["-p", work.prompt_tokens, "-n", 0, "--no-warmup"],
        }
        # A build with CUDA would otherwise lend a prompt to the card.
        devices = [] if work.on_gpu else ["-dev", "none"]
        return [
            *tests[self.metric],
            *devices,
            "-fa",
            "on" if "--flash-attn <on" in usage else 1,
            "-r",
            1,
            "-o",
            "jsonl",
        ]


class Tuner:
    """Finds llama.cpp's best setting within a limit on VRAM. The rows of one work share a tuner, and its probes."""

    def __init__(self, limit_bytes: int, layer_bytes: int, ubatch_sizes: Sequence[int]) -> None:
        self.limit_bytes, self.layer_bytes, self.ubatch_sizes = limit_bytes, layer_bytes, ubatch_sizes
        self.samples: dict[Run, Sample | None] = {}

    def room_bytes(self, run: Run) -> int:
        """The VRAM that the run leaves under the limit. Below 0 also when it fails, as it does on a full card."""
        if run not in self.samples:
            print(f"trying llama.cpp with {run.settings}", file=sys.stderr)
            try:
                self.samples[run] = measure(run)
            except BenchError:
                self.samples[run] = None
        sample = self.samples[run]
        return self.limit_bytes - sample[PEAK] if sample else -1

    def fitted(self, test: LlamaTest, setting: Setting, is_probe: bool) -> Setting:
        """Moves layers to the CPU until the test fits."""
        while setting.cpu_layers < test.model.layer_count and self.room_bytes(test.run(setting, is_probe)) < 0:
            setting = replace(setting, cpu_layers=setting.cpu_layers + 1)
        return setting

    def fewest_layers(self, test: LlamaTest, ubatch_tokens: int) -> Setting | None:
        """The fewest CPU layers that fit: estimated from a layer's mean size, and then corrected one at a time."""
        setting = Setting(test.model.layer_count, ubatch_tokens)
        room = self.room_bytes(test.run(setting, is_probe=True))
        if room < 0:
            return None
        estimate = max(setting.cpu_layers - room // self.layer_bytes, 0)
        setting = self.fitted(test, replace(setting, cpu_layers=estimate), is_probe=True)
        while setting.cpu_layers and self.room_bytes(test.run(setting, is_probe=True)) > self.layer_bytes // 2:
            fewer = replace(setting, cpu_layers=setting.cpu_layers - 1)
            if self.room_bytes(test.run(fewer, is_probe=True)) < 0:
                break
            setting = fewer
        return setting

    def best(self, test: LlamaTest) -> Setting:
        """Where no setting fits, this gives the leanest, so llama.cpp then has more VRAM than our engine."""

        def merit(setting: Setting) -> tuple[float, ...]:
            if test.metric in (Metric.DECODE, Metric.START):
                return -setting.cpu_layers, setting.ubatch_tokens
            return ((self.samples[test.run(setting, is_probe=True)] or {})[test.metric],)

        found = [setting for size in self.ubatch_sizes if (setting := self.fewest_layers(test, size))]
        chosen = max(found, key=merit, default=Setting(test.model.layer_count, min(self.ubatch_sizes)))
        return self.fitted(test, chosen, is_probe=False)
