"""`expert check` passes on a sound machine, fails on each planted fault, and reports nothing private."""

import getpass
import json
import os
import shutil
import socket
from subprocess import PIPE

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, quants

from support.model_files import write_gguf
from support.tiny_gemma import GEMMA_MOE
from support.tiny_models import Llama, Qwen35

MOE = Qwen35.narrow(layer_count=2, expert_count=16, experts_used=3)
PLACEMENTS = [
    "copied_experts_give_the_same_bits",
    "computed_experts_give_the_same_bits",
    "host_steps_with_nothing_pinned_give_the_same_bits",
]


def check(programs, *flags, program="expert-emulated", **env):
    """The report, with "failed": {name: detail} and "details" for all checks."""
    result = programs.run(program, "check", "--json", "-t", 2, *flags, env=env, check=False)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    details = {item["name"]: item["detail"] for item in report["checks"]}
    failed = {item["name"]: item["detail"] for item in report["checks"] if not item["passed"]}
    assert len(details) == len(report["checks"]) and all(failed.values())
    assert report["passed"] == (not failed) and result.returncode == bool(failed), result.stderr
    return report | {"failed": failed, "details": details}


@pytest.mark.emulated
def test_a_sound_card_and_model_pass(programs, tiny_models):
    report = check(programs, "--quick", "-m", tiny_models.path(MOE, "Q8_0"))
    assert report["failed"] == {} and "timings" not in report
    assert (report["device"], report["is_gpu"], report["early_starts"]) == ("Emulated GPU", True, True)
    assert {"attention", "experts", "experts, CPU", "graphs", "mailbox", "pinning", "start-up"} <= {
        item["group"] for item in report["checks"]
    }
    copied, computed, stepped = (report["details"][name] for name in PLACEMENTS)
    assert copied.endswith(", 0 computed") and stepped.endswith(", 0 computed") and " 0 copied" not in copied + stepped
    assert "0 hits, 0 copied" in computed and not computed.endswith(" 0 computed")
    assert "apart" in report["details"]["its_logits_agree_with_the_cpus"]


@pytest.mark.card
def test_the_card_passes(programs, tiny_models):
    report = check(programs, "-m", tiny_models.path(MOE, "Q8_0"), program="expert")
    assert report["is_gpu"] and report["failed"] == {}


def test_with_no_card_the_cpu_is_checked_and_timed(programs):
    report = check(programs, EMULATOR_NO_DEVICE="1")
    assert report["passed"] and report["device"].startswith("CPU") and "no CUDA card" in report["no_card"]
    assert len(report["checks"]) > 45 and report["ceilings"]["ram_bytes_per_second"] > 0
    timings = {(item["kernel"], item["tokens"]): item for item in report["timings"]}
    assert {tokens for kernel, tokens in timings if kernel == "experts"} == {1, 4, 16, 512}
    assert all((item["ns"] is None) == bool(item["skipped"]) for item in timings.values())
    # As in the model's file: 8 experts of 1,769,472 bytes, and its output matrix in Q6_K.
    one = timings["experts", 1]
    assert one["bytes"] == 8 * 1769472 and timings["logits", 1]["bytes"] == 2048 * 248320 // 256 * 210
    assert one["floor_ns"] == pytest.approx(1e9 * one["bytes"] / report["ceilings"]["device_bytes_per_second"], 1e-4)
    assert timings["shared expert, down", 1]["ns"] > 0


# A variable and its value; the groups to run; a check that must fail, and a later one that must still pass.
FAULTS = [
    (
        "FAULT",
        "dp4a",
        "products,graphs",
        "multiply_is_exact_in_every_format_and_width",
        "a_wait_spoils_a_capture_but_not_the_next",
    ),
    ("FAULT", "mma", "start-up,graphs", "the_start_up_checks_pass", "kernels_run_in_order"),
    (
        "FAULT",
        "mapping",
        "pinning,graphs",
        "a_kernel_reads_shared_pages_that_are_pinned_in_place",
        "kernels_run_in_order",
    ),
    (
        "FAULT",
        "graphs",
        "graphs",
        "a_graph_keeps_the_orderings_of_its_queues",
        "a_refused_launch_is_reported_once_by_name",
    ),
    ("FAULT", "large-graphs", "graphs", "a_graph_as_long_as_a_models_step_runs_whole", "kernels_run_in_order"),
    ("FAULT", "early", "graphs", "kernels_that_start_early_run_in_order", "kernels_run_in_order"),
    ("MAILBOX", "dead", "mailbox", "a_computed_miss_goes_through_the_mailbox", "nothing_is_awaited_without_a_request"),
]


