"""Ollama's blobs give what llama.cpp's files of the same model do. The differences are those of its llama/compat."""

import json

import numpy as np
import pytest
from gguf import TokenType

from support.agreement import DEVICES
from support.model_files import write_gguf
from support.tiny_families import DeepSeek2, GptOss, Qwen3Next
from support.tiny_gemma import Gemma4
from support.tiny_models import Llama, Qwen35, random_tokens
from support.tiny_weights import Weights

TOKENS, PREFILL = random_tokens(12), 8
BLOB = "sha256-" + "0" * 64


def rename(weights, old, new):
    assert any(old in name for name in weights.tensors)
    weights.tensors = {name.replace(old, new): values for name, values in weights.tensors.items()}


def add_encoders(weights, *prefixes):
    for prefix in prefixes:
        weights.matrix(f"{prefix}blk.0.attn_q", 64, 32)
        weights.normal(f"{prefix}blk.0.input_min", 1, std=1.0)


def as_ollamas_qwen(weights):
    rename(weights, "ssm_dt.bias", "ssm_dt")
    add_encoders(weights, "v.", "mm.")
    weights.matrix("mtp.fc", 160, 320)
    weights.matrix("mtp.layers.0.mlp.experts.0.gate_proj", 96, 160)
    weights.set_keys({"attention.head_count_kv": [0, 1], "rope.dimension_sections": [6, 5, 5]})
    weights.set_keys({"ssm.v_head_reordered": True, "rope.mrope_interleaved": True, "vision.block_count": 1})
    weights.keys.setdefault(f"{weights.architecture}.feed_forward_length", 0)


