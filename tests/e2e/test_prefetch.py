"""Predictions: the trials of `--prefetch auto`, and a benchmark's degraded ones."""

import json
from dataclasses import replace

import pytest

from support.model_files import write_gguf
from support.tiny_models import Llama, random_tokens

CACHE = "--moe-expert-cache-size"


@pytest.mark.emulated
@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("more", "env"),
    [((), {}), (("--step", "host"), {}), (("--step", "graph"), {"EMULATOR_MAILBOX": "flaky"})],
    ids=["graph", "host", "late"],
)
def test_auto_alternates_plain_and_predicting_steps_with_the_same_logits(programs, tiny_models, more, env):
    model = tiny_models.path(Llama.narrow(expert_count=16, experts_used=4), "Q8_0")
    pinned = programs.plan(model, backend="emulated")["bytes"]["experts", "daemon"] * 7 // 8
    flags = (CACHE, 0, "--miss", "copy", "--pin", pinned, *more)
    (plain, never), (logits, tried) = (
        programs.logits_and_stats(model, random_tokens(13), 1, *flags, "--prefetch", mode, backend="emulated", env=env)
        for mode in ("off", "auto")
    )
    assert logits.tobytes() == plain.tobytes()
    assert never["guessed"] == 0 < tried["guesses_used"]
    assert tried["resumed_steps"] > 0 or not env
    # The shortest trial has twelve steps. Half of them take two predictions, for the one layer that follows another.
    assert tried["guessed"] <= 2 * (6 + tried["resumed_steps"])


@pytest.mark.emulated
def test_only_small_batches_have_a_second_graph(programs, tiny_models, tmp_path):
    model, env = tiny_models.path(Llama.narrow(), "Q8_0"), {"EMULATOR_REPORT": str(tmp_path / "report.json")}

    def run(mode):
        flags = (CACHE, 0, "-np", 6, "--spec-type", "none", "--prefetch", mode)
        logits, stats = programs.logits_and_stats(model, random_tokens(4), 1, *flags, backend="emulated", env=env)
        graph_count = json.loads((tmp_path / "report.json").read_text())["graphs"]
        overhead = programs.plan(model, *flags, backend="emulated")["bytes"]["overhead", "vram"]
        return logits.tobytes(), stats["guessed"] > 0, graph_count, overhead

    logits, has_predicted, graph_count, overhead = run("off")
    *tuned, tuned_overhead = run("auto")
    assert not has_predicted and tuned == [logits, True, graph_count + 4]
    rounding = 14 << 20
    assert tuned_overhead - rounding == pytest.approx((overhead - rounding) * (6 + 4) / 6, rel=0.01)


def write_quiet_model(path, layer_count, dense_layers=()):
    """No layer writes to the residual stream, so every prediction is right."""
    recipe = Llama.narrow(layer_count=layer_count, width=64, ffn_width=32, expert_count=128, experts_used=8)
    weights, dense = recipe.build(), replace(recipe, expert_count=0).build()
    prefixes = tuple(f"blk.{layer}." for layer in dense_layers)
    weights.tensors = {name: values for name, values in weights.tensors.items() if not name.startswith(prefixes)}
    weights.tensors |= {name: values for name, values in dense.tensors.items() if name.startswith(prefixes)}
    for name, values in weights.tensors.items():
        if "attn_output" in name or "ffn_down" in name:
            values[:] = 0
        elif "ffn_norm" in name:
            values[:] = 1
    write_gguf(weights, path)
    return path


def bench_predictions(programs, model, *flags):
    flags += ("-m", model, "-ngl", 0, "-t", 1, "-p", 1, "-n", 200, CACHE, 0, "--miss", "copy")
    report = json.loads(programs.run("expert", "bench", "--json", "--prefetch", "on", *flags).stdout)
    return report["guess_precision"], report["guess_recall"]


def test_degraded_predictions_are_right_as_often_as_a_trained_models(programs, tmp_path):
    model = write_quiet_model(tmp_path / "quiet.gguf", 4)
    assert bench_predictions(programs, model) == (1, 3 / 4 * 4 / 8)
    precision, recall = bench_predictions(programs, model, "--degrade-guesses")
    assert 0.80 <= precision <= 0.92 and 0.31 <= recall <= 0.34


def test_predictions_pass_over_dense_layers(programs, tmp_path):
    model = write_quiet_model(tmp_path / "mixed.gguf", 6, dense_layers=(0, 2, 3, 5))
    assert bench_predictions(programs, model) == (1, 1 / 2 * 4 / 8)
