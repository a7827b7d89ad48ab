"""The recipe for tiny `qwen4exp` models, which llama.cpp b9222 cannot load: their reference is transformers."""

from dataclasses import dataclass
from itertools import accumulate, count, islice

from .tiny_models import Qwen35, random_tokens
from .tiny_weights import Weights

BOUNDARY_TOKEN = 7  # ple.eos_token_id, which in published files is not the tokenizer's end either
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071, 15485863049999]  # The first three are the real model's.
LEAST_HEAD_ROWS = 50
TABLE = "per_layer_token_embd.weight"
MIX_GAIN = 2.0  # The mix is a mean under gates of about a half, and this brings it back to the size of a normed stream.


@dataclass(frozen=True, kw_only=True)
class Qwen4(Qwen35):
    """By default a token attends to 3 blocks of 4 tokens, so attention is sparse from the 16th token on."""

    stream_count: int = 4
    mixer_rank: int = 32
    index_head_count: int = 4
    index_head_size: int = 64
    block_tokens: int = 4
    attention_budget: int = 12
    ngram_layer: int | None = 2
    ngram_size: int = 3
    heads_per_ngram: int = 2
    ngram_row_width: int = 32
    joined: bool = False  # as newer files are

    @property
    def architecture(self) -> str:
        return "qwen4exp"

    def add_body(self, weights: Weights) -> None:
        super().add_body(weights)
        is_attention = [(layer + 1) % self.attention_interval == 0 for layer in range(self.layer_count)]
        weights.set_keys(
            {
                "hyper_connection.count": self.stream_count,
                "hyper_connection.low_rank": self.mixer_rank,
                "attention.indexer.head_count": self.index_head_count,
                "attention.indexer.key_length": self.index_head_size,
                "attention.indexer.top_k": self.attention_budget,
                "attention.compress_ratios": [self.block_tokens * attends for attends in is_attention]
                + [self.block_tokens] * self.has_head,
            }
        )
        del weights.tensors["output_norm.weight"]
        self.add_connection(weights, "output_hc", injects=False)
        if self.ngram_layer is not None:
            self.add_ngrams(weights, f"blk.{self.ngram_layer}")

    def add_block_norms(self, weights: Weights, block: str) -> None:
        self.add_connection(weights, f"{block}.hc_attn", injects=True)
        self.add_connection(weights, f"{block}.hc_ffn", injects=True)

    def add_head_norms(self, weights: Weights, block: str) -> None:
        weights.norm(f"{block}.nextn.hnorm", self.stream_count * self.width)
        self.add_connection(weights, f"{block}.nextn.hc_head", injects=False)

    def add_connection(self, weights: Weights, prefix: str, injects: bool) -> None:
        channels, gate_gain = self.stream_count * self.width, self.stream_count / MIX_GAIN
        weights.norm(f"{prefix}_norm", channels, MIX_GAIN)
        weights.matrix(f"{prefix}_down", self.mixer_rank, channels, gain=gate_gain)
        weights.matrix(f"{prefix}_up", channels, self.mixer_rank, gain=1.5)
        if injects:
            weights.matrix(f"{prefix}_inject", self.stream_count, channels, gain=gate_gain)
            if self.joined:
                weights.fuse(f"{prefix}_down_inject", f"{prefix}_down", f"{prefix}_inject")

    def add_gated_attention(self, weights: Weights, block: str) -> None:
        super().add_gated_attention(weights, block)
        for name, head_count in (("q", self.index_head_count), ("k", 1)):
            weights.matrix(f"{block}.indexer.{name}_proj", head_count * self.index_head_size, self.width)
            weights.norm(f"{block}.indexer.{name}_norm", self.index_head_size)

    def add_deltanet(self, weights: Weights, block: str) -> None:
        super().add_deltanet(weights, block)
        if self.joined:
            weights.fuse(f"{block}.attn_qkv_gate", f"{block}.attn_qkv", f"{block}.attn_gate")
            weights.fuse(f"{block}.ssm_beta_alpha", f"{block}.ssm_beta", f"{block}.ssm_alpha")

    def add_ngrams(self, weights: Weights, block: str) -> None:
        head_count, channels = (self.ngram_size - 1) * self.heads_per_ngram, self.stream_count * self.width
        primes = (n for n in count(LEAST_HEAD_ROWS) if all(n % factor for factor in range(2, n)))
        head_rows = list(islice(primes, head_count))
        weights.set_keys(
            {
                "ple.layers": [self.ngram_layer],
                "ple.ngram_size": self.ngram_size,
                "ple.heads_per_ngram": self.heads_per_ngram,
                "ple.conv_kernel": 4,
                "ple.eos_token_id": BOUNDARY_TOKEN,
                "ple.layer_multipliers": MULTIPLIERS[: self.ngram_size],
                "ple.head_offsets": [0, *accumulate(head_rows[:-1])],
                "ple.head_vocab_sizes": head_rows,
                "embedding_length_per_layer_input": self.ngram_row_width,
            }
        )
        weights.matrix(f"{block}.ple_key", channels, head_count * self.ngram_row_width)
        weights.matrix(f"{block}.ple_value", self.width, head_count * self.ngram_row_width, gain=0.7)
        for name in ("key", "query", "conv"):
            weights.norm(f"{block}.ple_norm_{name}", channels)
        weights.matrix(f"{block}.ple_conv1d", channels, 4, gain=0.6)
        # Last in the file, and padded as in published ones.
        weights.normal(TABLE, -(-sum(head_rows) // 128) * 128, self.ngram_row_width, std=1.0)


def tokens_with_boundaries(token_count: int, seed: int = 1) -> list[int]:
    """Random ids, with the token that cuts n-grams alone, twice in a row, and one apart."""
    tokens = random_tokens(token_count, seed)
    return [BOUNDARY_TOKEN if at % 23 in (4, 11, 12, 17, 19) else token for at, token in enumerate(tokens)]
