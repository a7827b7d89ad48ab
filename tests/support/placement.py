"""Small models, and a run of one that must keep its logits whatever the flags and the emulated driver."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support.programs import Programs
from support.tiny_gemma import GEMMA_MOE
from support.tiny_models import GraniteMoe, Qwen35, random_tokens
from support.tiny_qwen4 import Qwen4

EXPERTS = 16
# MIXED gives each layer's experts another size, and so a pool of their own.
MODELS = {
    "qwen35moe": (Qwen35.narrow(expert_count=EXPERTS, experts_used=3), "Q8_0"),
    "granitemoe": (GraniteMoe.narrow(layer_count=3, expert_count=EXPERTS, experts_used=4), "MIXED"),
    "gemma4": (GEMMA_MOE.narrow(expert_count=EXPERTS, sliding_window=24), "Q4_0"),
    "qwen4exp": (Qwen4.narrow(layer_count=2, ngram_layer=1, expert_count=EXPERTS, experts_used=3, joined=True), "Q8_0"),
    "scaled": (Qwen35.narrow(layer_count=2, width=128, ffn_width=64, expert_count=EXPERTS), "SCALED_EXPERTS"),
}
# Three ubatches, two of them long enough for the prompt's own kernels.
UBATCH, PREFILL, STEPS = 18, 41, 12
CACHE = "--moe-expert-cache-size"


@dataclass
class Trial:
    """Runs one model and one list of tokens, and insists on the first run's logits."""

    programs: Programs
    model: Path
    backend: str
    expected: np.ndarray | None = None

    def __call__(self, *flags: object, **env: str) -> dict:
        tokens = random_tokens(PREFILL + STEPS)
        logits, stats = self.programs.logits_and_stats(
            self.model, tokens, PREFILL, "-ub", UBATCH, *flags, backend=self.backend, env=env
        )
        if self.expected is None:
            assert np.isfinite(logits).all() and len(np.unique(logits)) > logits.size / 2
            self.expected = logits
        assert logits.tobytes() == self.expected.tobytes(), f"{flags} {env}"
        return stats
