"""One small model of each architecture, for tests of what must hold in all."""

from dataclasses import replace

from .tiny_gemma import GEMMA_MOE, GEMMA_PER_LAYER
from .tiny_models import GraniteMoe, Llama, Qwen3, Qwen35
from .tiny_qwen4 import Qwen4

# The windows, and the indexer's budget, are short enough for every sequence to pass them.
MODELS = {
    "llama": Llama.narrow(expert_count=0),
    "granitemoe": GraniteMoe.narrow(shared_expert=True),
    "qwen3moe": Qwen3.narrow(),
    "qwen35moe": Qwen35.narrow(layer_count=2),
    "gemma4": GEMMA_MOE.narrow(layer_count=2, sliding_window=6),
    "gemma4-shared-kv": replace(GEMMA_PER_LAYER, width=64, ffn_width=64, sliding_window=6),
    "qwen4exp": Qwen4.narrow(layer_count=2, ngram_layer=1),
}
