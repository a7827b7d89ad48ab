"""Compares one of our back ends with llama.cpp on a tiny model."""

from dataclasses import dataclass

import numpy as np
import pytest

from .model_files import ModelFiles
from .oracle import Expectation, Oracle, tolerance
from .programs import Programs
from .tiny_models import Recipe

# Prompt and decode tokens. The CPU's prompt is no multiple of a tile. The emulator can afford only the shortest
# that takes a prompt's fast kernels.
TOKEN_COUNTS = {"cpu": (45, 24), "emulated": (17, 6), "card": (45, 24)}

DEVICES = [pytest.param("emulated", marks=pytest.mark.emulated), pytest.param("card", marks=pytest.mark.card)]
EVERY_BACKEND = ["cpu", *DEVICES]


@dataclass(frozen=True)
class Comparison:
    """One file, one list of tokens, and what llama.cpp makes of them."""

    programs: Programs
    models: ModelFiles
    block_format: str
    backend: str
    tokens: list[int]
    prefill: int
    # llama.cpp's logits for the file, within twice their distance from those of the original F32 weights.
    same_file: Expectation
    # Its F32 logits for the very values in the file, within twice their distance from its quantised run. Four-bit
    # weights move the logits so far that a wrong kernel could pass `same_file`; here only activations are rounded.
    dequantized: Expectation

    def our_logits(self, recipe: Recipe) -> np.ndarray:
        model = self.models.path(recipe, self.block_format)
        return self.programs.logits(model, self.tokens, self.prefill, backend=self.backend)

    def check(self, logits: np.ndarray) -> None:
        self.same_file.check(logits)
        self.dequantized.check(logits)


@dataclass(frozen=True)
class Agreement:
    programs: Programs
    oracle: Oracle
    models: ModelFiles

    def check(self, recipe: Recipe, block_format: str, backend: str) -> None:
        comparison = self.prepare(recipe, block_format, backend)
        comparison.check(comparison.our_logits(recipe))

    def prepare(self, recipe: Recipe, block_format: str, backend: str) -> Comparison:
        model = self.models.path(recipe, block_format)
        dequantized_model = self.models.dequantized_path(recipe, block_format)
        prefill, decode_count = TOKEN_COUNTS[backend]
        tokens = self.oracle.clear_tokens(dequantized_model, prefill + decode_count, recipe.experts_used)

        same_file = self.oracle.expect(model, self.models.path(recipe), tokens, prefill)
        exact = self.oracle.logits(dequantized_model, tokens, prefill)
        dequantized = Expectation(exact, tolerance(same_file.logits, exact))
        return Comparison(self.programs, self.models, block_format, backend, tokens, prefill, same_file, dequantized)
