"""bench/compare on a tiny model. For the GPU's rows we run in the emulator, and llama.cpp on the CPU."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import pytest

from comparison import __main__ as program
from comparison import llama, runs, session
from comparison.models import Model
from comparison.table import ROWS, Metric
from harness.running import BenchError
from support.server import wait_for
from support.tiny_models import Llama, Qwen35

ROW = {row.name: row for row in ROWS}


@pytest.fixture
def compare(programs, oracle, tiny_models, monkeypatch, tmp_path):
    """Gives the exit status, and the rows by name."""
    card = {"CUDA_VISIBLE_DEVICES": "", "EMULATOR_VRAM_BYTES": "64M", "LLAMA_ARG_FIT_TARGET": "0"}
    for name, value in (programs.environment | card).items():
        monkeypatch.setenv(name, value)

    def run(*flags, build=programs.build, model=None):
        folders = ["--llama-cpp", Path(os.environ["LLAMA_CPP_PREFIX"], "bin"), "--build", build, "--twins", tmp_path]
        work = ["-m", model or tiny_models.path(Llama(), "Q8_0"), "-t", 1, "-p", 4, "-n", 2]
        monkeypatch.setattr(sys, "argv", list(map(str, ["compare", *folders, *work, "-o", tmp_path, *flags])))
        status, results = program.main(), tmp_path / "results.json"
        return status, {row["name"]: row for row in json.loads(results.read_text())["rows"]} if results.exists() else {}

    return run


def test_with_no_gpu_the_cpu_rows_are_measured_and_the_others_marked(compare, tmp_path, capsys):
    status, rows = compare()
    assert status == 0 and list(rows) == list(ROW)
    assert {row["reason"] for name, row in rows.items() if name[0] != "C"} == {"no GPU"}
    assert rows["C3"]["reason"] == "no draft head"
    for row, key in ((rows["C1"], "decode_tps"), (rows["C2"], "prefill_tps")):
        ours, theirs = row["ours"]["samples"], row["baseline"]["samples"]
        assert len(ours) == len(theirs) == 3 and row["verdict"] == "no goal"
        assert row["ratio"] == median(one[key] for one in ours) / median(one["avg_ts"] for one in theirs)
    assert (theirs[0]["n_prompt"], rows["C1"]["baseline"]["samples"][0]["n_depth"]) == (4, 4)

    output = capsys.readouterr()
    assert output.out == (tmp_path / "results.md").read_text() and f"| {rows['C1']['ratio']:.2f} |" in output.out
    turns = [line.split()[2] for line in output.err.splitlines() if line.startswith("round")]
    assert turns == ["expert", "llama-bench", "llama-bench"] * 3
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.emulated
def test_both_engines_take_the_command_lines_of_each_kind_of_gpu_row(compare, programs, monkeypatch):
    (programs.home / "bin").mkdir()
    for name, built in (("expert", "expert-emulated"), ("expertd", "expertd")):
        (programs.home / "bin" / name).symlink_to(programs.build / "bin" / built)
    small = [replace(row, work=replace(row.work, vram="60M", follow_up_tokens=2)) for row in ROWS]
    monkeypatch.setattr(program, "ROWS", small)
    monkeypatch.setattr(program, "SHORT_UBATCH_SIZES", (512,))
    monkeypatch.setattr(session, "has_cuda", lambda _: True)
    monkeypatch.setattr(runs, "pynvml", fake_driver([0]))

    status, rows = compare("--short", "--rows", "D6", "P3", "S1", "F2", build=programs.home)
    assert status == 0, rows
    batch = rows["D6"]["baseline"]["samples"][0]
    assert (batch["pl"], batch["pp"], batch["tg"], rows["D6"]["ours"]["samples"][0]["sequences"]) == (4, 4, 2, 4)
    assert rows["P3"]["baseline"]["samples"][0]["n_depth"] == 6
    assert rows["S1"]["ratio"] == pytest.approx(rows["S1"]["baseline"]["value"] / rows["S1"]["ours"]["value"])
    assert [rows["F2"][side]["settings"][-4:] for side in ("ours", "baseline")] == ["auto", " off"]


def test_a_row_with_a_head_runs_it_only_on_our_side(compare, tiny_models):
    model = tiny_models.path(Qwen35.narrow(layer_count=2, has_head=True), "Q8_0")
    status, rows = compare("--rows", "C3", "--rounds", 1, "-n", 8, model=model)
    (sample,) = rows["C3"]["ours"]["samples"]
    assert status == 0 and sample["draft_acceptance"] == 0.8 and sample["draft_n"] > 0
    assert not any("draft" in word for word in rows["C3"]["baseline"]["command"] if word.startswith("-"))


def test_a_failure_is_named_and_gives_status_1(compare, tiny_models, tmp_path, capsys):
    whole = tiny_models.path(Llama(), "Q8_0").read_bytes()
    (tmp_path / "text.gguf").write_text("not a model")
    assert compare(model=tmp_path / "text.gguf") == (1, {}) and "cannot read" in capsys.readouterr().err

    (tmp_path / "odd.gguf").write_bytes(whole.replace(b"attn_norm", b"attn_nrom"))
    status, rows = compare("--rows", "C1", model=tmp_path / "odd.gguf")
    assert (status, rows["C1"]["verdict"]) == (1, "unmeasured") and "attn_norm" in rows["C1"]["reason"]


def fake_driver(used):
    return SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(used),
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetMemoryInfo=lambda index: SimpleNamespace(used=used[index]),
    )


def test_a_peak_is_the_rise_over_what_was_in_use(monkeypatch):
    used, sample = [100, 7], {}
    driver, readings = fake_driver(used), []

    def read(index):
        readings.append((index, used[index]))
        return SimpleNamespace(used=readings[-1][1])

    driver.nvmlDeviceGetMemoryInfo = read
    monkeypatch.setattr(runs, "pynvml", driver)
    with runs.watching_vram(sample):
        for used[1] in (57, 17):
            wait_for(lambda: (1, used[1]) in readings)
    assert sample == {runs.PEAK: 50}


@pytest.mark.parametrize(
    ("name", "limit", "layer_bytes", "expected"),
    [
        ("D2", 3050, 100, (23, 512)),  # the last 100 appear only in the whole run
        ("D2", 3050, 60, (23, 512)),
        ("D2", 3050, 130, (23, 512)),
        ("P1", 3050, 100, (25, 1024)),
        ("D2", 9999, 100, (6, 256)),  # the card fills up first
        ("D2", 500, 100, (40, 256)),
    ],
)
def test_llama_cpp_gets_its_best_setting_within_our_peak(monkeypatch, name, limit, layer_bytes, expected):
    def on_a_card(run):
        flags = dict(zip(run.arguments, run.arguments[1:], strict=False))
        layers, ubatch = flags.get("--n-cpu-moe", 0), flags["-ub"]
        peak = 1100 + 100 * (40 - layers) + ubatch // 4 + 100 * (flags["-npp"] == 64000)
        if peak > 4700:
            raise BenchError("out of memory")
        return {runs.PEAK: peak, Metric.PROMPT: -abs(ubatch - 1024)}

    monkeypatch.setattr(llama, "measure", on_a_card)
    monkeypatch.setattr(llama, "usage_of", lambda _: "")
    test = llama.LlamaTest(Path(), 1, Model(Path(), True, 40, 256, 1 << 18), ROW[name].work, ROW[name].metric)
    assert llama.Tuner(limit, layer_bytes, llama.UBATCH_SIZES).best(test) == llama.Setting(*expected)


def test_a_goal_is_judged_against_the_best_baseline():
    def side(*speeds):
        return session.Side(None, [{Metric.DECODE: speed} for speed in speeds])

    assert session.judge(ROW["M1"], side(1, 97, 999), [side(50), side(100)], {}).verdict == "met"
    assert session.judge(ROW["M1"], side(1, 96, 999), [side(50), side(100)], {}).verdict == "missed"


def test_a_run_that_loses_its_result_at_exit_is_repeated(tmp_path):
    def forgetful(silent_runs):
        counter = tmp_path / f"runs-{silent_runs}"
        script = f"""echo >> {counter}; [ $(wc -l < {counter}) -le {silent_runs} ] || echo '{{"speed_tg": 5}}'"""
        return runs.Run(Path("/bin/sh"), ("-c", script), "")

    assert runs.measure(forgetful(runs.MOST_ATTEMPTS - 1))["speed_tg"] == 5
    with pytest.raises(runs.NoResultError, match="printed no result"):
        runs.measure(forgetful(runs.MOST_ATTEMPTS))
