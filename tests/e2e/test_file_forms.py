"""The forms in which one model is published give the same logits."""

import resource
from dataclasses import replace

import numpy as np

from support.held_endpoint import held_endpoint
from support.model_files import build_for, write_gguf
from support.oracle import run
from support.tiny_models import Qwen35, random_tokens
from support.tiny_qwen4 import Qwen4
from twin import write_twin
from twins.geometry import MODELS

TOKENS, PREFILL = random_tokens(12), 8
CACHED = ("--moe-expert-cache-size", 2, "--miss", "copy")


def test_any_shard_opens_the_whole_and_a_missing_one_is_named(programs, oracle, tiny_models, tmp_path):
    whole = tiny_models.path(Qwen35(), "Q8_0")
    names = list(Qwen35().build().tensors)
    # The first cut falls between the second layer's gate and up.
    most = names.index("blk.1.ffn_up_exps.weight")
    run(oracle.prefix / "bin/llama-gguf-split", "--split-max-tensors", most, whole, tmp_path / "model")
    shards = sorted(tmp_path.glob("model-*.gguf"))
    assert len(shards) == 3
    assert b"blk.1.ffn_gate_exps" in shards[0].read_bytes() and b"blk.1.ffn_up_exps" in shards[1].read_bytes()

    expected = programs.logits(whole, TOKENS, PREFILL)
    for flags in ((), CACHED):
        assert np.array_equal(programs.logits(shards[1], TOKENS, PREFILL, *flags), expected)

    shards[2].unlink()
    for command in (("expert", "plan", "-ngl", 0), ("expertd",)):
        result = programs.run(*command, "-m", shards[1], check=False)
        assert (
            result.returncode == 1 and f"{shards[2]}: No such file" in result.stderr and "shard 3 of 3" in result.stderr
        )


def test_shards_may_part_the_ngram_table_and_scales_from_their_model(programs, tiny_models, tmp_path):
    recipe = Qwen4(layer_count=2, ngram_layer=0, width=128, ffn_width=64)
    write_gguf(build_for(recipe, "SCALED_EXPERTS"), tmp_path / "model.gguf", "Q8_0", shard_tensors=11)
    logits = programs.logits(max(tmp_path.glob("model-*-of-*.gguf")), TOKENS, PREFILL, *CACHED)
    assert np.array_equal(logits, programs.logits(tiny_models.path(recipe, "SCALED_EXPERTS"), TOKENS, PREFILL))


def test_a_draft_head_that_is_turned_off_takes_only_the_daemons_memory(programs, tiny_models):
    plain, with_head = (tiny_models.path(Qwen35(has_head=has_head), "Q8_0") for has_head in (False, True))
    pools, head_pools = (
        programs.plan(model, "--vram", "4G", "--pin", 0, "--spec-type", "ngram-simple")["bytes"]
        for model in (plain, with_head)
    )
    assert 4 * head_pools.pop(("experts", "daemon")) == 5 * pools.pop(("experts", "daemon"))
    assert head_pools == pools
    assert np.array_equal(programs.logits(with_head, TOKENS, PREFILL), programs.logits(plain, TOKENS, PREFILL))


def test_expert_formats_differ_whatever_the_file_type_says(programs, tiny_models, tmp_path):
    weights = Qwen35().build()
    weights.keys["general.file_type"] = 15  # Q4_K_M
    write_gguf(weights, tmp_path / "mixed.gguf", "MIXED")
    expected = programs.logits(tiny_models.path(Qwen35(), "MIXED"), TOKENS, PREFILL)
    assert np.array_equal(programs.logits(tmp_path / "mixed.gguf", TOKENS, PREFILL, *CACHED), expected)

    # Each size has a pool of its own, so a full cache is no larger than the experts.
    pools = programs.plan(tmp_path / "mixed.gguf", "--vram", "4G")["bytes"]
    assert pools["expert_cache", "vram"] == pools["experts", "daemon"]


def test_a_nested_array_in_the_header_is_passed_over(programs, tiny_models, tmp_path):
    weights = Qwen35().build()
    weights.keys = {"general.nested": [[[1, 2], [3]], [["a" * 100_000, ""]], [0.5]]} | weights.keys
    write_gguf(weights, tmp_path / "nested.gguf", "Q8_0")
    expected = programs.logits(tiny_models.path(Qwen35(), "Q8_0"), TOKENS, PREFILL)
    assert np.array_equal(programs.logits(tmp_path / "nested.gguf", TOKENS, PREFILL), expected)


def test_planning_a_200_gb_file_reads_only_its_header(programs, tmp_path):
    geometry = MODELS["qwen3.6-35b-a3b"].geometry(224)
    geometry.keys["qwen35moe.expert_count"] = 512
    for i, tensor in enumerate(geometry.tensors):
        if "_exps" in tensor.name or "ffn_gate_inp.weight" in tensor.name:
            geometry.tensors[i] = replace(tensor, shape=(*tensor.shape[:-1], 512))
    write_twin(geometry, tmp_path / "large.gguf", sparse=True)
    assert (tmp_path / "large.gguf").stat().st_size > 200e9

    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
    with held_endpoint(programs.home) as held:
        plan = programs.plan(tmp_path / "large.gguf", "--vram", "16G", *held)
    assert plan["fits"] and plan["experts_per_layer"] == 512 and plan["daemon_bytes"] > 200e9
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt - before < 50000
