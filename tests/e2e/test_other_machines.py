"""`expert plan` for a machine that is only described: its RAM, and a ceiling from its bandwidths."""

import pytest

from support.tiny_models import Llama
from twin import write_twin
from twins.geometry import MODELS

CARD = ("--vram", "8G", "--ram", "64G")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path, published = tmp_path_factory.mktemp("sparse") / "qwen.gguf", MODELS["qwen3.6-35b-a3b"]
    write_twin(published.geometry(published.layer_count), path, sparse=True)
    return path


def test_the_stated_ram_decides_whether_the_experts_fit(programs, model):
    roomy = programs.plan(model, "--vram", "8G", "--ram", "2T")
    assert roomy["fits"] and roomy["ceiling"] is None
    assert roomy["settings"]["pin_bytes"]["value"] == roomy["daemon_bytes"]

    tight = programs.plan(model, "--vram", "8G", "--ram", "10G", "--ram-bandwidth", 50)
    assert tight["shortfall"]["place"] == "daemon" and tight["ceiling"] is None
    assert tight["settings"]["pin_bytes"]["value"] == 8 << 30
    enough = (10 << 30) + tight["shortfall"]["bytes"] + (64 << 20)
    assert programs.plan(model, "--vram", "8G", "--ram", enough)["fits"]
    refusal = programs.run("expert", "plan", "-m", model, "--vram", "8G", "--ram", "10G", check=False)
    assert "--ram gives 10.0 GiB" in refusal.stderr


def test_the_cpus_ceiling_is_the_bandwidth_over_what_a_token_reads(programs, tiny_models):
    recipe = Llama()
    tensors = recipe.build().tensors
    expert_share = recipe.experts_used / recipe.expert_count
    read = sum(
        t.nbytes * (expert_share if "_exps" in name else name != "token_embd.weight") for name, t in tensors.items()
    )
    ceiling = programs.plan(tiny_models.path(recipe), "-ngl", 0, "--ram-bandwidth", 50)["ceiling"]
    assert ceiling["tokens_per_second"] == pytest.approx(50e9 / read, rel=1e-3)
    assert ceiling["bound_by"] == "ram"


def test_the_slowest_path_bounds_a_cards_ceiling(programs, model):
    def plan(ram, vram, *flags):
        return programs.plan(model, *CARD, "--ram-bandwidth", ram, "--vram-bandwidth", vram, *flags)

    slow_ram = plan(10, 900, "--link-bandwidth", 1)
    used, hit_rate = slow_ram["daemon_bytes"] * 8 / 256, slow_ram["expert_cache_slots"] / (40 * 256)
    for made, path, expected in [
        (slow_ram, "ram", 10e9 / (used * (1 - hit_rate))),
        (plan(900, 100), "vram", 100e9 / (slow_ram["bytes"]["dense", "vram"] + used * hit_rate)),
        (plan(10, 900, "--link-bandwidth", 1, "--miss", "copy"), "link", 1e9 / (used * (1 - hit_rate))),
    ]:
        assert made["ceiling"]["bound_by"] == path
        assert made["ceiling"]["tokens_per_second"] == pytest.approx(expected, rel=0.01)

    text = programs.run("expert", "plan", "-m", model, *CARD, "--ram-bandwidth", 10).stdout
    assert f"Ceiling: {slow_ram['ceiling']['tokens_per_second']:.1f} tokens a second" in text
    assert "not a measurement" in text and f"{hit_rate:.0%} are hits" in text
