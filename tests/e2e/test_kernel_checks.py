"""How bench/kernel_checks.py counts and judges. Whether the kernels meet its goals is no test."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import kernel_checks
from counting import checks
from counting.card import PROCESSOR_COUNT, Card
from counting.figures import Figure
from counting.launches import FLOAT_ARITHMETIC, INT8_MMA, WIDE_INT8_MMA, Launch, Scene, instructions, read_scene
from counting.machine_code import PROCESSORS, MachineCode, read_kernels, resident_warps
from counting.traces import lost_points
from harness.running import BenchError

SYMBOL = "_ZN12_GLOBAL__N_18multiplyILj4EEEvPj"


def kernel_of(code, spilt_bytes=0):
    listing = f"Function properties for {SYMBOL}\n  32 bytes stack frame, {spilt_bytes} bytes spill stores\n"
    listing += f" Function {SYMBOL}:\n  REG:96 STACK:32\n Function : {SYMBOL}\n"
    listing += "".join(f"  /*{16 * index:04x}*/  {line} ;  /* 0x00 */\n" for index, line in enumerate(code))
    (kernel,) = read_kernels(listing + "  ..........\n")
    return kernel


@pytest.mark.parametrize(
    ("code", "faults"),
    [
        (["CCTL.E.PF2 [R2]", "ACQBULK", "LDG.E R2, [R2.64]", "@!P0 LDG.E.EF.128 R4, [R2.64]"], []),
        (["LDG.E R2, [R2.64]", "ACQBULK", "LDG.E.EF.128 R4, [R2.64]"], ["waits_late"]),
        (["ATOMG.E.ADD.STRONG.GPU PT, R2, [R2.64], R4", "ACQBULK"], ["waits_late"]),
        (["LDGSTS.E.BYPASS.128 [R0], [R2.64]", "LDGDEPBAR"], ["waits_late"]),
        (["LDS R4, [R2]", "@P1 STL.64 [R1], R4"], ["uses_local_memory"]),
    ],
)
def test_faults_in_a_listing(code, faults):
    kernel = kernel_of(code)
    assert (kernel.symbol, kernel.registers, kernel.spills) == (SYMBOL, 96, False)
    assert [name for name in ("uses_local_memory", "waits_late") if getattr(kernel, name)] == faults


def test_a_spill_is_what_ptxas_calls_one():
    assert kernel_of(["STL [R1], R4"], spilt_bytes=4).spills


@pytest.mark.parametrize(
    ("registers", "threads", "shared_bytes", "warps"),
    [(128, 256, 0, 16), (129, 256, 0, 8), (168, 128, 0, 12), (169, 128, 0, 8), (32, 128, 49 << 10, 8),
     (32, 128, 50 << 10, 4), (32, 256, 0, 48), (32, 32, 0, 16)],
)  # fmt: skip
def test_an_sm_holds_as_many_warps_as_its_scarcest_resource_allows(registers, threads, shared_bytes, warps):
    assert resident_warps(PROCESSORS[86], registers, threads, shared_bytes) == warps


def test_instructions_are_counted_by_kind_and_the_free_ones_left_out():
    narrow, wide = (f"mma.sync.aligned.m16n8k{k}.row.col.s32.s8.s8.s32" for k in (16, 32))
    free = {"mov.b32": 1, "ld.param.u64": 1, "cvta.to.global.u64": 1, "cvt.u64.u32": 1, "neg.f32": 1}
    floats = {"fma.rn.f32": 1, "add.f32": 2, "mul.rn.ftz.f32": 4}
    others = {"ld.shared.f32": 10, "add.s32": 10, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": 10}
    launches = [Launch("k", opcodes=free | floats | others | {narrow: 100, wide: 200})] * 2
    assert instructions(launches) == 2 * 337
    assert [instructions(launches, kind) for kind in (FLOAT_ARITHMETIC, INT8_MMA, WIDE_INT8_MMA)] == [14, 600, 400]


def test_a_scene_drops_its_set_up_and_finds_launches_by_what_they_read():
    facts = {"set_up_launches": 1, "multiply_adds": 0, "memory": {"kv": [256, 64], "state": [512, 8]}}
    moved = {"set-up": {"256": [9, 9, 9]}, "store": {"256": [0, 4, 0]}, "attend": {"256": [64, 0, 0], "768": [1, 1, 1]}}
    journal = "\n".join(json.dumps({"name": name, "memory": memory}) for name, memory in moved.items())
    scene = read_scene(json.dumps(facts), journal)
    assert (scene.loaded("kv"), scene.stored("kv"), [one.name for one in scene.readers("kv")]) == (64, 4, ["attend"])
    with pytest.raises(BenchError, match="no launch read"):
        scene.readers("state")


@pytest.mark.parametrize(("number", "narrow_bytes", "faults"), [(86, 0, [0, 0, 0]), (120, 2, [0, 1, 0, 1])])
def test_one_narrow_load_is_a_fault_and_a_wait_is_asked_only_of_cards_that_start_early(number, narrow_bytes, faults):
    launch = Launch("multiply", SYMBOL, memory={"256": [64, 0, narrow_bytes]})
    scene = Scene([launch], 0, {name: [256, 64] for name in ("weights", "kv", "state")})
    code = SimpleNamespace(card=number, all_kernels=lambda: [kernel_of(["LDG.E.128 R4, [R2.64]"])])
    figures = checks.machine_code(SimpleNamespace(code=code, play=lambda *_, **__: scene))
    assert [figure.value for figure in figures] == faults


def test_launches_are_told_apart_by_the_kind_of_layer():
    def decode(layer_count, tokens, _):
        count = 4 + (8 + (tokens > 1)) * layer_count + 3 * (layer_count // 4)
        return {"launches_per_token": count / tokens}

    figures = list(checks.launches(SimpleNamespace(decode=decode)))
    assert [figure.value for figure in figures] == [8, 11, 4 + 30 * 8 + 10 * 11, 9, 12, 9, 12, 1]


def test_a_trace_loses_as_much_as_its_worst_cell():
    table = "| LRU | 1.0 (9.0) |\n| Every miss admitted | 60.9 (8.0) |\n| Admitted by a margin | 55.7 (1.5) |\n"
    assert lost_points(table, (60.0, 56.1)) == 0.4
    with pytest.raises(BenchError, match="cannot be read"):
        lost_points(table, (60.0,))


def failing(_):
    raise BenchError("it did not run")


@pytest.mark.parametrize(
    ("names", "status", "rows"),
    [
        (["good"], 0, ["| 3 | at most 3 | met |", "| 0.50 |  |  |"]),
        (["low", "good"], 1, ["| 169.99 | at least 170 | missed |", "| met |"]),
        (["high"], 1, ["| 2 | 1 | missed |"]),
        (["broken", "good"], 1, ["| it did not run | not counted |  | missed |", "| met |"]),
    ],
)
def test_a_miss_gives_status_1_and_stops_no_other_check(monkeypatch, capsys, names, status, rows):
    stand_ins = {
        "good": lambda _: [Figure("a", 3, most=3), Figure("b", 0.5)],
        "low": lambda _: [Figure("c", 169.99, least=170)],
        "high": lambda _: [Figure("d", 2, 1, 1)],
        "broken": failing,
    }
    monkeypatch.setattr(kernel_checks, "CHECKS", stand_ins)
    monkeypatch.setattr(sys, "argv", ["kernel_checks", *names])
    assert kernel_checks.main() == status
    output = capsys.readouterr().out
    assert [row for row in rows if row not in output] == []


@pytest.fixture
def card(programs, monkeypatch, tmp_path):
    for name, value in programs.environment.items():
        monkeypatch.setenv(name, value)
    return Card(programs.build / "bin", MachineCode(programs.build / "ptx/86", 86, tmp_path, tmp_path), tmp_path)


@pytest.mark.emulated
def test_the_journal_has_a_scenes_bytes_and_its_whole_grid_when_few_blocks_run(card):
    if not card.code.ptx.is_dir():
        pytest.skip("this build has no CUDA toolkit")
    product = "product --format F32 --rows 256 --width 64"
    whole, part = card.play(product), card.play(product, most_blocks=1)
    assert whole.loaded("weights") >= whole.size("weights") == 4 * whole.multiply_adds > part.loaded("weights") > 0
    assert [launch.blocks for launch in whole.launches] == [launch.blocks for launch in part.launches]
    assert instructions(whole.launches) > instructions(part.launches) > 0

    for scene in ("experts", "layer-products --prompt --tokens 17", "attention --format F16", "deltanet", "route"):
        assert instructions(card.play(scene, most_blocks=0).launches) == 0
    with pytest.raises(BenchError, match="cannot make 9 jobs"):
        card.play("experts --jobs 9")


@pytest.mark.emulated
@pytest.mark.parametrize(("number", "resident_blocks"), [(75, 1), (86, 2)])
def test_a_steps_attention_has_the_blocks_that_the_cards_shared_memory_holds(card, programs, number, resident_blocks):
    card = replace(card, code=replace(card.code, ptx=programs.build / f"ptx/{number}", card=number))
    if not card.code.ptx.is_dir():
        pytest.skip(f"this build has no PTX for sm_{number}")
    splits, _ = card.play("attention --format F16 --depth 8191", most_blocks=0).launches
    assert splits.blocks == resident_blocks * PROCESSOR_COUNT


@pytest.mark.emulated
def test_the_tiny_model_decodes_in_graphs_and_copies_its_misses(card):
    report = card.decode(1, 1, checks.FEW_CACHED, steps=4)
    assert report["stats"]["uses_graphs"] and report["stats"]["copied"] and report["launches_per_token"] > 4
