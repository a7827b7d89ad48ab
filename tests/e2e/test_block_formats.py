"""Every block format decodes as the gguf package does, and the files that llama.cpp's tools write run."""

import hashlib
import itertools
import zlib

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, quants

from support.agreement import EVERY_BACKEND, TOKEN_COUNTS
from support.model_files import is_matrix, write_gguf
from support.oracle import Expectation, run, tolerance
from support.tiny_models import Llama, random_tokens

# But for Q2_0, which neither the gguf package nor this llama.cpp knows.
EVERY_FORMAT = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"),
)
# llama-quantize's type, and the format that it gives the first layer's gates.
PUBLISHED_TYPES = {
    "Q4_K_M": "Q4_K",
    "Q3_K_M": "Q3_K",
    "IQ4_XS": "IQ4_XS",
    "IQ3_XXS": "IQ3_XXS",
    "IQ2_M": "IQ2_S",
    "MXFP4_MOE": "MXFP4",
}
Q2_0 = 42
# Of the floats that dequantize_row_q2_0, in ggml 0.20.2, makes of the blocks in the test below.
Q2_0_SHA256 = "3466d29ee923d471aacef972bf1fcaaf311aa189478ce029c2df796c3dce0a45"
SMALL = Llama(expert_count=4)
# Enough layers for each format to be an expert's matrix, and a dense one.
DEEP = Llama(expert_count=4, layer_count=8)
CACHE = "--moe-expert-cache-size"


def drive(programs, *arguments, stdin=b""):
    return run(programs.build / "bin/format_driver", *arguments, stdin=stdin)


def test_these_are_all_the_formats(programs):
    assert set(map(int, drive(programs).split())) == {Q2_0, *(GGMLQuantizationType[name] for name in EVERY_FORMAT)}


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_any_bytes_decode_as_in_the_gguf_package(programs, name):
    block_format = GGMLQuantizationType[name]
    elements, block_bytes = GGML_QUANT_SIZES[block_format]
    # Enough to reach each entry of a codebook and each value of a scale's byte.
    blocks = np.random.default_rng(1).integers(256, size=((1 << 19) // elements, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = quants.dequantize(blocks, block_format).ravel()
    assert np.isfinite(expected).mean() > 0.9
    decoded = np.frombuffer(drive(programs, block_format.value, stdin=blocks.tobytes()), "<f4")
    assert np.array_equal(decoded, expected, equal_nan=True)


def test_q2_0_decodes_as_in_ggml(programs):
    blocks = np.frombuffer(hashlib.shake_128(b"Q2_0").digest(18 << 12), np.uint8).reshape(-1, 18).copy()
    blocks[:, 1] &= 0xFB  # Every scale is finite.
    assert hashlib.sha256(drive(programs, Q2_0, stdin=blocks.tobytes())).hexdigest() == Q2_0_SHA256


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_q2_0_gives_the_bits_of_the_same_weights_in_q4_0(programs, tmp_path, backend):
    """Rows of 320 and 192 end within a tile."""
    weights, two_bits, four_bits = Llama(expert_count=4, width=320, ffn_width=192).build(), {}, {}
    for name, values in weights.tensors.items():
        if is_matrix(name, values.ndim):
            drawn = drive(programs, Q2_0, values.size, values.std() / 2, zlib.crc32(name.encode()))
            blocks = np.frombuffer(drawn, np.uint8).reshape(-1, 18)
            nibbles = (blocks[:, 2:, None] >> np.uint8([0, 2, 4, 6]) & 3).reshape(-1, 2, 16) + 7
            widened = np.hstack([blocks[:, :2].repeat(2, axis=0), nibbles[:, 0] | nibbles[:, 1] << 4])
            two_bits[name], four_bits[name] = (blocks, Q2_0), (widened, GGMLQuantizationType.Q4_0)
    write_gguf(weights, tmp_path / "two.gguf", blocks=two_bits)
    write_gguf(weights, tmp_path / "four.gguf", blocks=four_bits)

    expected = programs.logits(tmp_path / "four.gguf", random_tokens(20), 17, backend=backend)
    assert np.isfinite(expected).all() and len(np.unique(expected)) > expected.size / 2
    for flags in ((CACHE, 0, "--miss", "compute"), (CACHE, 2, "--miss", "copy")):
        logits = programs.logits(tmp_path / "two.gguf", random_tokens(20), 17, *flags, backend=backend)
        assert np.array_equal(logits, expected)


@pytest.fixture
def every_format(programs, tiny_models):
    """A model of random blocks, and one of the same values in F32."""
    path, f32_path = (tiny_models.name(DEEP, label) for label in ("every", "every-as-F32"))
    if path.exists():
        return path, f32_path
    weights, blocks = DEEP.build(), {}
    turns = {is_expert: itertools.cycle(EVERY_FORMAT) for is_expert in (False, True)}
    for name, values in weights.tensors.items():
        if name.startswith("blk.") and is_matrix(name, values.ndim):
            block_format = GGMLQuantizationType[next(turns["_exps" in name])]
            drawn = drive(programs, block_format.value, values.size, values.std() / 2, zlib.crc32(name.encode()))
            blocks[name] = np.frombuffer(drawn, np.uint8).reshape(*values.shape[:-1], -1), block_format
            weights.tensors[name] = quants.dequantize(*blocks[name])
    assert {blocks[name][1].name for name in blocks if "_exps" in name} == set(EVERY_FORMAT)
    write_gguf(weights, f32_path)
    write_gguf(weights, path, blocks=blocks)
    return path, f32_path


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_file_of_every_format_agrees_with_llama_cpp(programs, oracle, every_format, backend):
    model, f32_model = every_format
    prefill, decode_count = TOKEN_COUNTS[backend]
    tokens = oracle.clear_tokens(f32_model, prefill + decode_count, DEEP.experts_used)
    exact = oracle.logits(f32_model, tokens, prefill)
    expectation = Expectation(exact, tolerance(oracle.logits(model, tokens, prefill), exact))
    expectation.check(programs.logits(model, tokens, prefill, backend=backend))


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_placement_changes_no_bit_in_any_format(programs, every_format, backend):
    def counters(*flags):
        logits, stats = programs.logits_and_stats(every_format[0], random_tokens(23), 18, *flags, backend=backend)
        assert np.isfinite(logits).all() and len(np.unique(logits)) > logits.size / 2
        results.add(logits.tobytes())
        assert len(results) == 1, flags
        return stats

    results = set()
    assert counters(CACHE, DEEP.expert_count)["hits"] > 0
    assert counters(CACHE, 0, "--miss", "compute")["computed"] > 0
    assert counters(CACHE, 2, "--miss", "copy", "--prefetch", "on", "-np", 2)["evicted"] > 0


@pytest.mark.parametrize("file_type", PUBLISHED_TYPES)
def test_quantised_and_split_by_llama_cpp(agreement, oracle, programs, tiny_models, tmp_path, file_type):
    whole = tiny_models.path(SMALL, file_type)
    formats = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(whole).tensors}
    assert formats["blk.0.ffn_gate_exps.weight"] == PUBLISHED_TYPES[file_type]
    assert len(set(formats.values())) > 2

    run(oracle.prefix / "bin/llama-gguf-split", "--split-max-tensors", 9, whole, tmp_path / "model")
    *_, last_shard = sorted(tmp_path.glob("model-*-of-00003.gguf"))
    comparison = agreement.prepare(SMALL, file_type, "cpu")
    logits = programs.logits(last_shard, comparison.tokens, comparison.prefill)
    comparison.check(logits)
    assert np.array_equal(logits, comparison.our_logits(SMALL))
