"""A draft head in the plan, in the cache and in the sequences' memory; and the heads that cannot run."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from harness.running import loopback_endpoint
from support.architectures import MODELS
from support.heads import HEADS, A, B, BlockAlone, model_flags
from support.model_files import write_gguf
from support.network import start_daemon
from support.tiny_models import Llama, random_tokens
from twin import write_twin
from twins.geometry import qwen_35b, with_mtp_block

QWEN = HEADS["qwen35moe"][0]
TOKENS = random_tokens(30)


def setting(plan, key):
    return plan["settings"][key]["value"]


def has_head(plan):
    return any(name == "draft_head" for name, _ in plan["bytes"])


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    path = tmp_path_factory.mktemp("twin") / "head.gguf"
    write_twin(with_mtp_block(qwen_35b(40)), path, sparse=True)
    return path


def test_the_head_is_planned_unless_it_costs_too_much_cache(programs, twin):
    found = set()
    for vram in ("3400M", "3700M", "6G", "16G"):
        flags = ("--vram", vram, "--experts", "tcp://127.0.0.1:1")
        plan, plain = (programs.plan(twin, *flags, *more) for more in ((), ("--spec-type", "none")))
        found.add(has_head(plan))
        assert all(setting(plan, key) == setting(plain, key) for key in ("context", "piece_tokens", "gpu_layers"))
        assert plan["fits"] and plan["expert_cache_slots"] >= 0.85 * plain["expert_cache_slots"]
        assert ("draft-mtp" in setting(plan, "draft_sources")) == has_head(plan)
        assert any("draft head is left out" in notice for notice in plan["notices"]) != has_head(plan)
        assert plan["daemon_bytes"] == plain["daemon_bytes"] and not has_head(plain)
    assert found == {False, True}


def test_a_head_that_was_asked_for_stays_at_any_cost(programs, twin):
    flags = ("--vram", "3400M", "--experts", "tcp://127.0.0.1:1")
    assert not has_head(programs.plan(twin, *flags))
    assert has_head(programs.plan(twin, *flags, "--spec-type", "draft-mtp,ngram-simple"))


@pytest.mark.parametrize("name", HEADS)
def test_a_head_changes_no_logit_of_a_span(programs, tiny_models, name):
    _, model, *head = model_flags(tiny_models, HEADS[name])
    flags = (*head, "-ub", 7, "-b", 32, "--moe-expert-cache-size", 2)
    logits, result = programs.logits_and_result(model, TOKENS, 25, *flags)
    assert " draft_head " in result.stderr
    assert np.array_equal(logits, programs.logits(model, TOKENS, 25, *flags, "--spec-type", "none"))


def test_embeddings_of_a_heads_own_leave_the_ngrams_alone(programs, tmp_path):
    weights = replace(MODELS["qwen4exp"], has_head=True, heads_per_ngram=4).build()
    weights.tensors["blk.2.nextn.embed_tokens.weight"] = weights.tensors["token_embd.weight"]
    write_gguf(weights, model := tmp_path / "model.gguf")
    logits, result = programs.logits_and_result(model, TOKENS, 25)
    assert " draft_head " in result.stderr
    assert np.array_equal(logits, programs.logits(model, TOKENS, 25, "--spec-type", "none"))


def test_drafts_leave_a_server_its_checkpoints(programs, twin):
    """Checkpoints cut prompts, and so decide how they round."""
    flags = ("--serve", "-np", 4, "--vram", "16G", "--ram", "64G", "--experts", "tcp://127.0.0.1:1")
    plan, plain = (programs.plan(twin, *flags, *more) for more in ((), ("--spec-type", "none")))
    assert plan["settings"]["checkpoints"] == plain["settings"]["checkpoints"]
    assert has_head(plan) and plan["bytes"]["checkpoints", "ram"] > 1 << 30


def test_the_cache_keeps_the_experts_of_the_head(serve, tiny_models):
    drafts = ("--spec-type", "draft-mtp", "--spec-draft-n-min", 3)
    server = serve(*model_flags(tiny_models, (QWEN,)), *drafts, "--moe-expert-cache-size", 3, "--miss", "compute")
    server.complete([A, B, A], 100, logit_bias=[[A, 60], [B, 60]])
    experts = server.call("/experts")
    uses, misses = (np.reshape(experts[key], (3, -1))[2] for key in ("uses", "misses"))
    assert 0 < misses.sum() < 0.5 * uses.sum()


def test_saved_counts_of_use_keep_their_size_with_a_head(programs, tiny_models):
    for recipe in (MODELS["qwen35moe"], QWEN, QWEN):
        flags = ("--moe-expert-cache-size", 2, "--warm-start")
        _, result = programs.logits_and_result(tiny_models.path(recipe), TOKENS, 20, *flags)
        assert "starts cold" not in result.stderr
    plain, with_head = (programs.home / "state/expertd/uses").iterdir()
    assert plain.stat().st_size == with_head.stat().st_size


def without(name):
    return lambda weights: weights.tensors.pop(name)


def with_tensor(name, *shape):
    return lambda weights: weights.normal(name, *shape, std=1)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (without("blk.2.nextn.enorm.weight"), "tensor blk.2.nextn.enorm.weight is missing"),
        (without("blk.2.ffn_up_exps.weight"), "feed_forward_length"),
        (with_tensor("blk.2.nextn.eh_proj.weight", 160, 160), "tensor blk.2.nextn.eh_proj.weight is [160, 160]"),
        (with_tensor("blk.2.nextn.other.weight", 160), "tensor blk.2.nextn.other.weight has no place"),
    ],
)
def test_a_faulty_head_is_left_out_unless_it_was_asked_for(programs, tiny_models, tmp_path, edit, cause):
    edit(weights := QWEN.build())
    write_gguf(weights, model := tmp_path / "faulty.gguf")
    logits, result = programs.logits_and_result(model, TOKENS, 25)
    assert "notice: the draft head is left out" in result.stderr and cause in result.stderr
    assert np.array_equal(logits, programs.logits(tiny_models.path(MODELS["qwen35moe"]), TOKENS, 25))
    refused = programs.run("expert", "plan", "-m", model, "--spec-type", "draft-mtp", check=False)
    assert refused.returncode and cause in refused.stderr


def test_a_head_whose_experts_have_no_kernels_is_left_out(programs, tmp_path):
    weights, name = replace(QWEN, width=256).build(), "blk.2.ffn_up_exps.weight"
    ternary = quants.quantize(weights.tensors[name], GGMLQuantizationType.TQ1_0), GGMLQuantizationType.TQ1_0
    write_gguf(weights, sound := tmp_path / "sound.gguf")
    write_gguf(weights, model := tmp_path / "ternary.gguf", blocks={name: ternary})
    logits, result = programs.logits_and_result(model, TOKENS, 25)
    assert f"the draft head is left out: {model}: tensor {name} is TQ1_0" in result.stderr
    assert np.array_equal(logits, programs.logits(sound, TOKENS, 25))


def test_the_head_of_another_architecture_is_left_out(programs, tmp_path):
    weights = Llama(layer_count=3).build()
    weights.set_keys({"nextn_predict_layers": 1})
    write_gguf(weights, tmp_path / "llama.gguf")
    notices = programs.plan(tmp_path / "llama.gguf")["notices"]
    assert any("the draft head in a llama file is not supported" in notice for notice in notices)


GEMMA, ASSISTANT = HEADS["gemma4"]
FLASH = MODELS["qwen4exp"]


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("model", "head", "cause"),
    [
        (GEMMA, GEMMA, "no whole model can draft"),
        (GEMMA, replace(ASSISTANT, model_width=32), "the head of a model that is 32 wide"),
        (GEMMA, replace(ASSISTANT, global_head_size=64), "layer 1 cannot read the keys"),
        (GEMMA, BlockAlone(model=QWEN), "the draft head of a gemma4 model is a gemma4-assistant one"),
        (Llama(), ASSISTANT, "no draft head is supported for a llama model"),
        (FLASH, ASSISTANT, "the draft head of a qwen4exp model is a qwen4exp one"),
        (FLASH, replace(FLASH, has_head=True), "no whole model can draft"),
        (FLASH, BlockAlone(model=replace(FLASH, layer_count=4)), "the head of a model of 4 layers"),
        (FLASH, BlockAlone(model=replace(FLASH, mixer_rank=64)), "tensor blk.2.hc_attn_down.weight is [640, 64]"),
        (QWEN, BlockAlone(model=QWEN), "the model has a draft head of its own"),
    ],
)
def test_the_head_file_of_another_model_is_refused(programs, tiny_models, model, head, cause):
    refused = programs.run("expert", "plan", *model_flags(tiny_models, (model, head)), check=False)
    assert refused.returncode == 1 and cause in refused.stderr


@pytest.mark.parametrize("name", ["gemma4", "qwen4exp"])
def test_a_truncated_head_file_is_refused(programs, tiny_models, tmp_path, name):
    *flags, whole = model_flags(tiny_models, HEADS[name])
    (cut := tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-100])
    refused = programs.run("expert", "plan", *flags, cut, check=False)
    assert refused.returncode == 1 and re.search(r"draft head: \S*cut.gguf: .*truncated", refused.stderr)


def test_a_head_file_that_goes_unused_is_named(programs, tiny_models):
    _, model, *head = model_flags(tiny_models, HEADS["gemma4"])
    plan = programs.run("expert", "plan", "-m", model, *head, "--spec-type", "none")
    assert "left out, as --spec-type" in plan.stdout and " draft_head " not in plan.stdout


def test_a_head_file_with_experts_goes_to_the_daemon_too(programs, tiny_models):
    flags, endpoint = model_flags(tiny_models, HEADS["qwen4exp"]), loopback_endpoint()
    start_daemon(programs, *flags[:2], "--listen", endpoint, "--insecure", "-t", 1)
    for given, cause in ((flags, "was not given the same -md"), (flags[2:], "goes to the daemon's -md")):
        refused = programs.run("expert", "bench", "-n", 1, "-p", 1, "--experts", endpoint, *given, check=False)
        assert refused.returncode == 1 and cause in refused.stderr
    refused = programs.run("expertd", *model_flags(tiny_models, HEADS["gemma4"]), check=False)
    assert refused.returncode == 1 and "goes to the client's -md" in refused.stderr


def test_a_client_is_told_that_the_daemon_has_a_head_file(programs, tiny_models):
    flags, endpoint = model_flags(tiny_models, HEADS["qwen4exp"]), loopback_endpoint()
    start_daemon(programs, *flags, "--listen", endpoint, "--insecure", "-t", 1)
    refused = programs.run("expert", "bench", "-n", 1, "-p", 1, "--experts", endpoint, *flags[:2], check=False)
    assert refused.returncode == 1 and "or was given an -md that this client lacks" in refused.stderr


def test_the_advice_to_start_a_daemon_names_the_head_file(programs, tmp_path):
    """A daemon without that file would not be found."""
    geometry = {"width": 256, "ffn_width": 256, "expert_count": 64}
    write_gguf(replace(MODELS["qwen35moe"], **geometry).build(), model := tmp_path / "model.gguf", "F16")
    write_gguf(BlockAlone(model=replace(QWEN, **geometry)).build(), head := tmp_path / "head.gguf", "F16")
    refused = programs.run("expert", "plan", "-m", model, "-md", head, "-ngl", 0, "--ram", "90M", check=False)
    assert refused.returncode == 1 and re.search(rf"`expertd --ram \d+M -md {head}` on this file", refused.stderr)
    assert f"expertd -m {model} -md {head} --ram " in refused.stdout


def bench(programs, model, *flags, program="expert"):
    return json.loads(programs.run(program, "bench", "--json", "-m", model, "-p", 8, "-t", 1, *flags).stdout)


@pytest.mark.parametrize("acceptance", [0, 0.6, 1])
def test_bench_makes_drafts_right_as_often_as_it_is_told(programs, tiny_models, acceptance):
    one_draft = ("--spec-draft-n-min", 1, "--spec-draft-n-max", 1)
    flags = ("-ngl", 0, "-n", 400, "-np", 2, "--follow-up", 3, "--draft-acceptance", acceptance, *one_draft)
    report = bench(programs, tiny_models.path(replace(QWEN, context_length=2048), "Q8_0"), *flags)
    assert report["draft_acceptance"] == acceptance and report["draft_n"] > 300
    assert report["draft_n_accepted"] / report["draft_n"] == pytest.approx(acceptance, abs=0.07 * (acceptance % 1 > 0))


@pytest.mark.emulated
def test_the_host_waits_once_for_all_the_rounds_of_a_step(programs, tiny_models):
    flags = ("-n", 24, "--draft-acceptance", 1, "--spec-draft-n-min", 5, "--spec-draft-n-max", 5)
    report = bench(programs, tiny_models.path(QWEN, "Q8_0"), *flags, program="expert-emulated")
    steps = 24 - report["draft_n_accepted"]
    assert report["draft_n_accepted"] >= 15 and steps < round(24 * report["host_waits_per_token"]) <= 2 * steps


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("--draft-acceptance", 1.5), "not from 0 to 1"),
        (("--draft-acceptance", 0.5, "--spec-type", "ngram-simple"), "needs the head alone"),
        (("--draft-acceptance", 0.5), "it has no draft head"),
    ],
)
def test_bench_refuses_an_acceptance_that_it_cannot_obey(programs, tiny_models, flags, complaint):
    result = programs.run("expert", "bench", "-m", tiny_models.path(MODELS["qwen35moe"]), *flags, check=False)
    assert result.returncode and complaint in result.stderr
