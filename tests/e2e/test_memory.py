"""What a load really takes is what its plan says, and the experts are in RAM once."""

import json
import random
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from support.server import wait_for
from support.tiny_gemma import GEMMA_MOE, GEMMA_PER_LAYER, Gemma4
from support.tiny_models import Llama, Qwen35, random_tokens

MIB = 1 << 20
CACHE = "--moe-expert-cache-size"
# Large enough that a pool left out of the plan would show beyond the tolerance.
ROOMY = Llama(layer_count=4, width=512, ffn_width=512, head_count=8, kv_head_count=8, expert_count=16)


def tolerance(planned: int) -> float:
    return max(0.02 * planned, 32 * MIB)


def fill_context(programs, model, context, *flags, steps=8, **options) -> dict:
    return programs.logits_and_stats(model, random_tokens(context), context - steps, *flags, **options)[1]


@pytest.mark.parametrize(
    "flags", [(), (CACHE, 12, "-ub", 2048), ("-np", 4, "--no-mmap", "-ctk", "q8_0", "--miss", "copy")], ids=str
)
def test_resident_memory_matches_the_plan(programs, tiny_models, flags):
    model, flags = tiny_models.path(ROOMY), ("-c", 16384, *flags)
    planned = programs.plan(model, *flags, backend="cpu")["ram_bytes"]
    stats = fill_context(programs, model, 40, *flags)
    assert planned > 4 * tolerance(planned) * 0.9
    assert planned - tolerance(planned) <= stats["ram_bytes"] <= planned


@pytest.mark.parametrize("recipe", [Qwen35(), GEMMA_MOE, GEMMA_PER_LAYER], ids=["qwen35moe", "gemma4", "per-layer"])
def test_resident_memory_does_not_grow_up_to_a_full_context(programs, tiny_models, recipe):
    model, flags = tiny_models.path(recipe, "Q8_0"), ("-c", 1024, CACHE, 2)
    first_token = fill_context(programs, model, 2, *flags, steps=1)["ram_bytes"]
    assert fill_context(programs, model, 1024, *flags, steps=300)["ram_bytes"] <= first_token + MIB // 2


@pytest.mark.real_model
def test_trained_model_matches_its_plan(programs, granite):
    flags = ("-c", 4096, CACHE, 8)
    planned = programs.plan(granite, *flags, backend="cpu")["ram_bytes"]
    assert planned - tolerance(planned) <= fill_context(programs, granite, 40, *flags)["ram_bytes"] <= planned