@pytest.mark.emulated
@pytest.mark.sanitized
@pytest.mark.parametrize(("variable", "fault", "only", "failing", "passing"), FAULTS, ids=[row[1] for row in FAULTS])
def test_a_faulty_card_fails_and_the_checks_go_on(programs, variable, fault, only, failing, passing):
    report = check(programs, "--only", only, **{f"EMULATOR_{variable}": fault})
    assert failing in report["failed"]
    assert passing in report["details"] and passing not in report["failed"]


@pytest.mark.emulated
def test_a_lost_card_ends_its_checks_and_the_cpu_goes_on(programs, tiny_models, tmp_path):
    arguments = ["check", "--json", "--only", "products,attention,mailbox,model", "-m", tiny_models.path(MOE, "Q8_0")]
    env = {"EMULATOR_LOSS_FILE": str(tmp_path / "lost")}
    process = programs.start("expert-emulated", *arguments, env=env, stdout=PIPE, stderr=PIPE, text=True)
    assert process.stderr.readline() == "checking products\n"
    (tmp_path / "lost").touch()
    passed = {item["name"]: item["passed"] for item in json.loads(process.communicate()[0])["checks"]}
    assert process.returncode == 1 and not passed["the_card_still_answers"] and list(passed.values()).count(False) <= 2
    assert passed["the_model_runs_on_the_cpu"] and "the_model_runs_on_the_card" not in passed


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--only", "Attention, atention"], "'atention' is not one of elementwise, "),
        (["--only", ""], "'' is not one of"),
        (["--only", "model"], "model needs -m"),
        (["--only", "speed", "--quick"], "--quick leaves speed out"),
    ],
)
def test_a_choice_of_groups_that_cannot_be_obeyed_is_refused(programs, flags, complaint):
    result = programs.run("expert", "check", *flags, check=False)
    assert (result.returncode, result.stdout) == (2, "") and result.stderr.startswith(f"--only: {complaint}")


def test_a_group_that_needs_a_card_fails_without_one(programs):
    assert list(check(programs, "--only", "graphs", EMULATOR_NO_DEVICE="1")["failed"]) == ["the_card_opens"]


@pytest.mark.parametrize(("variable", "value", "cause"), [("DRIVER", "12040", "driver"), ("CARD", "52", "sm_52")])
def test_a_card_that_cannot_be_used_is_a_failure(programs, variable, value, cause):
    report = check(programs, "--only", "chains", **{f"EMULATOR_{variable}": value})
    assert list(report["failed"]) == ["the_card_opens"] and cause in report["failed"]["the_card_opens"]
    assert report["device"].startswith("CPU") and {c["group"] for c in report["checks"]} == {"card", "chains"}


@pytest.mark.emulated
@pytest.mark.parametrize(("skew", "failing"), [("card", "its_logits_agree_with_the_cpus"), ("computed", PLACEMENTS[1])])
def test_wrong_logits_fail(programs, tiny_models, skew, failing):
    report = check(programs, "--only", "model", "-m", tiny_models.path(MOE, "Q8_0"), program="expert-skewed", SKEW=skew)
    assert list(report["failed"]) == [failing]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("fault", "lacking"),
    [("large-graphs", "graphs"), ("mapping", "pinned memory"), ("early", "early starts"), ("mma", "a fast kernel")],
)
def test_a_model_that_runs_only_by_a_fallback_fails(programs, tiny_models, fault, lacking):
    failed = check(programs, "--only", "model", "-m", tiny_models.path(MOE, "Q8_0"), EMULATOR_FAULT=fault)["failed"]
    assert list(failed) == ["it_needs_no_fallback"] and failed["it_needs_no_fallback"].endswith(lacking)


@pytest.mark.emulated
def test_a_sound_card_passes_where_launches_block(programs):
    assert check(programs, "--only", "mailbox", EMULATOR_BLOCKING="1")["failed"] == {}


