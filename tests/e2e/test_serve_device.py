"""What only a server on a device shows. Each request's sampling reaches a graph that was captured before it came."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.agreement import DEVICES
from support.tiny_models import Llama

pytestmark = pytest.mark.parametrize("device", DEVICES)

LETTERS = {str(letter): 20 for letter in b"abc"}
SAMPLING = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": LETTERS},
    {"temperature": 0, "logit_bias": LETTERS, "frequency_penalty": 9, "repeat_penalty": 1.2},
    {"seed": 1},
    {"seed": 1, "top_k": 0, "top_p": 1, "min_p": 0, "temperature": 3},
    {"seed": 1, "json_schema": {"type": "string", "pattern": "^[x-z]{9}$"}, "ignore_eos": False},
]


def test_sampling_on_the_device_picks_the_cpus_tokens(serve, tiny_models, device):
    """In F32 the two back ends' logits are far closer than any two choices here."""
    model = tiny_models.path(Llama.narrow(layer_count=1))

    def answers(backend: str) -> list[tuple]:
        server = serve("-m", model, "-c", 96, "-np", 3, "-t", 1, "--no-cache-prompt", backend=backend)
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda fields: tuple(server.complete([1, 2], 8, **fields)["tokens"]), SAMPLING))

    expected = answers("cpu")
    assert len(set(expected)) == len(SAMPLING)
    assert answers(device) == expected


def test_weights_on_the_device_leave_no_mapped_copy(serve, tiny_models, device):
    model = tiny_models.path(Llama(expert_count=0, ffn_width=4096))
    server = serve("-m", model, "-c", 32, backend=device)
    server.complete([1], 1)
    mappings = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "/bin/expert" in mappings and model.name not in mappings
