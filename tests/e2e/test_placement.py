"""Placement never changes a token: logits have the same bits wherever an expert lives and whoever computes it."""

import itertools
from dataclasses import replace

import pytest

from support.agreement import EVERY_BACKEND
from support.placement import CACHE, EXPERTS, MODELS, PREFILL, STEPS, Trial
from support.tiny_gemma import GEMMA_PER_LAYER


@pytest.fixture
def trial(programs, tiny_models):
    def begin(backend: str, name: str = "qwen35moe") -> Trial:
        run = Trial(programs, tiny_models.path(*MODELS[name]), backend)
        run()
        return run

    return begin


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("name", MODELS)
def test_cache_size_miss_path_and_prefetch(trial, name, backend):
    run = trial(backend, name)
    cases = itertools.product([0, 1, 6, EXPERTS], ["copy", "compute"], ["on", "off"])
    for seed, (cache, miss, prefetch) in enumerate(cases):
        # The emulator affords every case on one model, and every third on the others.
        if backend == "emulated" and name != "qwen35moe" and seed % 3:
            continue
        stats = run(CACHE, cache, "--miss", miss, "--prefetch", prefetch, EMULATOR_SEED=str(seed))
        assert (stats["hits"] > 0) == (cache > 0) or cache == 1
        if cache == EXPERTS:
            continue
        assert (stats["copied"] > 0, stats["computed"] > 0) == (miss == "copy", miss == "compute")
        assert (stats["guesses_used"] > 0) == (prefetch == "on")
        assert stats["evicted"] > 0 or cache == 0


@pytest.mark.sanitized
@pytest.mark.threaded
def test_thread_counts(trial):
    run = trial("cpu")
    for threads in (1, 2, 3, 5):
        run("-t", threads)
        run("-t", threads, "-tb", 4, CACHE, 3, "--miss", "compute" if threads % 2 else "auto")


@pytest.mark.emulated
def test_the_daemons_thread_count_beside_a_device(trial):
    run = trial("emulated")
    for threads in (1, 3):
        assert run("-t", threads, CACHE, 3, "--miss", "compute")["computed"] > 0


@pytest.mark.sanitized
@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("name", MODELS)
def test_other_sequences_in_the_batch(trial, name, backend):
    run = trial(backend, name)
    run("-np", 3, CACHE, 4, "--miss", "copy", "--prefetch", "on")
    run("-np", 16 if backend == "cpu" else 2, CACHE, 2, "--miss", "compute")


@pytest.mark.sanitized
@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("miss", ["copy", "auto"])
def test_pin_budget(trial, backend, miss):
    run = trial(backend)
    none, some = (run("--pin", size, CACHE, 2, "--miss", miss) for size in ("0", "1M"))
    assert none["pinned_bytes"] == 0 < some["pinned_bytes"] <= 1 << 20
    assert none["copied" if miss == "copy" else "computed"] > 0


@pytest.mark.emulated
@pytest.mark.parametrize("miss", ["copy", "auto"])
def test_pinning_that_fails_part_way_is_reported_and_changes_no_logit(programs, trial, miss):
    run = trial("emulated")
    wanted = programs.plan(run.model, backend="emulated")["bytes"]["experts", "daemon"]
    stats = run(CACHE, 2, "--miss", miss, EMULATOR_PIN_LIMIT_BYTES=str(wanted // 2))
    assert wanted // 4 < stats["pinned_bytes"] <= wanted // 2
    assert f"only {stats['pinned_bytes'] / 2**20:.1f} MiB of the {wanted / 2**20:.1f} MiB wanted" in stats["log"]


@pytest.mark.emulated
@pytest.mark.sanitized
@pytest.mark.parametrize(
    "misses", [("--miss", "compute"), ("--miss", "copy", "--pin", "1M")], ids=["compute", "staged"]
)
def test_graph_host_stepping_and_late_replies(trial, misses):
    run = trial("emulated")
    flags = (CACHE, 3, "--prefetch", "on", *misses)
    assert run(*flags)["uses_graphs"]
    assert not run(*flags, "--step", "host")["uses_graphs"]

    fallback = run(*flags, EMULATOR_MAILBOX="dead")
    assert not fallback["uses_graphs"] and "the host steps each layer" in fallback["log"]
    for health in ("dead", "flaky"):
        late = run(*flags, "--step", "graph", EMULATOR_MAILBOX=health)
        assert late["uses_graphs"] and late["resumed_steps"] > 0


@pytest.mark.emulated
def test_streams_and_chosen_blocks_survive_host_stepping_and_late_replies(trial):
    run = trial("emulated", "qwen4exp")
    flags = (CACHE, 3, "--miss", "compute")
    assert not run(*flags, "--step", "host")["uses_graphs"]
    assert run(*flags, "--step", "graph", EMULATOR_MAILBOX="dead")["resumed_steps"] > 0


@pytest.mark.emulated
@pytest.mark.parametrize(
    "recipe",
    [MODELS["qwen35moe"][0], MODELS["qwen4exp"][0], replace(GEMMA_PER_LAYER, sliding_window=24)],
    ids=["moe", "ngrams", "dense"],
)
def test_where_dense_weights_embeddings_and_kv_live(programs, tiny_models, recipe):
    run = Trial(programs, tiny_models.path(recipe, "Q8_0"), "emulated")
    run()
    run("-ngl", 1, "--embeddings-in", "vram")
    run("-nkvo", "--embeddings-in", "ram")


@pytest.mark.parametrize("name", MODELS)
def test_load_modes_and_context_length(trial, name):
    run = trial("cpu", name)
    run("--no-mmap", "-c", PREFILL + STEPS)
    run("--load-mode", "mlock", "-c", 777)
    run("--load-mode", "dio")


@pytest.mark.real_model
def test_trained_model(programs, granite):
    run = Trial(programs, granite, "cpu")
    run("-c", 256)
    assert run("-c", 256, CACHE, 6, "--prefetch", "on")["guesses_used"] > 0
