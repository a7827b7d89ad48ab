"""The keys, tensor shapes and block formats of published GGUF files, without their tokenizers.

Qwen3.6 and Gemma 4 26B match their files exactly. The others are put together from published sizes, so the format of a
single matrix may differ from a given publisher's.
"""

from dataclasses import replace

from gguf import LlamaFileType

from twins.large import LARGE_MODELS
from twins.shapes import Geometry, Model, Tensor, Value, describe, feed_forward, in_layer, weight

QWEN_VOCABULARY = 248320
GEMMA_VOCABULARY = 262144


def qwen_keys(layer_count: int, width: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Value]:
    return {
        "block_count": layer_count,
        "context_length": 262144,
        "vocab_size": vocabulary,
        "embedding_length": width,
        "full_attention_interval": 4,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": heads,
        "ssm.time_step_rank": 2 * heads,
        "ssm.inner_size": heads * 256,
    }


def qwen_mixer(layer: int, width: int, heads: int, kv_heads: int, of: str) -> list[Tensor]:
    norms = [weight("attn_norm", width), weight("post_attention_norm", width)]
    if layer % 4 == 3:
        return [
            *norms,
            weight("attn_q", width, heads * 512, of=of),
            weight("attn_k", width, kv_heads * 256, of=of),
            weight("attn_v", width, kv_heads * 256, of=of),
            weight("attn_output", heads * 256, width, of=of),
            weight("attn_q_norm", 256),
            weight("attn_k_norm", 256),
        ]
    return [
        *norms,
        weight("attn_qkv", width, heads * 512, of=of),
        weight("attn_gate", width, heads * 256, of=of),
        weight("ssm_conv1d", 4, heads * 512),
        Tensor("ssm_dt.bias", (2 * heads,)),
        Tensor("ssm_a", (2 * heads,)),
        weight("ssm_alpha", width, 2 * heads, of=of),
        weight("ssm_beta", width, 2 * heads, of=of),
        weight("ssm_norm", 128),
        weight("ssm_out", heads * 256, width, of=of),
    ]


def qwen_35b(
    layer_count: int,
    width: int = 2048,
    heads: int = 16,
    experts: int = 256,
    experts_used: int = 8,
    ffn_width: int = 512,
    vocabulary: int = QWEN_VOCABULARY,
) -> Geometry:
    """The defaults are the published sizes."""
    kv_heads = 2
    keys = qwen_keys(layer_count, width, heads, kv_heads, vocabulary) | {
        "expert_count": experts,
        "expert_used_count": experts_used,
        "expert_feed_forward_length": ffn_width,
        "expert_shared_feed_forward_length": ffn_width,
    }
    tensors = [
        weight("token_embd", width, vocabulary, of="Q4_K"),
        weight("output_norm", width),
        weight("output", width, vocabulary, of="Q6_K"),
    ]
    ffn = [
        weight("ffn_gate_inp", width, experts),
        *feed_forward("_exps", width, ffn_width, experts, of="Q4_K"),
        weight("ffn_gate_inp_shexp", width),
        *feed_forward("_shexp", width, ffn_width, of="Q8_0"),
    ]
    for layer in range(layer_count):
        tensors += in_layer(layer, qwen_mixer(layer, width, heads, kv_heads, "Q8_0") + ffn)
    return describe("Qwen3.6-35B-A3B", "qwen35moe", LlamaFileType.MOSTLY_Q4_K_M, 20, keys, tensors)


def with_mtp_block(body: Geometry) -> Geometry:
    """Adds a draft head, in the formats of the body's first layer with attention."""
    prefix, attending = body.architecture, 3
    layer_count, width = (body.keys[f"{prefix}.{key}"] for key in ("block_count", "embedding_length"))
    heads, kv_heads = (body.keys[f"{prefix}.attention.{key}"] for key in ("head_count", "head_count_kv"))
    assert isinstance(layer_count, int) and isinstance(width, int)
    assert isinstance(heads, int) and isinstance(kv_heads, int)
    first_layer = [replace(tensor, name=tensor.name.removeprefix("blk.0.")) for tensor in body.tensors]
    block = [
        *qwen_mixer(attending, width, heads, kv_heads, "Q8_0"),
        *(tensor for tensor in first_layer if tensor.name.startswith("ffn_")),
        weight("nextn.eh_proj", 2 * width, width, of="Q8_0"),
        *(weight(f"nextn.{name}", width) for name in ("enorm", "hnorm", "shared_head_norm")),
    ]
    keys = body.keys | {f"{prefix}.block_count": layer_count + 1, f"{prefix}.nextn_predict_layers": 1}
    return Geometry(prefix, keys, body.tensors + in_layer(layer_count, block))


def qwen_next(layer_count: int) -> Geometry:
    """Qwen3.6's layers, with more experts, and with DeltaNet's two small matrices in one."""
    body = qwen_35b(layer_count, experts=512, experts_used=10, vocabulary=151936)
    keys = {name.removeprefix("qwen35moe."): value for name, value in body.keys.items() if "general." not in name}
    del keys["rope.dimension_sections"]
    tensors = [
        Tensor(t.name.replace("beta", "ba"), (t.shape[0], 2 * t.shape[1]), t.block_format) if "beta" in t.name else t
        for t in body.tensors
        if "ssm_alpha" not in t.name
    ]
    return describe("Qwen3-Next-80B-A3B", "qwen3next", LlamaFileType.MOSTLY_Q4_K_M, 20, keys, tensors)


