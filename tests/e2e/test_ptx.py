"""The emulator's second mode, which runs the PTX that nvcc emits. CTest runs the op tests on it."""

import json
import os
import shlex
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from support.placement import CACHE, MODELS, Trial
from support.tiny_models import Llama, random_tokens

pytestmark = pytest.mark.emulated

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def ptx(programs) -> Path:
    folder = programs.build / "ptx"
    if not (folder / "86").is_dir():
        pytest.skip("this build has no CUDA toolkit")
    return folder


def newest(ptx: Path) -> str:
    return str(max(ptx.iterdir(), key=lambda folder: int(folder.name)))


def compile_command(build: Path, source: Path) -> tuple[list[str], str]:
    """With the folder that it runs in."""
    entries = json.loads((build / "compile_commands.json").read_text())
    (entry,) = (e for e in entries if Path(e["file"]).resolve() == source.resolve() and "compute_86" in e["command"]
                and "-ptx" in e["command"])  # fmt: skip
    return shlex.split(entry["command"]), entry["directory"]


PLANTED = {
    "swapped ldmatrix operands": ("x4.shared.b16 {%0, %1, %2, %3}", "x4.shared.b16 {%0, %2, %1, %3}"),
    "no wait for cp.async": ('"cp.async.wait_all;"', '""'),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_fault_planted_in_the_inline_ptx_fails_the_op_tests(programs, ptx, tmp_path, fault):
    right, wrong = PLANTED[fault]
    intrinsics = (REPOSITORY / "kernels/cuda/intrinsics.cuh").read_text()
    assert right in intrinsics
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda/intrinsics.cuh").write_text(intrinsics.replace(right, wrong))

    folder = shutil.copytree(ptx / "86", tmp_path / "86")
    op_tests = partial(
        programs.run, "test_ops_emulated", "attention_takes_a_long_ubatch*", env={"EMULATOR_PTX": str(folder)}
    )
    op_tests()

    (nvcc, *flags), directory = compile_command(programs.build, REPOSITORY / "kernels/cuda/attention_mma.cu")
    flags[flags.index("-o") + 1] = str(folder / "attention_mma.ptx")
    subprocess.run([nvcc, f"-I{tmp_path}", *flags], cwd=directory, check=True)
    result = op_tests(check=False)
    assert result.returncode == 1 and "FAILED" in result.stderr


def test_the_tensor_cores_layouts_are_those_of_cute(programs, ptx, tmp_path):
    headers = Path(os.environ.get("CUTLASS_PREFIX", ""), "cutlass_library/source/include")
    if not headers.is_dir():
        pytest.skip("CUTLASS_PREFIX does not name an installed nvidia-cutlass")
    nvcc = compile_command(programs.build, REPOSITORY / "kernels/cuda/coverage.cu")[0][0]
    source, includes = REPOSITORY / "tests/support/cute_layouts.cpp", (f"-I{headers}", f"-I{REPOSITORY / 'tests'}")
    subprocess.run(
        [nvcc, "-std=c++17", "-w", "--cudart", "none", *includes, source, "-o", tmp_path / "compare"], check=True
    )
    result = subprocess.run([tmp_path / "compare"], capture_output=True, text=True)
    assert result.returncode == 0 and int(result.stdout) > 16384, result.stdout


@pytest.mark.parametrize("name", ["qwen35moe", "qwen4exp"])
def test_placement_changes_no_bit_on_the_newest_ptx(programs, tiny_models, ptx, name):
    run = Trial(programs, tiny_models.path(*MODELS[name]), "emulated")
    assert run(EMULATOR_PTX=newest(ptx))["uses_graphs"]
    stats = run(CACHE, 2, "--miss", "copy", "--prefetch", "on", EMULATOR_PTX=newest(ptx), EMULATOR_SEED="2")
    assert stats["hits"] and stats["copied"] and stats["guesses_used"] and "notice: the" not in stats["log"]
    late = run(CACHE, 2, "--miss", "compute", "--step", "graph", EMULATOR_PTX=newest(ptx), EMULATOR_MAILBOX="flaky")
    assert late["computed"] and late["resumed_steps"]


def counted_run(programs, model, token_count, tmp_path, *flags, **env) -> tuple[bytes, dict[str, dict]]:
    env |= {"EMULATOR_REPORT": str(tmp_path / "report.json")}
    logits = programs.logits(model, random_tokens(token_count), token_count - 1, *flags, backend="emulated", env=env)
    kernels = json.loads((tmp_path / "report.json").read_text())["kernels"]
    return logits.tobytes(), {kernel["name"]: kernel for kernel in kernels}


def test_the_report_has_each_kernels_counts(programs, tiny_models, ptx, tmp_path):
    model = tiny_models.path(*MODELS["qwen35moe"])
    short, longer = (counted_run(programs, model, n, tmp_path, EMULATOR_PTX=str(ptx / "86"))[1] for n in (20, 80))
    for kernel in longer.values():
        assert kernel["instructions"] == sum(kernel["opcodes"].values()) >= kernel["longest_launch"] > 0
        assert 0 < kernel["statements_reached"] <= kernel["statements"]
    for count in ("instructions", "loaded_sectors", "stored_sectors"):
        assert longer["project_job"][count] > short["project_job"][count] > 0
    assert longer["project_job"]["opcodes"]["mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32"] > 0
    assert any(kernel["bank_conflicts"] for kernel in longer.values())


# Without tensor cores, as the slowest cards are. At this clock its prompt's attention takes longer than the watchdog.
WIDE_HEADS = replace(
    Llama(), layer_count=1, width=256, ffn_width=32, head_count=2, kv_head_count=1, context_length=2048
)
SLOW_CLOCK_KHZ, WATCHDOG_MS = 400, 2000


def test_no_launch_outlasts_a_displays_watchdog(programs, tiny_models, ptx, tmp_path):
    model, card = tiny_models.path(WIDE_HEADS, "Q8_0"), {"EMULATOR_PTX": str(ptx / "86"), "EMULATOR_FAULT": "mma"}
    expected, whole = counted_run(programs, model, 700, tmp_path, **card)
    assert whole["attend_prefill"]["longest_launch"] > WATCHDOG_MS * SLOW_CLOCK_KHZ * 4

    card |= {"EMULATOR_CLOCK_KHZ": str(SLOW_CLOCK_KHZ), "EMULATOR_WATCHDOG_MS": str(WATCHDOG_MS)}
    assert counted_run(programs, model, 700, tmp_path, **card)[0] == expected


def test_a_launch_that_times_out_ends_the_run_with_advice(programs, tiny_models, ptx):
    card = {"EMULATOR_PTX": str(ptx / "86"), "EMULATOR_CLOCK_KHZ": "1", "EMULATOR_WATCHDOG_MS": "100"}
    result = programs.run("expert-emulated", "run", "-m", tiny_models.path(Llama()), "-p", "a", env=card, check=False)
    assert result.returncode == 1 and "timed out" in result.stderr and "--step host" in result.stderr


@pytest.mark.real_model
def test_the_trained_model_agrees_with_llama_cpp_and_the_cpu_on_the_newest_ptx(
    oracle, programs, ptx, granite, granite_f32
):
    tokens, prefill = oracle.tokenize(granite, "The capital of France is Paris.\n"), 5
    card = {"EMULATOR_PTX": newest(ptx), "EMULATOR_VRAM_BYTES": "2G"}
    logits, stats = programs.logits_and_stats(
        granite, tokens, prefill, "-c", 256, CACHE, 8, backend="emulated", env=card
    )
    assert stats["uses_graphs"] and stats["hits"] and stats["copied"] + stats["computed"]
    expected = oracle.expect(granite, granite_f32, tokens, prefill)
    expected.check(logits)
    replace(expected, logits=programs.logits(granite, tokens, prefill, "-c", 256)).check(logits)
