"""A step's small ops run as chains, which real layouts of the workspace must not cut short."""

import json

import pytest

from support.placement import CACHE, MODELS


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["qwen35moe", "gemma4", "granitemoe"])
def test_a_step_has_as_many_launches_for_several_tokens_as_for_one(programs, tiny_models, name):
    def launches(tokens):
        flags = ["-m", tiny_models.path(*MODELS[name]), "-np", tokens, "-p", 1, "-n", 1, "-t", 1, CACHE, 2]
        flags += ["--step", "graph", "--miss", "compute", "--prefetch", "off"]
        report = json.loads(programs.run("expert-emulated", "bench", "--json", *flags).stdout)
        return round(tokens * report["launches_per_token"])

    assert launches(1) == launches(5) > 0