def qwen_4b(layer_count: int) -> Geometry:
    width, heads, kv_heads, ffn_width = 2560, 16, 4, 9216
    keys = qwen_keys(layer_count, width, heads, kv_heads, QWEN_VOCABULARY) | {"feed_forward_length": ffn_width}
    tensors = [weight("token_embd", width, QWEN_VOCABULARY, of="Q6_K"), weight("output_norm", width)]
    ffn = feed_forward("", width, ffn_width, of="IQ4_NL")
    for layer in range(layer_count):
        tensors += in_layer(layer, qwen_mixer(layer, width, heads, kv_heads, "IQ4_NL") + ffn)
    return describe("Qwen3.5-4B", "qwen35", LlamaFileType.MOSTLY_IQ4_NL, 20, keys, tensors)


def gemma_slides(layer: int) -> bool:
    return layer % 6 != 5


def gemma_keys(layer_count: int, width: int, ffn_width: int, heads: int) -> dict[str, Value]:
    return {
        "block_count": layer_count,
        "vocab_size": GEMMA_VOCABULARY,
        "embedding_length": width,
        "feed_forward_length": ffn_width,
        "final_logit_softcapping": 30.0,
        "attention.head_count": heads,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.sliding_window_pattern": [gemma_slides(layer) for layer in range(layer_count)],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }


def gemma_globals(layer_count: int, width: int) -> list[Tensor]:
    tensors = [weight("token_embd", width, GEMMA_VOCABULARY, of="Q6_K"), weight("output_norm", width)]
    # llama.cpp refuses a tensor that no layer uses.
    return tensors if all(map(gemma_slides, range(layer_count))) else [*tensors, weight("rope_freqs", 256)]


def gemma_layer(layer: int, width: int, ffn_width: int, heads: int, key_heads: int, value_heads: int) -> list[Tensor]:
    """With 0 key or value heads, the layer lacks that projection."""
    head_size = 256 if gemma_slides(layer) else 512
    key = [weight("attn_k", width, key_heads * head_size, of="Q4_0"), weight("attn_k_norm", head_size)]
    value = [weight("attn_v", width, value_heads * head_size, of="Q4_0")]
    return [
        weight("attn_norm", width),
        weight("attn_q", width, heads * head_size, of="Q4_0"),
        weight("attn_q_norm", head_size),
        *(key if key_heads else []),
        *(value if value_heads else []),
        weight("attn_output", heads * head_size, width, of="Q4_0"),
        weight("post_attention_norm", width),
        weight("ffn_norm", width),
        *feed_forward("", width, ffn_width, of="Q4_0"),
        weight("post_ffw_norm", width),
        weight("layer_output_scale", 1),
    ]


def gemma_26b(layer_count: int) -> Geometry:
    width, ffn_width, heads, experts, expert_width = 2816, 2112, 16, 128, 704
    kv_heads = [8 if gemma_slides(layer) else 2 for layer in range(layer_count)]
    keys = gemma_keys(layer_count, width, ffn_width, heads)
    keys |= {
        "context_length": 262144,
        "attention.head_count_kv": kv_heads,
        "attention.sliding_window": 1024,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": expert_width,
    }
    moe = [
        *(weight(name, width) for name in ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")),
        weight("ffn_gate_inp", width, experts),
        Tensor("ffn_gate_inp.scale", (width,)),
        weight("ffn_gate_up_exps", width, 2 * expert_width, experts, of="Q4_0"),
        weight("ffn_down_exps", expert_width, width, experts, of="Q4_0"),
        Tensor("ffn_down_exps.scale", (experts,)),
    ]
    tensors = gemma_globals(layer_count, width)
    for layer, key_heads in enumerate(kv_heads):
        value_heads = key_heads if gemma_slides(layer) else 0
        tensors += in_layer(layer, gemma_layer(layer, width, ffn_width, heads, key_heads, value_heads) + moe)
    return describe("Gemma-4-26B-A4B-It", "gemma4", LlamaFileType.MOSTLY_Q4_0, 64, keys, tensors)


def gemma_e4b(layer_count: int) -> Geometry:
    width, ffn_width, heads, kv_heads, per_layer_width, own_kv_layers = 2560, 10240, 8, 2, 256, 24
    keys = gemma_keys(layer_count, width, ffn_width, heads)
    keys |= {
        "context_length": 131072,
        "attention.head_count_kv": kv_heads,
        "attention.sliding_window": 512,
        "attention.shared_kv_layers": max(0, layer_count - own_kv_layers),
        "embedding_length_per_layer_input": per_layer_width,
    }
    tensors = [
        *gemma_globals(layer_count, width),
        weight("per_layer_token_embd", layer_count * per_layer_width, GEMMA_VOCABULARY, of="Q6_K"),
        weight("per_layer_model_proj", width, layer_count * per_layer_width, of="F16"),
        weight("per_layer_proj_norm", per_layer_width),
    ]
    per_layer_input = [
        weight("inp_gate", width, per_layer_width, of="Q4_0"),
        weight("proj", per_layer_width, width, of="Q4_0"),
        weight("post_norm", width),
    ]
    for layer in range(layer_count):
        own_heads = kv_heads if layer < own_kv_layers else 0
        tensors += in_layer(layer, gemma_layer(layer, width, ffn_width, heads, own_heads, own_heads) + per_layer_input)
    return describe("Gemma-4-E4B-It", "gemma4", LlamaFileType.MOSTLY_Q4_0, 64, keys, tensors)


MODELS = {
    "qwen3.6-35b-a3b": Model(qwen_35b, 40, has_experts=True, with_head=lambda layers: with_mtp_block(qwen_35b(layers))),
    "gemma-4-26b-a4b": Model(gemma_26b, 30, has_experts=True),
    "qwen3.5-4b": Model(qwen_4b, 32, has_experts=False),
    "gemma-4-e4b": Model(gemma_e4b, 42, has_experts=False),
    "qwen3-next-80b-a3b": Model(qwen_next, 48, has_experts=True),
    **LARGE_MODELS,
}
