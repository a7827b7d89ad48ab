"""A `.scale` tensor multiplies its matrix's product, as llama.cpp has it."""

from dataclasses import replace

import numpy as np
import pytest

from harness.running import loopback_endpoint
from support.agreement import EVERY_BACKEND
from support.model_files import build_for, write_gguf
from support.network import daemon_status, start_daemon
from support.oracle import LEAST_TOLERANCE, DisagreementError, Expectation, distance, tolerance
from support.tiny_gemma import GEMMA_MOE
from support.tiny_models import Llama, Qwen35

QWEN = Qwen35(layer_count=2, width=128, ffn_width=64)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("block_format", ["SCALED_EXPERTS", "SCALED"])
def test_scaled_nvfp4_agrees(agreement, block_format, backend):
    agreement.check(QWEN, block_format, backend)


@pytest.mark.sanitized
@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize(
    "recipe",
    [
        Llama(width=128, ffn_width=64, biases=True, fused_qkv=True, fused_gate_up=True),
        replace(GEMMA_MOE, width=128, ffn_width=64),
    ],
    ids=["fused-with-biases", "gemma4"],
)
def test_scales_agree_with_the_same_values_unscaled(programs, oracle, tiny_models, tmp_path, recipe, backend):
    """llama.cpp does not run every scale, so it gets F32 weights that hold them. The prompt takes the GPU's tiles."""
    weights = tiny_models.dequantized(recipe, "SCALED")
    for name in [name for name in weights.tensors if "ffn_gate_up_exps.weight" in name]:
        for part, values in zip(("gate", "up"), np.split(weights.tensors.pop(name), 2, 1), strict=True):
            weights.tensors[name.replace("gate_up", part)] = values
    write_gguf(weights, plain := tmp_path / "plain.gguf")
    write_gguf(weights, rounded := tmp_path / "rounded.gguf", "Q8_0")
    tokens, prefill = oracle.clear_tokens(plain, 26, recipe.experts_used), 20
    exact = oracle.logits(plain, tokens, prefill)
    expected = Expectation(exact, tolerance(oracle.logits(rounded, tokens, prefill), exact))
    expected.check(programs.logits(tiny_models.path(recipe, "SCALED"), tokens, prefill, backend=backend))


@pytest.mark.parametrize("name", ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "ffn_up_shexp", "ssm_out"])
def test_a_wrong_scale_disagrees(agreement, programs, tmp_path, name):
    """Each expert gets its neighbour's, and a dense matrix twice its own."""
    block_format = "SCALED_EXPERTS" if name.endswith("_exps") else "SCALED"
    comparison, weights = agreement.prepare(QWEN, block_format, "cpu"), build_for(QWEN, block_format)
    scales = weights.tensors[f"blk.0.{name}.scale"]
    scales[:] = np.roll(scales, 1) if len(scales) > 1 else 2 * scales
    write_gguf(weights, tmp_path / "faulty.gguf", "Q8_0")
    with pytest.raises(DisagreementError):
        comparison.check(programs.logits(tmp_path / "faulty.gguf", comparison.tokens, comparison.prefill))


def test_a_scale_for_only_one_of_gate_and_up(programs, tmp_path):
    """Powers of two round nothing, so the bits stay."""
    weights = QWEN.build()
    write_gguf(weights, tmp_path / "plain.gguf")
    for name in ("blk.0.ffn_gate_exps", "blk.1.ffn_up_exps"):
        weights.tensors[f"{name}.scale"] = scales = 2 ** np.arange(-4, 4, dtype=np.float32)
        weights.tensors[f"{name}.weight"] /= scales[:, None, None]
    write_gguf(weights, tmp_path / "scaled.gguf")
    plain, scaled = (programs.logits(tmp_path / f"{name}.gguf", range(24), 20) for name in ("plain", "scaled"))
    assert plain.tobytes() == scaled.tobytes()


@pytest.mark.sanitized
@pytest.mark.parametrize("daemon_flags", [(), ("--ram", "64K", "-dio")], ids=["ram", "disk"])
def test_scales_travel_with_experts_from_a_daemon(programs, tiny_models, daemon_flags):
    model, endpoint = tiny_models.path(QWEN, "SCALED_EXPERTS"), loopback_endpoint()
    start_daemon(programs, "-m", model, "-t", 1, "--listen", endpoint, "--insecure", *daemon_flags)
    expected = programs.logits(model, range(24), 12)
    for miss, counter in (("compute", "computed"), ("copy", "copied")):
        flags = ("--experts", endpoint, "--moe-expert-cache-size", 2, "--miss", miss)
        logits, stats = programs.logits_and_stats(None, range(24), 12, *flags)
        assert logits.tobytes() == expected.tobytes() and stats[counter] > 0

    # A longer prompt gets weighted sums, which round differently.
    logits = programs.logits(None, range(24), 20, "--experts", endpoint, "--miss", "compute")
    assert distance(logits, programs.logits(model, range(24), 20)) < LEAST_TOLERANCE
    status = daemon_status(programs, "--experts", endpoint)
    assert status["sums_count"] > 0 and (status["disk_misses"] > 0) == bool(daemon_flags)
