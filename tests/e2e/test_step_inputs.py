"""What lies between two decode steps: nothing on the copy engine, few bytes of the slot table, and no early fill."""

import json

import pytest

from support.placement import CACHE, EXPERTS, MODELS
from support.tiny_models import Llama, random_tokens

CHANGE_BYTES = 12


def count_steps(programs, model, steps, *flags):
    """What `steps` more steps add to the emulator's counts."""
    path = programs.home / "counts.json"
    env = {"EMULATOR_REPORT": str(path)}
    runs = []
    for count in (2, 2 + steps):
        request = ("bench", "--json", "-m", model, "-t", 1, "-p", 1, "-n", count, "-fitt", 0, "--prefetch", "off")
        programs.run("expert-emulated", *request, *flags, env=env)
        runs.append(json.loads(path.read_text()))
    return {key: runs[1][key] - runs[0][key] for key in runs[0]}


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "flags"),
    [("qwen35moe", (CACHE, 3, "--miss", "compute")), ("qwen4exp", (CACHE, 3, "--embeddings-in", "vram"))],
    ids=["fills", "ngrams"],
)
def test_a_step_leaves_the_copy_engine_to_the_fills(programs, tiny_models, name, flags):
    added = count_steps(programs, tiny_models.path(*MODELS[name]), 4, *flags)
    assert (added["graph_launches"], added["main_uploads"], added["main_downloads"]) == (4, 0, 0)


@pytest.mark.emulated
def test_a_step_brings_only_the_entries_of_the_table_that_have_changed(programs, tiny_models):
    recipe, steps = Llama.narrow(expert_count=EXPERTS, experts_used=1), 6
    model = tiny_models.path(recipe, "Q8_0")
    still, changing = (count_steps(programs, model, steps, CACHE, size, "--miss", "copy") for size in (0, 2))
    change_count, rest = divmod(changing["graph_input_bytes"] - still["graph_input_bytes"], CHANGE_BYTES)
    # A miss changes two entries, and the refill after the prompt up to two in each layer.
    assert rest == 0 < change_count <= 2 * recipe.layer_count * (steps + 1)


@pytest.mark.emulated
@pytest.mark.parametrize("seed", [1, 2])
def test_no_fill_overwrites_an_expert_that_the_running_step_reads(programs, tiny_models, seed):
    """Two tokens take turns. By repeating, one earns fills, whose victims the other asks for while they run."""
    model = tiny_models.path(Llama.narrow(expert_count=8, experts_used=2), "Q8_0")
    first, second = random_tokens(2)
    tokens, env = ([first] * 3 + [second] * 2 + [first] * 2 + [second] * 3) * 4, {"EMULATOR_SEED": str(seed)}
    (expected, _), (logits, stats) = (
        programs.logits_and_stats(model, tokens, 1, CACHE, size, "--miss", "compute", backend="emulated", env=env)
        for size in (8, 2)
    )
    assert logits.tobytes() == expected.tobytes()
    assert stats["uses_graphs"] and stats["filled"] > 16 and stats["evicted"] > 16


def test_at_qwens_size_a_steps_changes_to_the_table_take_under_a_kibibyte(programs):
    report = json.loads(programs.run("step_gap").stdout)
    for miss in ("copy", "compute"):
        assert 0.88 < report[miss]["hit_rate"] < 0.93
        assert CHANGE_BYTES < report[miss]["table_bytes"] <= report["table_bytes"] < 1024
        assert 0 < report[miss]["gap_us"] <= report["gap_us"]
