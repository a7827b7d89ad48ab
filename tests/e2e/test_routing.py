"""A file's rule for routing is obeyed, or refused by name."""

import numpy as np
import pytest

from support.agreement import EVERY_BACKEND
from support.model_files import write_gguf
from support.oracle import LEAST_TOLERANCE, DisagreementError, Expectation
from support.placement import CACHE, Trial
from support.tiny_models import Llama, random_tokens

RECIPE = Llama.narrow(expert_count=16, experts_used=4)


def write_with_keys(path, keys):
    weights = RECIPE.build()
    weights.set_keys(keys)
    write_gguf(weights, path)
    return path


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_groups_of_experts_agree_with_llama_cpp(programs, oracle, tiny_models, tmp_path, backend):
    model = write_with_keys(tmp_path / "groups.gguf", {"expert_group_count": 4, "expert_group_used_count": 2})
    tokens = random_tokens(12)
    expected = Expectation(oracle.logits(model, tokens, 4), LEAST_TOLERANCE)
    expected.check(programs.logits(model, tokens, 4, backend=backend))
    with pytest.raises(DisagreementError):
        expected.check(programs.logits(tiny_models.path(RECIPE), tokens, 4))


def test_keys_that_state_the_usual_rule_change_nothing(programs, tiny_models, tmp_path):
    model = write_with_keys(tmp_path / "usual.gguf", {"expert_gating_func": 1, "expert_group_count": 1})
    tokens = random_tokens(6)
    assert np.array_equal(programs.logits(model, tokens, 4), programs.logits(tiny_models.path(RECIPE), tokens, 4))


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"expert_gating_func": 9}, "llama.expert_gating_func is 9, which is no known way to route"),
        ({"expert_gating_func": 2}, "llama.expert_gating_func asks for a sigmoid"),
        ({"expert_group_count": 4}, "expert_group_used_count"),
        ({"expert_group_count": 3, "expert_group_used_count": 2}, "16 experts cannot form expert_group_count = 3"),
        ({"expert_group_count": 8, "expert_group_used_count": 1}, "with 4 experts in the best 1"),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused(programs, tmp_path, keys, complaint):
    result = programs.run("expert", "plan", "-m", write_with_keys(tmp_path / "odd.gguf", keys), check=False)
    assert result.returncode == 1 and complaint in result.stderr


def test_biases_of_experts_are_refused_where_the_architecture_has_none(programs, tmp_path):
    weights = RECIPE.build()
    weights.tensors["blk.1.ffn_down_exps.bias"] = np.ones((RECIPE.expert_count, RECIPE.width), np.float32)
    write_gguf(weights, tmp_path / "biased.gguf")
    result = programs.run("expert", "plan", "-m", tmp_path / "biased.gguf", check=False)
    assert result.returncode == 1 and "blk.1.ffn_down_exps.bias" in result.stderr


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_prefetch_looks_past_a_dense_layer(programs, tmp_path, backend):
    recipe = Llama.narrow(layer_count=4, expert_count=16, experts_used=3)
    weights = recipe.build()
    for block in ("blk.0", "blk.2"):
        for name in ("gate_inp", "gate_exps", "up_exps", "down_exps"):
            del weights.tensors[f"{block}.ffn_{name}.weight"]
        recipe.add_ffn(weights, block, recipe.ffn_width)
    write_gguf(weights, tmp_path / "alternating.gguf", "Q8_0")

    trial = Trial(programs, tmp_path / "alternating.gguf", backend)
    trial()
    assert trial(CACHE, 2, "--miss", "copy", "--prefetch", "on")["guesses_used"]
