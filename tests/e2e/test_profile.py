"""What `expert bench` counts and profiles, against the file's own sizes and the emulator's own counts."""

import json

import pytest
from gguf import GGUFReader

from support.programs import BACKENDS
from support.tiny_models import Llama

RECIPE = Llama()
PROMPT, STEPS = 5, 4
PARTS = ("dense", "attention", "hits", "copies", "daemon", "small", "gaps", "clock")
USES = RECIPE.layer_count * RECIPE.experts_used
NO_CACHE = ("--moe-expert-cache-size", 0, "--prefetch", "off")
EMULATED = pytest.param("emulated", marks=pytest.mark.emulated)


@pytest.fixture
def model(tiny_models):
    return tiny_models.path(RECIPE, "Q8_0")


def bench(programs, model, backend, *flags, steps=STEPS):
    """The report, and the emulator's counts."""
    program, *backend_flags = BACKENDS[backend]
    counts = programs.home / "counts.json"
    flags = ["-m", model, "-t", 1, "-p", PROMPT, "-n", steps, "-fitt", 0, *backend_flags, *flags]
    env = {"EMULATOR_REPORT": str(counts), "EMULATOR_VRAM_BYTES": "48M"}
    report = json.loads(programs.run(program, "bench", "--json", *flags, env=env).stdout)
    return report, json.loads(counts.read_text()) if report["is_gpu"] else None


def sizes_of(model):
    """The bytes of the matrices that every token reads, and of one expert."""
    matrices = [t for t in GGUFReader(model).tensors if len(t.shape) > 1 and t.name != "token_embd.weight"]
    routed = sum(int(t.n_bytes) for t in matrices if "_exps" in t.name)
    return sum(int(t.n_bytes) for t in matrices) - routed, routed // RECIPE.layer_count // RECIPE.expert_count


@pytest.mark.parametrize("miss", ["copy", "compute"])
@pytest.mark.parametrize("backend", ["cpu", EMULATED])
def test_each_part_has_the_bytes_of_the_file_and_a_floor_from_them(programs, model, backend, miss):
    report, _ = bench(programs, model, backend, "--profile", "--miss", miss, *NO_CACHE)
    profile = report["profile"]
    dense_bytes, expert_bytes = sizes_of(model)
    key_bytes = RECIPE.layer_count * 2 * RECIPE.kv_head_count * RECIPE.head_size * 2
    waited, unused = ("copies", "daemon") if miss == "copy" else ("daemon", "copies")

    assert profile["dense"]["bytes"] == dense_bytes
    assert profile["attention"]["bytes"] == key_bytes * (PROMPT + (STEPS + 1) / 2)
    assert profile["hits"]["bytes"] == (USES * expert_bytes if miss == "copy" else 0)
    assert (profile[waited]["bytes"], profile[unused]["bytes"]) == (USES * expert_bytes, 0)
    for part, rate in {"dense": "device", "hits": "device", "copies": "link", "daemon": "ram"}.items():
        floor_ns = 1e9 * profile[part]["bytes"] / profile["ceilings"][f"{rate}_bytes_per_second"]
        assert profile[part]["floor_ns"] == pytest.approx(floor_ns, 1e-4)
    assert profile["total"]["ns"] == pytest.approx(sum(profile[part]["ns"] for part in PARTS), 1e-4)
    assert profile["dense"]["ns"] > 0
    assert (profile["ceilings"]["mailbox_ns"] > 0) == report["stats"]["uses_graphs"] == (backend == "emulated")
    if backend == "cpu":
        assert profile[waited]["ns"] > 0
        assert profile["total"]["ns"] >= 0.999e9 / report["decode_tps"]  # the parts cover all of the steps


def test_the_profile_as_text_and_a_follow_up(programs, model):
    flags = ["bench", "-m", model, "-ngl", 0, "-t", 1, "-p", 6, "-n", 3, "--follow-up", 4]
    text = programs.run("expert", *flags, "--profile").stdout
    assert "follow-up: 1 x 4 tokens" in text and "waiting for the daemon" in text and "100.0%" in text
    assert "raise -c to 13" in programs.run("expert", *flags, "-c", 12, check=False).stderr


@pytest.mark.emulated
@pytest.mark.parametrize(("step", "miss"), [("graph", "copy"), ("host", "compute")])
def test_the_counts_of_a_token_are_the_emulators(programs, model, step, miss):
    flags = ("--step", step, "--miss", miss, *NO_CACHE)
    _, fewer = bench(programs, model, "emulated", *flags, steps=1)
    report, more = bench(programs, model, "emulated", *flags, steps=1 + STEPS)
    each = {name: (more[name] - fewer[name]) / STEPS for name in ("kernels_run", "host_waits", "link_bytes")}

    assert report["launches_per_token"] == each["kernels_run"]
    # Of a layer's kernels, one ranks and dispatches, and one merges and takes the next norm.
    assert each["kernels_run"] == 10 * RECIPE.layer_count + 5
    assert (more["early_starts"] - fewer["early_starts"]) / STEPS > each["kernels_run"] / 2
    assert report["host_waits_per_token"] == each["host_waits"] == (1 if step == "graph" else 1 + RECIPE.layer_count)
    assert 0 <= each["link_bytes"] - report["link_bytes_per_token"] < 32 << 10  # tables, an embedding and replies
    expert_bytes = sizes_of(model)[1]
    assert report["link_bytes_per_token"] == (USES * expert_bytes if miss == "copy" else 0)
    if miss == "copy":
        most = RECIPE.layer_count * RECIPE.expert_count * expert_bytes
        assert USES * expert_bytes // PROMPT <= report["link_bytes_per_prompt_token"] <= most / PROMPT
