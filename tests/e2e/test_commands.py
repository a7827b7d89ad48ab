"""`expert tokenize`, `bench` and `status`, and what `logits` refuses."""

import json
import subprocess

import pytest

from support.model_files import write_gguf
from support.tiny_models import Llama, Qwen35
from support.tiny_vocabulary import VOCABULARY_SIZE

TEXTS = [
    "",
    " ",
    "Hello there,\r\n  the router's 1234 experts\t\n\n",
    "\ufeffnaïve 路由器 🙂‍↔️",
    "if (x)  {\n\treturn;\n}",
]
USES_A_TOKEN = Llama().layer_count * Llama().experts_used


@pytest.fixture
def model(tiny_models):
    return tiny_models.path(Llama(), "Q8_0")


def tokenize(programs, model, text):
    return json.loads(programs.run("expert", "tokenize", "-m", model, stdin=text).stdout)


def bench(programs, *flags, program="expert"):
    return json.loads(programs.run(program, "bench", "--json", "-t", 1, *flags).stdout)


def start_daemon(programs, *flags):
    daemon = programs.start("expertd", "-t", 1, *flags, stderr=subprocess.PIPE, text=True)
    assert any(line.startswith("ready") for line in daemon.stderr)


def test_tokenize_agrees_with_llama_cpp(programs, oracle, model):
    for text in TEXTS:
        assert tokenize(programs, model, text) == oracle.tokenize(model, text), text


@pytest.mark.real_model
def test_tokenize_agrees_with_llama_cpp_on_granite(programs, oracle, granite):
    text = "".join(TEXTS)
    assert tokenize(programs, granite, text) == oracle.tokenize(granite, text)


@pytest.mark.sanitized
def test_tokenize_takes_a_bare_vocabulary_and_adds_no_special_token(programs, tmp_path):
    weights = Llama().build()
    weights.tensors.clear()
    weights.keys["tokenizer.ggml.add_bos_token"] = True
    write_gguf(weights, tmp_path / "vocabulary.gguf")
    assert tokenize(programs, tmp_path / "vocabulary.gguf", b"~\xff\x00") == [ord("~"), 255, 0]
    assert max(tokenize(programs, tmp_path / "vocabulary.gguf", "<|im_end|>")) < VOCABULARY_SIZE - 3


@pytest.mark.sanitized
@pytest.mark.threaded
def test_bench_decodes_every_sequence(programs, model):
    report = bench(programs, "-m", model, "-ngl", 0, "-p", 20, "-n", 10, "-np", 3, "--moe-expert-cache-size", 2)
    assert report["prefill_tps"] > 0 and report["decode_tps"] > 0
    assert (report["sequences"], report["prompt_tokens"], report["decode_tokens"]) == (3, 20, 10)
    assert report["stats"]["uses"] == 3 * 10 * USES_A_TOKEN
    assert 0 < report["hit_rate"] < 1
    assert report["hit_rate"] == pytest.approx(report["stats"]["hits"] / report["stats"]["uses"], rel=1e-5)
    assert report["peak_vram_bytes"] == 0


@pytest.mark.parametrize(("flags", "hit_rate"), [([], 1), ([0], 0), ([8], 1)])
def test_bench_hit_rate_with_no_cache_an_empty_one_and_a_whole_one(programs, model, flags, hit_rate):
    cache = ["--moe-expert-cache-size", *flags] if flags else []
    report = bench(programs, "-m", model, "-ngl", 0, "-p", 4, "-n", 4, "--miss", "auto", *cache)
    assert (report["hit_rate"], report["stats"]["has_cache"]) == (hit_rate, bool(flags))


@pytest.mark.emulated
def test_bench_reports_the_vram_that_it_held(programs, model):
    report = bench(programs, "-m", model, "-p", 4, "-n", 2, "--vram", "64M", "-fitt", 0, program="expert-emulated")
    assert model.stat().st_size / 2 < report["peak_vram_bytes"] <= 64 << 20


def test_benchs_follow_up_goes_on_from_each_sequence(programs, tiny_models):
    recipe = Qwen35.narrow(expert_count=16, experts_used=2)
    model, uncached = tiny_models.path(recipe, "Q8_0"), ("--moe-expert-cache-size", 0, "--miss", "copy")
    report = bench(programs, "-m", model, "-ngl", 0, "-p", 40, "-n", 2, "-np", 3, "--follow-up", 1, *uncached)
    token_bytes = programs.plan(model, backend="cpu")["daemon_bytes"] * recipe.experts_used / recipe.expert_count
    assert 0 < report["link_bytes_per_follow_up_token"] <= token_bytes  # The whole history would take most experts.


def test_bench_as_text_and_with_too_little_context(programs, model):
    flags = ["bench", "-m", model, "-ngl", 0, "-p", 6, "-n", 3]
    text = programs.run("expert", *flags).stdout
    assert "prompt: 1 x 6 tokens" in text and "decode: 1 x 3 tokens" in text
    result = programs.run("expert", *flags, "-c", 8, check=False)
    assert result.returncode == 1 and "raise -c to 9" in result.stderr


@pytest.mark.sanitized
def test_status_shows_the_model_its_memory_and_the_traffic(programs, model):
    start_daemon(programs, "-m", model)
    before = json.loads(programs.run("expert", "status", "-m", model, "--json").stdout)
    plan = json.loads(programs.run("expert", "plan", "-m", model, "-ngl", 0, "--json").stdout)
    (experts,) = (pool["bytes"] for pool in plan["pools"] if pool["name"] == "experts")
    assert (before["model"], before["ready"], before["threads"]) == (str(model.resolve()), True, 1)
    assert before["loaded_bytes"] == before["expert_bytes"] == experts
    assert (before["clients"], before["compute_count"]) == (0, 0)

    # With a daemon named, the client needs no -m.
    daemon = ["--experts", before["endpoint"]]
    report = bench(programs, *daemon, "-ngl", 0, "-p", 1, "-n", 5, "--moe-expert-cache-size", 0, "--miss", "compute")
    after = json.loads(programs.run("expert", "status", *daemon, "--json").stdout)
    assert report["stats"]["computed"] == 5 * USES_A_TOKEN <= after["computed_experts"]
    assert after["disk_bytes"] == before["disk_bytes"] > 0

    text = programs.run("expert", "status", *daemon).stdout
    assert text.splitlines()[0].endswith(", 1 thread")
    assert after["model"] in text and f"{after['compute_count']} requests, {after['computed_experts']} experts" in text


def test_status_starts_no_daemon(programs, model, tiny_models):
    dense = tiny_models.path(Llama(expert_count=0), "Q8_0")
    absent = f"shm:{programs.home}/absent"
    for flags, named in ((["-m", model], model.name), (["-m", dense], "dense model"), (["--experts", absent], absent)):
        result = programs.run("expert", "status", *flags, check=False)
        (line,) = result.stderr.splitlines()
        assert result.returncode == 1 and named in line


def test_logits_refuses_an_id_past_the_vocabulary_before_it_writes(programs, model, tmp_path):
    flags = ["-m", model, "-ngl", 0, "--tokens", f"[1, {VOCABULARY_SIZE}]", "-o", tmp_path / "out"]
    result = programs.run("expert", "logits", *flags, check=False)
    assert result.returncode == 1 and f"--tokens: the id {VOCABULARY_SIZE} is past" in result.stderr
    assert not (tmp_path / "out").exists()
