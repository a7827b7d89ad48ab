"""A file that cannot be run gets one line, which names it and the cause, from every program that opens it."""

import pytest

from support.model_files import write_gguf
from support.tiny_models import Llama

pytestmark = pytest.mark.sanitized

CLIENTS = [("expert", "plan", "--vram", "4G"), ("expert", "run", "-ngl", 0, "-p", "Hi")]
SERVE = ("expert", "serve", "-ngl", 0, "--port", 0)
ALL = [*CLIENTS, ("expertd",)]


def assert_refused(programs, commands, path, *causes):
    for command in commands:
        result = programs.run(*command, "-m", path, check=False, timeout_s=60)
        assert (result.returncode, result.stdout) == (1, ""), command
        (line,) = result.stderr.splitlines()
        assert line.count(str(path)) == 1, line
        for cause in causes:
            assert str(cause) in line.replace(str(path), ""), line


def write_changed(path, keys, drop=None):
    weights = Llama.narrow().build()
    weights.keys |= keys
    weights.tensors.pop(drop, None)
    write_gguf(weights, path, "Q8_0")
    return path


def test_a_file_one_byte_short_is_refused_with_both_sizes(programs, tiny_models, tmp_path):
    whole = tiny_models.path(Llama(), "Q8_0").read_bytes()
    (tmp_path / "model.gguf").write_bytes(whole[:-1])
    assert_refused(
        programs, [*ALL, SERVE], tmp_path / "model.gguf", "truncated", len(whole), len(whole) - 1, "download it again"
    )


def test_a_file_cut_inside_its_header(programs, tiny_models, tmp_path):
    (tmp_path / "model.gguf").write_bytes(tiny_models.path(Llama(), "Q8_0").read_bytes()[:1000])
    assert_refused(programs, ALL, tmp_path / "model.gguf", "truncated", "download it again")


def test_a_web_page_saved_as_a_model_is_refused_as_html(programs, tmp_path):
    (tmp_path / "model.gguf").write_text("<!DOCTYPE html>\n<html><body>Sign in to download</body></html>\n")
    assert_refused(programs, [*ALL, SERVE], tmp_path / "model.gguf", "not a GGUF", "HTML page", "use -hf")


def test_a_missing_file(programs, tmp_path):
    assert_refused(programs, ALL, tmp_path / "model.gguf", "No such file")


def test_a_vision_projector_is_refused_as_not_the_model(programs, tmp_path):
    weights = Llama.narrow().build()
    weights.architecture = "clip"
    write_gguf(weights, tmp_path / "mmproj-F16.gguf", "F16")
    assert_refused(programs, ALL, tmp_path / "mmproj-F16.gguf", "vision projector", "the model's own file")


@pytest.mark.parametrize(
    ("contents", "causes"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", ("Git LFS pointer", "git lfs pull")),
        ((2).to_bytes(8, "little") + b"{}", ("safetensors", "convert it")),
    ],
    ids=["lfs", "safetensors"],
)
def test_a_file_of_another_kind(programs, tmp_path, contents, causes):
    (tmp_path / "model.gguf").write_bytes(contents)
    assert_refused(programs, ALL, tmp_path / "model.gguf", *causes)


@pytest.mark.parametrize(
    ("keys", "causes"),
    [
        ({"general.type": "adapter"}, ("LoRA", "merge it")),
        ({"llama.nextn_predict_layers": 2}, ("draft head", "the model's own file")),
        ({"prism.hadamard.block": 1}, ("rotated", "another quantisation")),
        ({"general.type": "imatrix"}, ("importance matrix", "the model's own file")),
    ],
    ids=["lora", "draft", "rotated", "imatrix"],
)
def test_a_gguf_that_is_no_ordinary_model(programs, tmp_path, keys, causes):
    assert_refused(programs, ALL, write_changed(tmp_path / "model.gguf", keys), *causes)


def test_a_draft_layer_without_its_model(programs, tmp_path):
    weights = Llama.narrow().build()
    weights.set_keys({"nextn_predict_layers": 1})
    weights.tensors = {name: values for name, values in weights.tensors.items() if not name.startswith("blk.0.")}
    write_gguf(weights, tmp_path / "mtp-Q8_0.gguf", "Q8_0")
    assert_refused(programs, ALL, tmp_path / "mtp-Q8_0.gguf", "draft head", "the model's own file")


