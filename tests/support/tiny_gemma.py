"""Recipes for tiny `gemma4` models, in the three forms that the family has."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .tiny_models import QUERY_GAIN, Recipe, keep_two_rows
from .tiny_vocabulary import VOCABULARY_SIZE
from .tiny_weights import Weights

BRANCH_GAIN = 0.3  # Every branch ends in a norm, whose weight alone sets what it adds to the stream.


@dataclass(frozen=True, kw_only=True)
class Gemma4(Recipe):
    """Sliding and global layers alternate. `head_size`, `kv_head_count` and `rope_base` are the sliding layers'."""

    layer_count: int = 4
    tied_output: bool = True
    fused_gate_up: bool = True
    sliding_window: int = 16
    global_head_size: int = 128
    global_kv_head_count: int = 1
    key_is_value: bool = True  # Global layers have no attn_v.
    per_layer_width: int = 0
    shared_kv_layers: int = 0
    wide_shared_ffn: bool = False  # Layers that share KV have a feed-forward block of twice the width, as in E2B.

    @property
    def architecture(self) -> str:
        return "gemma4"

    def is_sliding(self, layer: int) -> bool:
        return layer % 2 == 0

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.layer_count - self.shared_kv_layers

    def kv_heads(self, layer: int) -> int:
        return self.kv_head_count if self.is_sliding(layer) else self.global_kv_head_count

    def dense_width(self, layer: int) -> int:
        return self.ffn_width * (2 if self.wide_shared_ffn and self.shares_kv(layer) else 1)

    def per_layer_key(self, value_of) -> int | list[int]:
        """Published files give one number where the layers agree, and an array where they do not."""
        values = [value_of(layer) for layer in range(self.layer_count)]
        return values if len(set(values)) > 1 else values[0]

    def add_body(self, weights: Weights) -> None:
        weights.set_keys(
            {
                "feed_forward_length": self.per_layer_key(self.dense_width),
                "attention.head_count_kv": self.per_layer_key(self.kv_heads),
                "attention.key_length": self.global_head_size,
                "attention.value_length": self.global_head_size,
                "attention.key_length_swa": self.head_size,
                "attention.value_length_swa": self.head_size,
                "attention.sliding_window": self.sliding_window,
                "attention.sliding_window_pattern": [self.is_sliding(layer) for layer in range(self.layer_count)],
                "attention.shared_kv_layers": self.shared_kv_layers,
                "embedding_length_per_layer_input": self.per_layer_width,
                "rope.dimension_count": self.global_head_size,
                "rope.dimension_count_swa": self.head_size,
                "rope.freq_base": 20 * self.rope_base,
                "rope.freq_base_swa": self.rope_base,
                "final_logit_softcapping": 5.0,  # low enough to bend ordinary logits
            }
        )
        self.add_embeddings(weights, std=self.width**-0.5)
        pairs = np.arange(self.global_head_size // 2)
        weights.tensors["rope_freqs.weight"] = np.where(pairs < len(pairs) // 4, 1, 1e30).astype(np.float32)
        if self.per_layer_width:
            self.add_per_layer_embeddings(weights)
        for layer in range(self.layer_count):
            self.add_attention(weights, layer)
            self.add_feed_forward(weights, layer)
            weights.uniform(f"blk.{layer}.layer_output_scale.weight", 1, 0.8, 0.95)

    def add_attention(self, weights: Weights, layer: int) -> None:
        block = f"blk.{layer}"
        head_size = self.head_size if self.is_sliding(layer) else self.global_head_size
        weights.norm(f"{block}.attn_norm", self.width)
        weights.matrix(f"{block}.attn_q", self.head_count * head_size, self.width)
        weights.norm(f"{block}.attn_q_norm", head_size, QUERY_GAIN * head_size**-0.5)  # The attention scale is 1.
        if not self.shares_kv(layer):
            weights.matrix(f"{block}.attn_k", self.kv_heads(layer) * head_size, self.width)
            weights.norm(f"{block}.attn_k_norm", head_size)
            if self.is_sliding(layer) or not self.key_is_value:
                weights.matrix(f"{block}.attn_v", self.kv_heads(layer) * head_size, self.width)
                # Heads of unequal size, so that leaving out the weightless norm of v shows.
                weights.tensors[f"{block}.attn_v.weight"][:head_size] *= 2
            if self.fused_qkv and f"{block}.attn_v.weight" in weights.tensors:
                weights.fuse(f"{block}.attn_qkv", f"{block}.attn_q", f"{block}.attn_k", f"{block}.attn_v")
        weights.matrix(f"{block}.attn_output", self.width, self.head_count * head_size)
        weights.norm(f"{block}.post_attention_norm", self.width, BRANCH_GAIN)

    def add_feed_forward(self, weights: Weights, layer: int) -> None:
        block = f"blk.{layer}"
        weights.norm(f"{block}.ffn_norm", self.width)
        self.add_ffn(weights, block, self.dense_width(layer))
        weights.norm(f"{block}.post_ffw_norm", self.width, BRANCH_GAIN)
        if self.expert_count:
            weights.set_keys({"expert_feed_forward_length": self.ffn_width})
            self.add_experts(weights, block)
            weights.uniform(f"{block}.ffn_gate_inp.scale", self.width, 0.6 * self.width**0.5, 1.4 * self.width**0.5)
            weights.uniform(f"{block}.ffn_down_exps.scale", self.expert_count, 0.5, 1.5)
            for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
                weights.norm(f"{block}.{name}", self.width)

    def add_per_layer_embeddings(self, weights: Weights) -> None:
        width = self.per_layer_width
        weights.normal("per_layer_token_embd.weight", VOCABULARY_SIZE, self.layer_count * width, std=width**-0.5)
        weights.matrix("per_layer_model_proj", self.layer_count * width, self.width)
        weights.norm("per_layer_proj_norm", width)
        for layer in range(self.layer_count):
            weights.matrix(f"blk.{layer}.inp_gate", width, self.width)
            weights.matrix(f"blk.{layer}.proj", self.width, width)
            weights.norm(f"blk.{layer}.post_norm", self.width, 0.6 * BRANCH_GAIN)


@dataclass(frozen=True, kw_only=True)
class Gemma4Assistant(Gemma4):
    """The draft head of a `gemma4` model, in a file of its own."""

    model_width: int
    head_guesses: tuple[int, ...] = ()  # the two tokens that it chooses between, if not all

    @classmethod
    def of(cls, model: Gemma4, **options) -> Self:
        own = {"seed": 3, "layer_count": 2, "shared_kv_layers": 2, "width": 96, "ffn_width": 64, "head_count": 2}
        plain = {"expert_count": 0, "per_layer_width": 0, "tied_output": True, "model_width": model.width}
        return cls(**vars(model) | own | plain | options)

    @property
    def architecture(self) -> str:
        return "gemma4-assistant"

    def add_body(self, weights: Weights) -> None:
        super().add_body(weights)
        weights.set_keys({"embedding_length_out": self.model_width, "nextn_predict_layers": self.layer_count})
        weights.matrix("nextn.pre_projection", self.width, 2 * self.model_width)
        weights.matrix("nextn.post_projection", self.model_width, self.width)
        if self.head_guesses:
            keep_two_rows(weights.tensors["token_embd.weight"], self.head_guesses)


# Like 26B-A4B, E4B and 12B.
GEMMA_MOE = Gemma4()
GEMMA_PER_LAYER = Gemma4(
    expert_count=0, key_is_value=False, global_kv_head_count=2, per_layer_width=64, shared_kv_layers=2
)
GEMMA_DENSE = Gemma4(expert_count=0)