@pytest.mark.sanitized
def test_a_nan_in_a_model_is_named_with_its_expert(programs, tmp_path):
    weights = GEMMA_MOE.narrow(expert_count=4).build()
    weights.tensors["blk.1.ffn_down_exps.weight"][2, 5, 7] = np.nan
    weights.tensors["blk.0.attn_norm.weight"][-1] = np.inf
    write_gguf(weights, tmp_path / "model.gguf", "F16")
    failed = check(programs, "--only", "model", "-ngl", 0, "-m", tmp_path / "model.gguf")["failed"]
    assert list(failed) == ["every_tensor_is_finite", "the_model_runs_on_the_cpu"]
    assert "blk.0.attn_norm.weight (row 0), blk.1.ffn_down_exps.weight (expert 2, row 5);" in failed[next(iter(failed))]


def blocks_with_a_bad_scale(kind, random):
    """Finite blocks, and the same with one that the gguf package decodes to a value that is not."""
    elements, size = GGML_QUANT_SIZES[kind]
    pool = random.integers(0, 256, (2000, size), np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(quants.dequantize(pool, kind)).all(axis=1)
    good = pool[is_finite][: 3 * 512 // elements].copy()
    bad = good.copy()
    bad[2 * 512 // elements + 1] = pool[~is_finite][0]
    return good.reshape(3, -1), bad.reshape(3, -1)


@pytest.mark.parametrize(
    "names",
    [
        "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1",
        "Q2_K Q3_K Q4_K Q5_K Q6_K MXFP4 IQ4_NL IQ4_XS",
        "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S",
    ],
    ids=["plain", "k", "codebook"],
)
def test_just_the_tensors_that_the_gguf_package_finds_not_finite_are_named(programs, tmp_path, names):
    random = np.random.default_rng(5)
    writer = GGUFWriter(tmp_path / "blocks.gguf", "llama")
    for name in names.split():
        kind = GGMLQuantizationType[name]
        for label, blocks in zip(("good", "bad"), blocks_with_a_bad_scale(kind, random), strict=True):
            writer.add_tensor(f"{label}.{name}", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    detail = check(programs, "--only", "model", "-ngl", 0, "-m", tmp_path / "blocks.gguf")["failed"][
        "every_tensor_is_finite"
    ]
    assert ", ".join(f"bad.{name} (row 2)" for name in sorted(names.split())) + ";" in detail
    assert "good." not in detail


@pytest.mark.parametrize("damage", ["missing", "refused"])
def test_the_report_holds_no_path_or_name(programs, tiny_models, tmp_path, damage):
    path = tmp_path / "secret folder" / "secret name.gguf"
    path.parent.mkdir()
    if damage == "refused":
        shutil.copy(tiny_models.path(Llama(), "Q8_0"), path)
        path.write_bytes(path.read_bytes().replace(b"blk.1.attn_q", b"blk.1.attn_x"))
    result = programs.run("expert", "check", "--only", "model", "-ngl", 0, "-m", os.path.relpath(path), check=False)
    assert result.returncode == 1 and "\n1 of " in result.stdout and result.stdout.endswith("checks FAILED.\n")
    assert ("No such file" if damage == "missing" else "blk.1.attn_q.weight is missing") in result.stdout
    assert "secret" not in result.stdout and "/" not in result.stdout
    assert not {getpass.getuser(), socket.gethostname()} & set(result.stdout.split())


@pytest.mark.emulated
def test_the_start_up_check_leaves_out_what_the_model_lacks(programs, tiny_models):
    """A fault in tensor cores shows in each fast kernel that the model has, at its own head width."""

    def notices(recipe, *flags, block_format="Q8_0"):
        arguments = ["plan", "-m", tiny_models.path(recipe, block_format), *flags]
        log = programs.run("expert-emulated", *arguments, env={"EMULATOR_FAULT": "mma"}).stderr
        return [line for line in log.splitlines() if "the plain kernel takes its place" in line]

    products, decode, prompt = notices(Qwen35.narrow(head_size=96), "-ctk", "q8_0")
    assert "multiply" in products and "heads of 96, a step of" in decode and "heads of 96, a prompt of" in prompt
    assert len(notices(Llama.narrow(), block_format="F16")) == 2  # no quantised matrix
