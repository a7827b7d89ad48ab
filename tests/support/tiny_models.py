"""Recipes for random-weight models that are small enough for the CUDA emulator and that llama.cpp loads too.

A recipe is a frozen dataclass: `Llama(expert_count=0, biases=True)`. The `tiny_models` fixture turns one into a file.

Each branch adds less to the residual stream than the embedding holds. With far less, a wrong branch would hide in the
tolerance; with more, rounding would grow from layer to layer.
"""

import enum
from dataclasses import dataclass
from typing import Self

import numpy as np

from .tiny_vocabulary import VOCABULARY_SIZE, vocabulary_keys
from .tiny_weights import Weights

QUERY_GAIN = 1.0  # Positions matter, yet attention is not so sharp that it magnifies the rounding of F16 keys.
ROUTER_GAIN = 1.5  # The last expert chosen weighs less than the first, so that a near-tie moves little.
LOGIT_GAIN = 2.0  # Sampling has both favourites and variety.

# Most tokens choose this expert of the first layer, so zeroing it moves the median row by far more than Q8_0 does.
FAVOURITE_EXPERT = 1
EMBEDDING_MEAN = 0.25  # what the tokens have in common, and so what a router can favour


class Fault(enum.Enum):
    """A planted mistake, which a comparison with the sound model must notice."""

    ROPE_BASE = "rope_base"
    ZEROED_EXPERT = "zeroed_expert"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What the architectures share. `expert_count=0` makes a dense model."""

    seed: int = 1
    layer_count: int = 2
    width: int = 256
    ffn_width: int = 256  # of an expert, or of a dense feed-forward block
    head_count: int = 4
    kv_head_count: int = 2
    head_size: int = 64
    dense_layer_count: int = 0  # before the first with experts
    expert_count: int = 8
    experts_used: int = 2
    context_length: int = 1024
    rope_base: float = 500.0  # Far from the default, and low enough for many pairs to turn within a short prompt.
    tied_output: bool = False
    fused_qkv: bool = False  # llama.cpp b9222 runs this only for llama and granitemoe.
    fused_gate_up: bool = False  # llama.cpp b9222 runs this only for qwen35moe and gemma4.
    fault: Fault | None = None

    @classmethod
    def narrow(cls, **options) -> Self:
        """Rows that are multiples of 32 but not of 256, and heads that do not add up to the width. No K formats."""
        return cls(**{"width": 160, "ffn_width": 96, "head_count": 3, "kv_head_count": 1} | options)

    @property
    def architecture(self) -> str:
        raise NotImplementedError

    def add_body(self, weights: Weights) -> None:
        """Adds the embeddings, the layers and the architecture's own keys."""
        raise NotImplementedError

    def build(self) -> Weights:
        weights = Weights(self.architecture, self.seed)
        weights.keys |= {"general.name": f"tiny {self.architecture}", **vocabulary_keys()}
        weights.set_keys(
            {
                "block_count": self.layer_count,
                "context_length": self.context_length,
                "embedding_length": self.width,
                "attention.head_count": self.head_count,
                "attention.head_count_kv": self.kv_head_count,
                "attention.key_length": self.head_size,
                "attention.value_length": self.head_size,
                "attention.layer_norm_rms_epsilon": 1e-6,
                "rope.freq_base": self.rope_base,
                "rope.dimension_count": self.head_size,
            }
        )
        if self.expert_count:
            weights.set_keys({"expert_count": self.expert_count, "expert_used_count": self.experts_used})
        self.add_body(weights)
        if self.expert_count:
            router = weights.tensors[f"blk.{self.dense_layer_count}.ffn_gate_inp.weight"]
            router[FAVOURITE_EXPERT] += 3 / (EMBEDDING_MEAN * self.width)
        self.plant_fault(weights)
        return weights

    def plant_fault(self, weights: Weights) -> None:
        if self.fault is Fault.ROPE_BASE:
            weights.keys |= {name: 100 * base for name, base in weights.keys.items() if ".rope.freq_base" in name}
        elif self.fault is Fault.ZEROED_EXPERT:
            weights.tensors[f"blk.{self.dense_layer_count}.ffn_down_exps.weight"][FAVOURITE_EXPERT] = 0

    def add_embeddings(self, weights: Weights, std: float = 1.0, logit_gain: float = LOGIT_GAIN) -> None:
        weights.normal("token_embd.weight", VOCABULARY_SIZE, self.width, std=std)
        weights.tensors["token_embd.weight"] += EMBEDDING_MEAN * std
        if self.tied_output:
            weights.norm("output_norm", self.width, logit_gain / (std * self.width**0.5))
            # Otherwise the input token's own logit would dwarf the row, and with it any error.
            weights.tensors["output_norm.weight"][::2] *= -1
        else:
            weights.norm("output_norm", self.width)
            weights.matrix("output", VOCABULARY_SIZE, self.width, gain=logit_gain)

    def add_qkv(self, weights: Weights, block: str, query_rows: int, query_gain: float, bias: bool = False) -> None:
        weights.matrix(f"{block}.attn_q", query_rows, self.width, gain=query_gain, bias=bias)
        for name in ("attn_k", "attn_v"):
            weights.matrix(f"{block}.{name}", self.kv_head_count * self.head_size, self.width, bias=bias)
        if self.fused_qkv:
            weights.fuse(f"{block}.attn_qkv", f"{block}.attn_q", f"{block}.attn_k", f"{block}.attn_v")

    def add_ffn(
        self, weights: Weights, block: str, ffn_width: int, suffix: str = "", gain: float = 1.0, bias: bool = False
    ) -> None:
        weights.matrix(f"{block}.ffn_gate{suffix}", ffn_width, self.width, bias=bias)
        weights.matrix(f"{block}.ffn_up{suffix}", ffn_width, self.width, bias=bias)
        weights.matrix(f"{block}.ffn_down{suffix}", self.width, ffn_width, gain=gain, bias=bias)

    def add_experts(self, weights: Weights, block: str, gain: float = 1.0) -> None:
        weights.matrix(f"{block}.ffn_gate_inp", self.expert_count, self.width, gain=ROUTER_GAIN)
        weights.matrix(f"{block}.ffn_gate_exps", self.expert_count, self.ffn_width, self.width)
        weights.matrix(f"{block}.ffn_up_exps", self.expert_count, self.ffn_width, self.width)
        weights.matrix(f"{block}.ffn_down_exps", self.expert_count, self.width, self.ffn_width, gain=gain)
        if self.fused_gate_up:
            weights.fuse(f"{block}.ffn_gate_up_exps", f"{block}.ffn_gate_exps", f"{block}.ffn_up_exps")


