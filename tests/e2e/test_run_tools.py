"""The benchmarks that take runs of tokens, on a tiny model: bench/compare_perplexity.py and run_cost."""

import json
import os
import sys
from array import array
from pathlib import Path

import numpy as np
import pytest

import compare_perplexity
from support.tiny_models import Llama, Qwen35, random_tokens


def test_scoring_in_runs_gives_the_perplexity_of_single_steps(programs, tiny_models):
    model, context = tiny_models.path(Qwen35(), "Q8_0"), 44
    chunks, losses = [random_tokens(context, seed) for seed in (1, 2)], []
    for chunk in chunks:
        rows = programs.logits(model, chunk[:-1], context // 2 + 1, "-t", 1).astype(np.float64)
        losses += [np.log(np.exp(row).sum()) - row[id] for row, id in zip(rows, chunk[context // 2 + 1 :], strict=True)]

    def score(ids, **options):
        flags = ("-m", model, "-t", 1, "-c", context)
        return programs.run("score_chunks", *flags, stdin=array("I", ids).tobytes(), **options)

    expected = {"scored_tokens": len(losses), "perplexity": pytest.approx(np.exp(np.mean(losses)), rel=1e-6)}
    assert json.loads(score(chunks[0] + chunks[1]).stdout) == expected
    assert "whole chunks" in score([*chunks[0], 1], check=False).stderr
    assert "past the vocabulary" in score([1 << 20] * context, check=False).stderr


def test_llama_cpps_perplexity_is_saved_by_file_and_text_and_a_gap_fails(
    programs, oracle, tiny_models, monkeypatch, tmp_path, capsys
):
    for name, value in programs.environment.items():
        monkeypatch.setenv(name, value)
    text, saved = tmp_path / "text", tmp_path / "saved"
    text.write_text("The quick brown fox jumps over the lazy dog, and then it sleeps. " * 40)

    def compare(*flags):
        work = [tiny_models.path(Llama()), "-f", text, "-t", 1, "-c", 64, "--tokens", 63]
        arguments = [*work, "--build", programs.build, "--saved", saved, *flags]
        monkeypatch.setattr(sys, "argv", ["compare_perplexity", *map(str, arguments)])
        return compare_perplexity.main(), "".join(capsys.readouterr())

    status, output = compare("--llama-cpp", Path(os.environ["LLAMA_CPP_PREFIX"], "bin"))
    assert status == 0 and "93 scored tokens" in output, output
    assert compare() == (0, output)

    (result,) = saved.iterdir()
    result.write_text(str(1.03 * float(result.read_text())))
    status, output = compare()
    assert status == 1 and "missed" in output
    text.write_text(text.read_text().replace("fox", "cat"))
    status, output = compare()
    assert status == 1 and "give --llama-cpp" in output


def test_the_cost_of_a_run_is_judged_by_its_ratio(programs, tiny_models):
    result = programs.run("run_cost", "-m", tiny_models.path(Qwen35(), "Q8_0"), "-t", 1, "-p", 8, "-r", 2, check=False)
    single, run, ratio = map(float, result.stdout.splitlines()[-1].split("|")[1:4])
    assert ratio == pytest.approx(run / single, rel=0.05, abs=0.01)
    assert result.returncode == (ratio > 1.6) or ratio == 1.6
