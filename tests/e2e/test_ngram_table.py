"""The n-gram table of `qwen4exp` stays on disk, here or at the daemon, and only the rows that tokens need are read."""

import json
import struct
from dataclasses import replace

import pytest

from harness.running import loopback_endpoint
from support.model_files import write_gguf
from support.network import daemon_status, start_daemon
from support.oracle import LEAST_TOLERANCE, distance
from support.tiny_qwen4 import TABLE, Qwen4, tokens_with_boundaries

RECIPE = Qwen4.narrow(layer_count=2, ngram_layer=0, heads_per_ngram=8)
TABLE_BYTES, ROW_BYTES = 27 << 30, 4 * RECIPE.ngram_row_width
# One read takes the rows of 64 tokens at most.
TOKENS, PREFILL = tokens_with_boundaries(76), 70
COPYING = ("--moe-expert-cache-size", 2, "--miss", "copy")


@pytest.fixture
def large(tmp_path):
    """The tiny model, with a hole before its table's rows that brings the table to the published size."""
    weights, path = RECIPE.build(), tmp_path / "large.gguf"
    table = weights.tensors[TABLE] = weights.tensors.pop(TABLE)
    row_count = TABLE_BYTES // ROW_BYTES
    offsets = [offset + row_count - len(table) for offset in weights.keys["qwen4exp.ple.head_offsets"]]
    weights.set_keys({"ple.head_offsets": offsets})
    write_gguf(weights, path)
    contents = path.read_bytes().removesuffix(table.tobytes())
    old, new = (TABLE.encode() + struct.pack("<IQQ", 2, table.shape[1], rows) for rows in (len(table), row_count))
    with path.open("wb") as file:
        file.write(contents.replace(old, new))
        file.seek(len(contents) + TABLE_BYTES - table.nbytes)
        file.write(table.tobytes())
    yield path
    path.unlink()


def check_plan(programs, *source, says):
    """Even when the other tables are to be loaded."""
    flags = (*source, "--vram", "4G", "--embeddings-in", "ram")
    plan = json.loads(programs.run("expert", "plan", "--json", *flags).stdout)
    (pool,) = (pool for pool in plan["pools"] if pool["name"] == "ngram_table")
    assert (pool["place"], pool["bytes"]) == ("file", TABLE_BYTES) and plan["ram_bytes"] < TABLE_BYTES / 10
    result = programs.run("expert", "plan", *flags)
    assert says in result.stdout and "the n-gram table (27.0 GiB) is never loaded" in result.stdout + result.stderr


def test_the_table_stays_in_the_file(programs, tiny_models, large):
    check_plan(programs, "-m", large, says="stays on disk")
    expected = programs.logits(tiny_models.path(RECIPE), TOKENS, PREFILL)
    for flags in ((), ("--no-mmap",), ("--load-mode", "mlock"), ("-dio",)):
        assert programs.logits(large, TOKENS, PREFILL, *flags).tobytes() == expected.tobytes(), flags
    assert distance(programs.logits(large, TOKENS, PREFILL, "-ub", 7), expected) < LEAST_TOLERANCE


@pytest.mark.sanitized
def test_a_client_with_no_file_asks_the_daemon_for_rows(programs, tiny_models, large):
    daemon = ("--experts", loopback_endpoint())
    start_daemon(programs, "-m", large, "-t", 1, "--listen", daemon[1], "--insecure")
    check_plan(programs, *daemon, says="stays on the daemon's disk")

    def run(token_count):
        """The logits, and the bytes of the file that the daemon sent for them."""
        before = daemon_status(programs, *daemon)
        logits = programs.logits(None, TOKENS[:token_count], PREFILL, *daemon, *COPYING)
        after = daemon_status(programs, *daemon)
        return logits, after["model_bytes"] - before["model_bytes"]

    (_, fewer_bytes), (logits, sent_bytes) = run(PREFILL), run(len(TOKENS))
    assert logits.tobytes() == programs.logits(tiny_models.path(RECIPE), TOKENS, PREFILL).tobytes()
    assert sent_bytes < tiny_models.path(RECIPE).stat().st_size
    assert sent_bytes - fewer_bytes == (len(TOKENS) - PREFILL) * 16 * ROW_BYTES


def test_a_head_past_the_end_of_the_table_is_refused(programs, tmp_path):
    weights = replace(RECIPE, heads_per_ngram=1).build()
    weights.set_keys({"ple.head_offsets": [0, 100]})
    write_gguf(weights, tmp_path / "model.gguf")
    result = programs.run("expert", "plan", "-ngl", 0, "-m", tmp_path / "model.gguf", check=False)
    assert result.returncode == 1 and "n-gram head 1 has 59 rows from row 100" in result.stderr