def check_device_memory(programs, model, flags, vram_bytes, token_count, folder) -> dict:
    """Loads on a card of exactly the budget, which the emulator does not let a program exceed."""
    env = {"EMULATOR_VRAM_BYTES": str(vram_bytes), "EMULATOR_REPORT": str(folder / "report.json")}
    flags = (*flags, "-fitt", 0)
    plan = programs.plan(model, *flags, backend="emulated", env=env)
    if not plan["fits"]:
        return plan
    token_count = min(token_count, plan["context"] // plan["slots"])
    stats = fill_context(programs, model, token_count, *flags, steps=2, backend="emulated", env=env)
    report = json.loads((folder / "report.json").read_text())
    assert stats["first_vram_bytes"] == stats["vram_bytes"] and report["late_allocations"] == 0
    assert report["graphs"] >= plan["slots"]
    # The emulator has no rounding or graphs to pay for, so every other pool must be exact.
    assert stats["vram_bytes"] == plan["vram_bytes"] - plan["bytes"]["overhead", "vram"]
    assert plan["vram_bytes"] - stats["vram_bytes"] <= tolerance(plan["vram_bytes"])
    return plan


@pytest.mark.emulated
@pytest.mark.parametrize(
    "recipe", [Qwen35.narrow(), Gemma4.narrow(), GEMMA_PER_LAYER], ids=["qwen", "gemma", "per-layer"]
)
def test_device_memory_matches_the_plan_up_to_a_full_context(programs, tiny_models, tmp_path, recipe):
    flags = ("-c", 128, "-np", 2, "-ub", 24, "--spec-draft-n-max", 2)
    assert check_device_memory(programs, tiny_models.path(recipe, "Q8_0"), flags, 64 * MIB, 64, tmp_path)["fits"]


def random_recipe(rng: random.Random):
    shape = {"layer_count": 2, "width": rng.choice([64, 160]), "ffn_width": rng.choice([32, 96]), "head_count": 2}
    shape |= {
        "kv_head_count": rng.choice([1, 2]),
        "expert_count": rng.choice([0, 4, 24]),
        "experts_used": rng.randint(1, 4),
    }
    shape |= {"context_length": rng.choice([64, 4096, 65536]), "tied_output": rng.random() < 0.5}
    per_layer = replace(GEMMA_PER_LAYER, layer_count=4, sliding_window=rng.choice([8, 1000]))
    return rng.choice(
        [Llama(**shape), Qwen35(**shape), Gemma4(**shape), replace(per_layer, **shape | {"layer_count": 4})]
    )


def random_flags(rng: random.Random) -> list:
    choices = {
        "-c": [32, 300, 20000],
        "-np": [1, 2, 5],
        "-ub": [1, 17, 4096],
        "-ngl": [1, "all"],
        "-ctk": ["q8_0", "q4_0"],
        "-ctv": ["q8_0", "q4_0"],
        "-fit": ["off"],
        CACHE: [0, 1, 3, 100],
        "--miss": ["copy", "compute"],
        "--pin": ["64K"],
        "--prefetch": ["on", "off"],
        "--embeddings-in": ["ram", "vram"],
    }
    flags = [part for name, values in choices.items() if rng.random() < 0.35 for part in (name, rng.choice(values))]
    return flags + ["-nkvo"] * (rng.random() < 0.15)


@pytest.mark.emulated
@pytest.mark.parametrize("seed", range(24))
def test_no_plan_fits_and_then_fails_to_allocate(programs, tiny_models, tmp_path, seed):
    rng = random.Random(seed)
    model, flags = tiny_models.path(random_recipe(rng), rng.choice(["Q8_0", "MIXED"])), random_flags(rng)
    roomy = programs.plan(model, *flags, backend="emulated")
    floor = roomy["bytes"]["cuda_context", "vram"] + roomy["bytes"]["overhead", "vram"]
    # To the byte, or somewhere below.
    budget = floor + int((roomy["vram_bytes"] - floor) * rng.choice([1, rng.random(), rng.random() / 8]))
    plan = check_device_memory(programs, model, flags, budget, 20, tmp_path)
    if plan["fits"]:
        return
    remedy = plan["remedy"]["flags"].split()
    if remedy[:2] == ["-ngl", "0"]:
        fill_context(programs, model, 4, *flags, *remedy, steps=2)
    else:
        assert check_device_memory(programs, model, [*flags, *remedy], budget, 20, tmp_path)["fits"]


@pytest.mark.emulated
def test_a_budget_above_the_card_is_cut_to_what_is_free(programs, tiny_models):
    env = {"EMULATOR_VRAM_BYTES": "400M", "EMULATOR_SPILLS": "1"}
    stats = fill_context(programs, tiny_models.path(ROOMY), 2, "--vram", "8G", steps=1, backend="emulated", env=env)
    assert stats["vram_bytes"] <= 144 * MIB and "the card has only 400.0 MiB free" in stats["log"]


def test_dense_model_starts_no_daemon(programs, tiny_models):
    assert fill_context(programs, tiny_models.path(Llama(expert_count=0)), 12)["endpoint"] is None
    assert not [path for path in programs.home.rglob("*") if path.is_socket()]


def proc_figures(pid: int, name: str) -> dict[str, int]:
    rows = (line.replace(":", "").split() for line in Path(f"/proc/{pid}/{name}").read_text().splitlines())
    return {row[0]: int(row[1]) * (1024 if row[-1] == "kB" else 1) for row in rows if row[1].isdigit()}


def start_busy_client(programs, model, out: Path) -> subprocess.Popen:
    """It blocks on writing its logits to a pipe, loaded and with every expert mapped, until the pipe is read."""
    tokens = ",".join(map(str, random_tokens(200)))
    flags = ("--tokens", tokens, "--prefill", 1, "-o", out, "-ngl", 0, "-c", 256, "-ub", 32)
    client = programs.start("expert", "logits", "-m", model, *flags, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert client.stdout.read(1)
    return client


def test_clients_share_one_copy_of_the_experts_and_a_restart_reads_none(programs, tiny_models):
    model = tiny_models.path(ROOMY)
    plan = programs.plan(model, backend="cpu")
    experts, dense = plan["bytes"]["experts", "daemon"], plan["bytes"]["dense", "ram"]
    daemon = programs.start("expertd", "-m", model, stderr=subprocess.PIPE, text=True)
    assert any(line.startswith("ready") for line in daemon.stderr)

    clients = [start_busy_client(programs, model, Path("/dev/stdout")) for _ in range(2)]
    shares = [proc_figures(process.pid, "smaps_rollup") for process in (daemon, *clients)]
    assert all(share["Rss"] > experts for share in shares[1:])
    assert experts <= sum(share["Pss"] for share in shares) < 1.5 * experts

    def status() -> dict:
        return json.loads(programs.run("expert", "status", "--json", "-m", model).stdout)

    disk_bytes = status()["disk_bytes"]
    for client in clients:
        client.kill()
        client.communicate()
    restarted = start_busy_client(programs, model, Path("/dev/stdout"))
    wait_for(lambda: "1, with 1 connection\n" in programs.run("expert", "status", "-m", model).stdout)
    assert dense <= proc_figures(restarted.pid, "io")["rchar"] < dense + experts / 20
    assert status()["disk_bytes"] == disk_bytes >= experts