@pytest.mark.parametrize(
    ("commands", "name", "count"),
    [
        (ALL, "blk.1.ffn_up_exps.scale", 7),
        (CLIENTS, "blk.1.ffn_down_exps.scale", 1),
        (CLIENTS, "blk.1.attn_q.scale", 2),
        (CLIENTS, "token_embd.scale", 1),
    ],
)
def test_a_scale_tensor_that_cannot_be_applied(programs, tmp_path, commands, name, count):
    weights = Llama.narrow(tied_output=True).build()
    weights.uniform(name, count, 1, 2)
    write_gguf(weights, tmp_path / "model.gguf", "Q8_0")
    assert_refused(programs, commands, tmp_path / "model.gguf", name)


@pytest.mark.parametrize(
    ("scaling", "flags", "cause"),
    [
        ("longrope", (), "longrope"),
        (2, (), "rope.scaling.type must be a string"),
        ("none", ("--rope-scale", 4), "--rope-scaling"),
        ("yarn", ("--yarn-attn-factor", 2), "--yarn-attn-factor"),
    ],
)
def test_rope_scaling_that_cannot_be_obeyed(programs, tmp_path, scaling, flags, cause):
    path = write_changed(tmp_path / "model.gguf", {"llama.rope.scaling.type": scaling})
    assert_refused(programs, [(*command, *flags) for command in CLIENTS], path, cause)


def test_an_old_mixtral_with_a_tensor_for_each_expert(programs, tmp_path):
    weights = Llama.narrow().build()
    for name in [name for name in weights.tensors if "_exps" in name]:
        for expert, values in enumerate(weights.tensors.pop(name)):
            weights.tensors[name.replace("_exps", f".{expert}")] = values
    write_gguf(weights, tmp_path / "model.gguf", "Q8_0")
    assert_refused(programs, ALL, tmp_path / "model.gguf", "a tensor for each expert", "newer conversion")


def test_a_tensor_that_the_architecture_has_no_use_for(programs, tmp_path):
    weights = Llama.narrow().build()
    weights.norm("blk.1.attn_sinks", 3)
    write_gguf(weights, tmp_path / "model.gguf")
    assert_refused(programs, CLIENTS, tmp_path / "model.gguf", "blk.1.attn_sinks.weight")


@pytest.mark.parametrize(("format_id", "name"), [(139, "139"), (34, "TQ1_0")])
def test_an_unsupported_block_format_is_refused_by_name(programs, tiny_models, tmp_path, format_id, name):
    tensor = b"blk.1.ffn_up_exps.weight"
    contents = bytearray(tiny_models.path(Llama(), "Q8_0").read_bytes())
    at = contents.index(tensor) + len(tensor) + 4 + 3 * 8
    contents[at : at + 4] = format_id.to_bytes(4, "little")
    (tmp_path / "model.gguf").write_bytes(contents)
    assert_refused(programs, ALL, tmp_path / "model.gguf", tensor.decode(), format_id, name, "download", "quantisation")


def test_an_unknown_architecture(programs, tmp_path):
    weights = Llama.narrow().build()
    weights.architecture = "unheard"
    weights.keys = {name.replace("llama.", "unheard."): value for name, value in weights.keys.items()}
    write_gguf(weights, tmp_path / "model.gguf", "Q8_0")
    assert_refused(programs, CLIENTS, tmp_path / "model.gguf", "unheard", "choose a model", "qwen4exp")


# The daemon knows no architecture, so it sees only what concerns the experts.
@pytest.mark.parametrize(
    ("commands", "keys", "drop", "cause"),
    [
        (ALL, {"llama.expert_count": 9}, None, "_exps"),
        (ALL, {"llama.embedding_length": 192}, None, "192"),
        (ALL, {}, "blk.1.ffn_up_exps.weight", "ffn_up_exps"),
        (CLIENTS, {"llama.block_count": 3}, None, "blk.2."),
        (CLIENTS, {"llama.attention.head_count": 4}, None, "attn_q"),
        (CLIENTS, {"llama.expert_used_count": 9}, None, "expert_used_count"),
        (CLIENTS, {}, "blk.0.attn_norm.weight", "blk.0.attn_norm.weight"),
    ],
)
def test_a_file_that_contradicts_itself(programs, tmp_path, commands, keys, drop, cause):
    assert_refused(programs, commands, write_changed(tmp_path / "model.gguf", keys, drop), cause)