@dataclass(frozen=True, kw_only=True)
class Llama(Recipe):
    biases: bool = False  # on the attention and dense feed-forward matrices
    rope_freqs: bool = False

    @property
    def architecture(self) -> str:
        return "llama"

    def add_body(self, weights: Weights) -> None:
        self.add_embeddings(weights)
        self.add_layers(weights, QUERY_GAIN, output_gain=1.0)

    def add_layers(self, weights: Weights, query_gain: float, output_gain: float) -> None:
        weights.set_keys({"feed_forward_length": self.ffn_width})
        if self.rope_freqs:
            weights.tensors["rope_freqs.weight"] = np.linspace(1, 8, self.head_size // 2, dtype=np.float32)
        query_width = self.head_count * self.head_size
        for layer in range(self.layer_count):
            block = f"blk.{layer}"
            weights.norm(f"{block}.attn_norm", self.width)
            self.add_qkv(weights, block, query_width, query_gain, self.biases)
            weights.matrix(f"{block}.attn_output", self.width, query_width, gain=output_gain, bias=self.biases)
            weights.norm(f"{block}.ffn_norm", self.width)
            if self.expert_count:
                self.add_experts(weights, block, output_gain)
            else:
                self.add_ffn(weights, block, self.ffn_width, gain=output_gain, bias=self.biases)


@dataclass(frozen=True, kw_only=True)
class GraniteMoe(Llama):
    tied_output: bool = True
    shared_expert: bool = False

    @property
    def architecture(self) -> str:
        return "granitemoe" if self.expert_count else "granite"

    def add_body(self, weights: Weights) -> None:
        embedding_scale, residual_scale, attention_scale, logit_scale = 6.0, 0.4, 0.05, 3.0
        weights.set_keys(
            {
                "embedding_scale": embedding_scale,
                "residual_scale": residual_scale,
                "attention.scale": attention_scale,
                "logit_scale": logit_scale,
            }
        )
        # The weights undo each scale, so the model is as well conditioned as Llama only if all four are applied.
        self.add_embeddings(weights, 1 / embedding_scale, LOGIT_GAIN * logit_scale)
        self.add_layers(weights, QUERY_GAIN / (attention_scale * self.head_size**0.5), 1 / residual_scale)
        if self.shared_expert:
            weights.set_keys({"expert_shared_feed_forward_length": 2 * self.ffn_width})
            for layer in range(self.layer_count):
                self.add_ffn(weights, f"blk.{layer}", 2 * self.ffn_width, "_shexp", gain=0.6 / residual_scale)


@dataclass(frozen=True, kw_only=True)
class Qwen3(Llama):
    """`qwen3moe`, or `qwen3` without experts."""

    @property
    def architecture(self) -> str:
        return "qwen3moe" if self.expert_count else "qwen3"

    def add_body(self, weights: Weights) -> None:
        super().add_body(weights)
        if self.expert_count:
            weights.set_keys({"feed_forward_length": 3 * self.ffn_width, "expert_feed_forward_length": self.ffn_width})
        for layer in range(self.layer_count):
            weights.norm(f"blk.{layer}.attn_q_norm", self.head_size, QUERY_GAIN)
            weights.norm(f"blk.{layer}.attn_k_norm", self.head_size)


@dataclass(frozen=True, kw_only=True)
class Qwen35(Recipe):
    """`qwen35moe`, or `qwen35` without experts. By default it has two layers of each kind."""

    layer_count: int = 4
    attention_interval: int = 2
    rope_size: int = 32
    state_size: int = 64
    key_head_count: int = 2
    value_head_count: int = 4
    has_head: bool = False  # an MTP block
    head_guesses: tuple[int, ...] = ()  # the two tokens that the head chooses between, if not all

    @classmethod
    def narrow(cls, **options) -> Self:
        return super().narrow(**{"state_size": 32, "key_head_count": 3, "value_head_count": 6} | options)

    @property
    def architecture(self) -> str:
        return "qwen35moe" if self.expert_count else "qwen35"

    def add_body(self, weights: Weights) -> None:
        pairs = self.rope_size // 2
        weights.set_keys(
            {
                "full_attention_interval": self.attention_interval,
                "rope.dimension_count": self.rope_size,
                # llama.cpp leaves a pair unturned unless these interleaved sections cover it.
                "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
                "ssm.conv_kernel": 4,
                "ssm.state_size": self.state_size,
                "ssm.group_count": self.key_head_count,
                "ssm.time_step_rank": self.value_head_count,
                "ssm.inner_size": self.value_head_count * self.state_size,
            }
        )
        self.add_embeddings(weights)
        for layer in range(self.layer_count):
            block = f"blk.{layer}"
            self.add_block_norms(weights, block)
            if (layer + 1) % self.attention_interval:
                self.add_deltanet(weights, block)
            else:
                self.add_gated_attention(weights, block)
            self.add_feed_forward(weights, block)
        if self.has_head:
            self.add_head(weights, f"blk.{self.layer_count}")

    def add_head(self, weights: Weights, block: str) -> None:
        weights.set_keys({"block_count": self.layer_count + 1, "nextn_predict_layers": 1})
        self.add_block_norms(weights, block)
        self.add_gated_attention(weights, block)
        self.add_feed_forward(weights, block)
        weights.matrix(f"{block}.nextn.eh_proj", self.width, 2 * self.width)
        weights.norm(f"{block}.nextn.enorm", self.width)
        self.add_head_norms(weights, block)
        if self.head_guesses:
            weights.matrix(f"{block}.nextn.shared_head_head", VOCABULARY_SIZE, self.width)
            keep_two_rows(weights.tensors[f"{block}.nextn.shared_head_head.weight"], self.head_guesses)

    def add_head_norms(self, weights: Weights, block: str) -> None:
        weights.norm(f"{block}.nextn.hnorm", self.width)
        weights.norm(f"{block}.nextn.shared_head_norm", self.width)

    def add_block_norms(self, weights: Weights, block: str) -> None:
        weights.norm(f"{block}.attn_norm", self.width)
        weights.norm(f"{block}.post_attention_norm", self.width)

    def add_gated_attention(self, weights: Weights, block: str) -> None:
        query_width = self.head_count * self.head_size
        self.add_qkv(weights, block, 2 * query_width, query_gain=1.0)
        weights.norm(f"{block}.attn_q_norm", self.head_size, QUERY_GAIN)
        weights.norm(f"{block}.attn_k_norm", self.head_size)
        weights.matrix(f"{block}.attn_output", self.width, query_width, gain=1.5)

    def add_deltanet(self, weights: Weights, block: str) -> None:
        heads = self.value_head_count
        value_width = heads * self.state_size
        channels = 2 * self.key_head_count * self.state_size + value_width
        weights.matrix(f"{block}.attn_qkv", channels, self.width)
        weights.matrix(f"{block}.attn_gate", value_width, self.width)
        weights.matrix(f"{block}.ssm_conv1d", channels, 4)
        weights.matrix(f"{block}.ssm_alpha", heads, self.width)
        weights.matrix(f"{block}.ssm_beta", heads, self.width)
        weights.normal(f"{block}.ssm_dt.bias", heads, std=0.5)
        # From heads that remember a whole test prompt to heads that forget in a few tokens.
        weights.tensors[f"{block}.ssm_a"] = -np.geomspace(0.02, 0.4, heads, dtype=np.float32)
        weights.norm(f"{block}.ssm_norm", self.state_size)
        weights.matrix(f"{block}.ssm_out", self.width, value_width, gain=0.4)

    def add_feed_forward(self, weights: Weights, block: str) -> None:
        if not self.expert_count:
            weights.set_keys({"feed_forward_length": self.ffn_width})
            self.add_ffn(weights, block, self.ffn_width, gain=0.6)
            return
        weights.set_keys(
            {"expert_feed_forward_length": self.ffn_width, "expert_shared_feed_forward_length": self.ffn_width}
        )
        self.add_experts(weights, block, gain=0.8)
        weights.normal(f"{block}.ffn_gate_inp_shexp.weight", self.width, std=self.width**-0.5)
        self.add_ffn(weights, block, self.ffn_width, "_shexp", gain=0.6)


def keep_two_rows(output: np.ndarray, tokens: tuple[int, ...]) -> None:
    """Changes an output matrix so that either of two tokens always wins."""
    row = 8 * output[tokens[0]]
    output[:] = 0
    output[list(tokens)] = [row, -row]


def random_tokens(count: int, seed: int = 1) -> list[int]:
    """Ids that are valid in every tiny model."""
    return np.random.default_rng(seed).integers(VOCABULARY_SIZE, size=count).tolist()
