"""The cache starts with the experts that earlier runs used, and no token depends on that."""

import hashlib
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from support.agreement import EVERY_BACKEND
from support.chat_models import CHATTY_QWEN
from support.model_files import write_gguf
from support.server import wait_for
from support.tiny_models import Llama

EXPERTS, USED, LAYERS = 32, 2, 2
RECIPE = Llama.narrow(layer_count=LAYERS, expert_count=EXPERTS, experts_used=USED)
# Room for all that two tokens use, and for a prompt's workspace.
FLAGS = ("--moe-expert-cache-size", 12, "--miss", "copy", "-c", 64)
TOKENS = [7, 9]
HEADER = struct.Struct("<8sIHHQQ")
RELEASED_COUNTS = Path(__file__).parents[1] / "fixtures/uses-1/uses"


def write_fixtures_model(path: Path) -> None:
    """Its weights come from a standard hash, so that no version of NumPy changes its fingerprint."""
    weights = RECIPE.build()
    for name, values in weights.tensors.items():
        numbers = np.frombuffer(hashlib.shake_128(name.encode()).digest(values.size), np.int8)
        weights.tensors[name] = numbers.reshape(values.shape) / np.float32(1024 if values.ndim > 1 else 64)
    write_gguf(weights, path)


def saved_files(programs) -> list:
    return sorted(programs.home.glob("state/expertd/uses/*"))


def saved_uses(path) -> int:
    return sum(count for (count,) in struct.iter_unpack("<I", path.read_bytes()[HEADER.size :]))


@pytest.fixture
def run(programs, tiny_models):
    def feed(*flags, model=RECIPE, **options):
        logits, stats = programs.logits_and_stats(tiny_models.path(model, "Q8_0"), TOKENS, 1, *FLAGS, *flags, **options)
        return stats | {"logits": logits.tobytes(), "moved": stats["prompt_link_bytes"] + stats["copied"]}

    return feed


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_second_run_misses_nothing_and_gives_the_same_logits(programs, run, backend):
    cold, warm = (run("--warm-start", backend=backend) for _ in range(2))
    assert cold["moved"] > 0 == warm["moved"] and cold["logits"] == warm["logits"]
    assert "cold" not in cold["log"] + warm["log"]
    (path,) = saved_files(programs)
    assert saved_uses(path) == 2 * len(TOKENS) * USED * LAYERS
    assert run(backend=backend)["moved"] == cold["moved"]


def test_counts_that_the_first_release_saved_are_found_and_used(programs, tmp_path):
    def run(*flags):
        stats = programs.logits_and_stats(tmp_path / "model.gguf", TOKENS, 1, *FLAGS, *flags)[1]
        return stats["prompt_link_bytes"] + stats["copied"], stats["log"]

    write_fixtures_model(tmp_path / "model.gguf")
    (released,) = RELEASED_COUNTS.iterdir()
    shutil.copytree(RELEASED_COUNTS, programs.home / "state/expertd/uses")
    (cold_moved, _), (warm_moved, log) = run(), run("--warm-start")
    assert cold_moved > 0 == warm_moved and "cold" not in log
    (path,) = saved_files(programs)
    assert path.name == released.name and saved_uses(path) == 2 * saved_uses(released) > 0


@pytest.mark.sanitized
def test_a_damaged_or_foreign_file_is_ignored_and_replaced(programs, run):
    run("--warm-start", model=replace(RECIPE, layer_count=1))
    (other,) = saved_files(programs)
    cold = run("--warm-start")
    (path,) = set(saved_files(programs)) - {other}
    sound = path.read_bytes()
    for content, fault in [
        (b"", "is damaged"),
        (sound[:-4], "is damaged"),
        (sound + b"\n", "is damaged"),
        (sound[:-1] + b"\x01", "is damaged"),
        (sound[:8] + b"\x02" + sound[9:], "is from another version"),
        (other.read_bytes(), "is for another model"),
        (b"some notes of mine\n" * 9, "is not a file of counts"),
        (sound * 5000, "is longer than"),
    ]:
        path.write_bytes(content)
        stats = run("--warm-start")
        assert f"the cache starts cold, since {path} {fault}" in stats["log"]
        assert (stats["moved"], stats["logits"], path.read_bytes()) == (cold["moved"], cold["logits"], sound)


def test_a_folder_that_cannot_be_made_costs_one_notice(programs, run):
    (programs.home / "state").write_text("a file")
    log = run("--warm-start")["log"]
    assert log.count("are not saved") == 1 and "Not a directory" in log and "cold" not in log


def test_bench_neither_reads_nor_writes_the_counts(programs, tiny_models, run):
    bench = ("expert", "bench", "-m", tiny_models.path(RECIPE, "Q8_0"), "-ngl", 0, "-p", 4, "-n", 4, *FLAGS)
    programs.run(*bench)
    assert not saved_files(programs)
    run("--warm-start")
    (path,) = saved_files(programs)
    path.write_bytes(b"unread")
    assert "cold" not in programs.run(*bench).stderr and path.read_bytes() == b"unread"
    assert programs.run(*bench, "--warm-start", check=False).returncode == 2


def test_a_server_saves_when_idle_and_at_exit_unless_told_not_to(programs, tiny_models, serve):
    flags = ("-m", tiny_models.path(CHATTY_QWEN, "Q8_0"), "--moe-expert-cache-size", 2, "-c", 256, "-t", 1)
    server = serve(*flags, "--no-warm-start")
    server.complete([1, 2, 3], 2)
    server.stop()
    assert not saved_files(programs)

    server = serve(*flags)
    server.complete([1, 2, 3], 2)
    (path,) = wait_for(lambda: [path for path in saved_files(programs) if not path.suffix])
    first = saved_uses(path)
    server.complete([4, 5, 6], 2)
    server.stop()
    assert saved_uses(path) == 2 * first > 0