def as_ollamas_gemma(weights):
    rename(weights, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    add_encoders(weights, "v.", "a.", "mm.", "model.vision_tower.")


def as_ollamas_qwen_next(weights):
    rename(weights, "ssm_dt.bias", "ssm_dt")
    weights.set_keys({"attention.head_count_kv": [0, 1]})


def rename_architecture(weights, name):
    weights.keys = {key.replace(f"{weights.architecture}.", f"{name}."): value for key, value in weights.keys.items()}
    weights.architecture = name


def as_ollamas_gpt_oss(weights):
    rename(weights, "attn_output.", "attn_out.")
    rename(weights, "attn_sinks.weight", "attn_sinks")
    rename(weights, "post_attention_norm", "ffn_norm")
    del weights.keys["gpt-oss.rope.scaling.type"], weights.keys["gpt-oss.expert_feed_forward_length"]
    rename_architecture(weights, "gptoss")


def as_ollamas_glm(weights):
    keys = weights.keys
    for plain in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        keys[plain], keys[f"{plain}_mla"] = keys[f"{plain}_mla"], keys[plain]
    keys["deepseek2.attention.head_count_kv"] = keys["deepseek2.attention.head_count"]
    del keys["deepseek2.expert_group_count"], keys["deepseek2.expert_group_used_count"]
    rename_architecture(weights, "glm4moelite")


BLOBS = {
    "glm4moelite": (DeepSeek2.narrow(yarn=False), as_ollamas_glm),
    "gptoss": (GptOss.narrow(), as_ollamas_gpt_oss),
    "qwen3next": (Qwen3Next.narrow(layer_count=2), as_ollamas_qwen_next),
    "qwen35moe": (Qwen35.narrow(layer_count=2), as_ollamas_qwen),
    "qwen35": (Qwen35.narrow(layer_count=2, expert_count=0), as_ollamas_qwen),
    "gemma4": (Gemma4.narrow(layer_count=2, fused_gate_up=False), as_ollamas_gemma),
}


def check_blob(programs, tiny_models, tmp_path, name, backend):
    recipe, convert = BLOBS[name]
    weights = recipe.build()
    convert(weights)
    write_gguf(weights, tmp_path / BLOB, "Q8_0")
    expected = programs.logits(tiny_models.path(recipe, "Q8_0"), TOKENS, PREFILL, backend=backend)
    assert np.array_equal(programs.logits(tmp_path / BLOB, TOKENS, PREFILL, backend=backend), expected)


@pytest.mark.parametrize("name", BLOBS)
def test_a_blob_gives_the_plain_files_logits(programs, tiny_models, tmp_path, name):
    check_blob(programs, tiny_models, tmp_path, name, "cpu")


@pytest.mark.parametrize("backend", DEVICES)
def test_a_blob_gives_them_on_a_device(programs, tiny_models, tmp_path, backend):
    check_blob(programs, tiny_models, tmp_path, "qwen35moe", backend)


def test_a_tensor_under_both_names_is_refused(programs, tmp_path):
    weights = Qwen35.narrow(layer_count=2).build()
    weights.tensors["blk.0.ssm_dt"] = weights.tensors["blk.0.ssm_dt.bias"]
    write_gguf(weights, tmp_path / BLOB)
    result = programs.run("expert", "plan", "-ngl", 0, "-m", tmp_path / BLOB, check=False)
    assert result.returncode == 1 and "blk.0.ssm_dt has no place" in result.stderr


@pytest.fixture
def tokenize(programs, tmp_path):
    def with_vocabulary(keys, text, architecture="llama", **options):
        weights = Weights(architecture, 1)
        weights.keys |= {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
        write_gguf(weights, tmp_path / BLOB)
        return programs.run("expert", "tokenize", "-m", tmp_path / BLOB, stdin=text, **options)

    return with_vocabulary


def test_gemmas_tokenizer_follows_its_merges_and_not_the_ids_that_stand_for_scores(tokenize):
    tokens = ["<bos>", "▁", "a", "b", "c", "bc", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [int(TokenType.CONTROL)] + [int(TokenType.NORMAL)] * 6
    common = {"tokens": tokens, "merges": ["b c", "a b"], "bos_token_id": 0}
    plain = common | {"model": "gemma4", "token_type": types + [int(TokenType.BYTE)] * 256}
    blob = common | {"model": "llama", "pre": "gemma4", "token_type": types + [int(TokenType.NORMAL)] * 256}
    blob["scores"] = [float(i) for i in range(len(tokens))]
    for keys in (plain, blob):
        ids = json.loads(tokenize(keys, "abc é").stdout)
        assert [tokens[i] for i in ids if i] == ["a", "bc", "▁", "<0xC3>", "<0xA9>"]


def test_only_llama_3_needs_no_pre_tokenizer_named(tokenize):
    tokens = [*"1234", "12", "123", "34", *(f"<{i}>" for i in range(7, 128009)), "<|eot_id|>"]
    keys = {"model": "gpt2", "tokens": tokens, "merges": ["3 4", "1 2"], "bos_token_id": 7}
    ids = json.loads(tokenize(keys, "1234").stdout)
    assert [tokens[i] for i in ids if i != 7] == ["123", "4"]
    assert "pre is missing" in tokenize(keys | {"tokens": tokens[:9]}, "1234", check=False).stderr


@pytest.mark.parametrize(("architecture", "words"), [("gptoss", ["a", "B"]), ("glm4moelite", ["aB"])])
def test_the_architecture_names_the_pre_tokenizer(tokenize, architecture, words):
    keys = {"model": "gpt2", "pre": "default", "tokens": ["a", "B", "aB"], "merges": ["a B"]}
    assert [keys["tokens"][i] for i in json.loads(tokenize(keys, "aB", architecture).stdout)] == words


def test_every_listed_end_stops_an_answer(programs, tmp_path):
    weights = Llama.narrow(expert_count=0).build()
    answers = []
    for ends in ([ord("b")], [ord("b"), ord("a")]):
        weights.keys["tokenizer.ggml.eos_token_ids"] = ends
        write_gguf(weights, tmp_path / BLOB)
        flags = ("-ngl", 0, "--raw", "-p", "Hi", "-n", 3, "--temp", 0, "-l", f"{ord('a')}+100")
        answers.append(programs.run("expert", "run", "-m", tmp_path / BLOB, *flags).stdout.strip())
    assert answers == ["aaa", ""]
