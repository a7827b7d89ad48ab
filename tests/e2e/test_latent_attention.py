"""What only `deepseek2` has: a cache of latent rows, and files of several ages."""

from dataclasses import replace

import numpy as np
import pytest

from support.agreement import DEVICES, EVERY_BACKEND
from support.architectures import MODELS
from support.model_files import write_gguf
from support.oracle import LEAST_TOLERANCE, distance
from support.tiny_models import random_tokens

RECIPE, TOKENS = MODELS["deepseek2"], random_tokens(22)


@pytest.mark.parametrize(("kv_format", "block_bytes"), [("f16", 64), ("q8_0", 34), ("q4_0", 18)])
def test_the_cache_holds_the_latent_row_alone(programs, tiny_models, kv_format, block_bytes):
    plan = programs.plan(tiny_models.path(RECIPE), "-ngl", 0, "-c", 256, "-ctk", kv_format, "-ctv", kv_format)
    row_bytes = (RECIPE.latent_size + RECIPE.rope_size) // 32 * block_bytes
    assert plan["bytes"]["kv", "ram"] == RECIPE.layer_count * 256 * row_bytes


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_quantised_cache_stays_close(programs, tiny_models, backend):
    model = tiny_models.path(RECIPE)
    logits = programs.logits(model, TOKENS, 18, "-ctk", "q8_0", "-ctv", "q8_0", backend=backend)
    assert 0 < distance(logits, programs.logits(model, TOKENS, 18)) < 0.02


def test_two_formats_for_the_one_row_are_refused(programs, tiny_models):
    result = programs.run("expert", "plan", "-m", tiny_models.path(RECIPE), "-ctk", "q8_0", check=False)
    assert result.returncode == 1 and "give -ctk and -ctv the same format" in result.stderr


def test_a_file_with_joined_key_and_value_matrices_is_refused(programs, tmp_path):
    weights = RECIPE.build()
    weights.tensors["blk.0.attn_kv_b.weight"] = weights.tensors.pop("blk.0.attn_k_b.weight")
    write_gguf(weights, tmp_path / "early.gguf")
    result = programs.run("expert", "plan", "-m", tmp_path / "early.gguf", check=False)
    assert result.returncode == 1 and "it has attn_kv_b and no attn_k_b" in result.stderr


@pytest.mark.parametrize(("vocabulary", "gating"), [(154880, 2), (154879, 1)])
def test_without_the_key_only_glms_vocabulary_means_a_sigmoid(programs, tmp_path, vocabulary, gating):
    weights, logits = RECIPE.build(), []
    weights.tensors["token_embd.weight"] = np.resize(weights.tensors["token_embd.weight"], (vocabulary, RECIPE.width))
    del weights.tensors["output.weight"]
    for value in (0, gating, 3 - gating):
        weights.set_keys({"expert_gating_func": value})
        write_gguf(weights, tmp_path / f"{value}.gguf", "F16")
        logits.append(programs.logits(tmp_path / f"{value}.gguf", TOKENS[:2], 2).tobytes())
    assert logits[0] == logits[1] != logits[2]


@pytest.mark.parametrize("backend", DEVICES)
def test_a_ubatch_of_several_blocks_of_tokens_agrees_with_the_cpu(programs, tiny_models, backend):
    model, tokens = (
        tiny_models.path(replace(RECIPE, head_count=1, expert_count=0, dense_layer_count=2)),
        random_tokens(262),
    )
    logits = programs.logits(model, tokens, 260, backend=backend)
    assert distance(logits, programs.logits(model, tokens, 260)) < LEAST_TOLERANCE
