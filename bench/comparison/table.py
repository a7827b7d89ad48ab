"""The rows: what is measured, against what, and the least ratio that is wanted."""

from dataclasses import dataclass, replace
from enum import StrEnum
from fractions import Fraction
from pathlib import Path


@dataclass(frozen=True)
class Twin:
    name: str
    layer_count: int
    has_head: bool = False


@dataclass(frozen=True)
class Work:
    model: Twin | Path
    prompt_tokens: int
    sequences: int = 1
    decode_tokens: int = 256
    follow_up_tokens: int = 0
    cached_share: Fraction | None = None  # of each layer's experts
    vram: str | None = None
    on_gpu: bool = True
    draft_acceptance: float | None = None  # of the model's head; llama.cpp runs no drafts


class Metric(StrEnum):
    """What a row measures. The value is the figure's key in a sample."""

    DECODE = "decode_tps"
    PROMPT = "prefill_tps"
    FOLLOW_UP = "follow_up_tps"
    START = "start_seconds"


class Llama(StrEnum):
    IN_VRAM = "llama.cpp, all in VRAM"
    EQUAL_VRAM = "llama.cpp at equal VRAM"
    CPU = "llama.cpp on the CPU"


Flags = tuple[str, ...]


@dataclass(frozen=True)
class Row:
    name: str
    work: Work
    metric: Metric
    baseline: Llama | tuple[Flags, ...]  # or other settings of our own, of which the best counts
    goal: float | None
    flags: Flags = ()

    def with_work(self, work: Work) -> "Row":
        """A goal holds only for the work that it was set for."""
        return self if work == self.work else replace(self, work=work, goal=None)


QWEN, GEMMA = Twin("qwen3.6-35b-a3b", 40), Twin("gemma-4-26b-a4b", 30)
SMALL_QWEN = replace(QWEN, layer_count=8)

LONG = Work(QWEN, 64000, follow_up_tokens=8, cached_share=Fraction(132, 256))
LONG_GEMMA = Work(GEMMA, 63247, cached_share=Fraction(48, 128))
SMALL_CARD = Work(QWEN, 4096, follow_up_tokens=200, vram="6G")
ON_CPU = Work(SMALL_QWEN, 512, on_gpu=False)
GPT_OSS_ON_CPU = Work(Twin("gpt-oss-120b", 4), 512, on_gpu=False)
GLM_ON_CPU = Work(Twin("glm-4.7-flash", 8), 512, on_gpu=False)


def with_head(work: Work) -> Work:
    assert isinstance(work.model, Twin)
    return replace(work, model=replace(work.model, has_head=True), follow_up_tokens=0, draft_acceptance=0.8)


COPY, COMPUTE = ("--miss", "copy"), ("--miss", "compute")
PREFETCH = ("--prefetch", "auto", "--degrade-guesses")

ROWS = [
    Row("D1", LONG, Metric.DECODE, Llama.IN_VRAM, 1.0),
    Row("D2", LONG, Metric.DECODE, Llama.EQUAL_VRAM, 3.0),
    Row("D3", Work(QWEN, 4096, cached_share=Fraction(1)), Metric.DECODE, Llama.IN_VRAM, 1.25),
    Row("D4", SMALL_CARD, Metric.DECODE, Llama.EQUAL_VRAM, 2.0),
    Row("D5", LONG_GEMMA, Metric.DECODE, Llama.EQUAL_VRAM, 3.2),
    Row("D6", Work(QWEN, 7288, sequences=4, cached_share=Fraction(132, 256)), Metric.DECODE, Llama.EQUAL_VRAM, 3.0),
    Row("D7", Work(QWEN, 3500, sequences=16, cached_share=Fraction(96, 256)), Metric.DECODE, Llama.EQUAL_VRAM, 2.0),
    Row("D8", with_head(LONG), Metric.DECODE, Llama.IN_VRAM, 1.6),
    Row("D9", with_head(SMALL_CARD), Metric.DECODE, Llama.EQUAL_VRAM, 2.6),
    Row("P1", LONG, Metric.PROMPT, Llama.EQUAL_VRAM, 1.6),
    Row("P2", Work(QWEN, 16384, vram="6G"), Metric.PROMPT, Llama.EQUAL_VRAM, 2.0),
    Row("P3", SMALL_CARD, Metric.FOLLOW_UP, Llama.EQUAL_VRAM, 2.0),
    Row("P4", LONG_GEMMA, Metric.PROMPT, Llama.EQUAL_VRAM, 1.2),
    Row("P5", LONG, Metric.FOLLOW_UP, Llama.EQUAL_VRAM, 2.0),
    Row("S1", Work(QWEN, 16, decode_tokens=1, vram="6G"), Metric.START, Llama.EQUAL_VRAM, 3.0),
    Row("C1", ON_CPU, Metric.DECODE, Llama.CPU, 1.4),
    Row("C2", ON_CPU, Metric.PROMPT, Llama.CPU, 3.0),
    Row("C3", with_head(ON_CPU), Metric.DECODE, Llama.CPU, 1.9),
    Row("C5", GPT_OSS_ON_CPU, Metric.DECODE, Llama.CPU, 1.3),
    Row("C6", GPT_OSS_ON_CPU, Metric.PROMPT, Llama.CPU, 2.0),
    Row("C7", GLM_ON_CPU, Metric.DECODE, Llama.CPU, 1.3),
    Row("C8", GLM_ON_CPU, Metric.PROMPT, Llama.CPU, 2.0),
    Row("M1", SMALL_CARD, Metric.DECODE, (COPY, COMPUTE), 0.97),
    Row("F1", SMALL_CARD, Metric.DECODE, (("--prefetch", "off"),), 0.98, PREFETCH),
    Row("F2", SMALL_CARD, Metric.DECODE, ((*COPY, "--prefetch", "off"),), 1.1, COPY + PREFETCH),
]

# A twin of eight layers fits in 6 GiB whole, so the rows with --vram would say nothing.
SHORT_ROWS = ("D1", "D2", "D3", "P1", "C1", "C2")
SHORT_PROMPT_TOKENS = 4096
