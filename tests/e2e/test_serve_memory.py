"""A server starts as users launch it, and then its memory stays within the plan."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.chat_models import CHATTY_GEMMA, QWEN, Chatty
from support.server import LAUNCH_LINE, user
from support.tiny_models import Llama, Qwen35, random_tokens

MIB = 1 << 20
CACHE = "--moe-expert-cache-size"
SMALL = {"layer_count": 2, "width": 32, "ffn_width": 32, "head_count": 1, "head_size": 32}
MANY_EXPERTS = Chatty(Qwen35.narrow(**SMALL, expert_count=256, context_length=262144), QWEN)


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("backend", [None, pytest.param("emulated", marks=pytest.mark.emulated)])
def test_the_launch_line_of_a_llama_server_fork_starts(serve, tiny_models, backend):
    if not is_free(8080):
        pytest.skip("port 8080 is in use")
    server = serve("--model", tiny_models.path(MANY_EXPERTS, "Q8_0"), *LAUNCH_LINE, backend=backend)
    assert server.url == "http://127.0.0.1:8080"
    assert server.chat("Hello", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    plan = server.call("/plan")
    assert (plan["context"], plan["slots"], plan["expert_cache_slots"], plan["file_bytes"]) == (65536, 1, 2 * 96, 0)


@pytest.mark.emulated
def test_tuned_flags_with_more_slots_stop_at_once_and_the_advice_runs(serve, programs, tiny_models):
    model = tiny_models.path(Qwen35.narrow(layer_count=2, expert_count=32))
    sizes = ("-c", 1024, "-ub", 64, "-fitt", 0, "--spec-draft-n-max", 1)
    tuned = programs.plan(model, "--serve", *sizes, CACHE, 30, backend="emulated")
    env = {"EMULATOR_VRAM_BYTES": str(tuned["vram_bytes"])}
    flags = ("-m", model, *sizes, "-np", 2)
    refused = programs.run("expert-emulated", "serve", "--port", 0, *flags, CACHE, 30, env=env, check=False)
    assert refused.returncode == 1 and "listening" not in refused.stderr and not list(programs.home.rglob("*.sock"))
    advice = refused.stderr.rpartition("it fits with ")[2].split()
    assert advice[0] == CACHE
    for more in (advice, ()):
        server = serve(*flags, *more, backend="emulated", env=env)
        assert server.complete([1, 2], 2)["tokens_predicted"] == 2


@pytest.mark.emulated
def test_500_prompts_leave_device_memory_and_graphs_as_they_were(serve, programs, tiny_models, tmp_path):
    model = tiny_models.path(Llama.narrow(**SMALL | {"layer_count": 1}), "Q8_0")
    flags = ("-c", 96, "-np", 3, "-ub", 16, "-fitt", 0, "-t", 1, "--metrics")
    full_card = programs.plan(model, *flags, CACHE, 4, backend="emulated")["vram_bytes"]

    def report_after(lengths):
        env = {"EMULATOR_VRAM_BYTES": str(full_card), "EMULATOR_REPORT": str(tmp_path / "report.json")}
        server = serve("-m", model, *flags, backend="emulated", env=env)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda seed: server.complete(random_tokens(lengths[seed], seed), 2), range(len(lengths))))
        last_lengths = [31] * 3 if lengths else []
        for seed, length in enumerate(last_lengths, len(lengths)):  # in turn, or a short prompt could overtake them
            server.complete(random_tokens(length, seed), 2)
        assert server.metrics()["requests_total"] == len(lengths) + len(last_lengths)
        held = [slot["n_tokens"] for slot in server.call("/slots")]
        server.stop()
        return json.loads((tmp_path / "report.json").read_text()), held

    rng = random.Random(1)
    idle, _ = report_after([])
    used, held = report_after([rng.choice([1, 2, 3, rng.randint(1, 30)]) for _ in range(497)])
    assert held == [31] * 3 and used["graph_launches"] > idle["graph_launches"] + 100
    assert [used[key] for key in ("peak_device_bytes", "graphs", "late_allocations")] == [
        idle["peak_device_bytes"],
        idle["graphs"],
        0,
    ]


def test_twenty_long_conversations_stay_within_their_pools(serve, tiny_models):
    server = serve("-m", tiny_models.path(CHATTY_GEMMA, "Q8_0"), "-c", 1024, "-ub", 64, "-t", 1, "--metrics")
    pools = {pool["name"]: pool["bytes"] for pool in server.call("/plan")["pools"]}
    assert pools["checkpoints"] > 0

    def talk(number):
        messages = [user(f"{number:02} " * 200), {"role": "assistant", "content": "Yes."}, user("And?")]
        return [server.chat(messages[:count], max_tokens=2)["timings"]["cache_n"] for count in (1, 3)]

    history = []
    for number in range(20):
        assert talk(number)[1] > 600
        history.append(server.metrics())
    last = history[-1]
    assert 2 <= last["saved_conversations"] < 8 and 2 * MIB < last["saved_bytes"] <= pools["saved_conversations"]
    assert last["ram_bytes"] <= history[9]["ram_bytes"] + MIB // 2
    assert talk(18)[0] > 600 and talk(0)[0] < 10
