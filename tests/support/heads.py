"""Tiny models with draft heads. Each is its recipe, and then its head's where that is a file of its own."""

from dataclasses import replace

from .architectures import MODELS
from .chat_models import CHATTY_GEMMA, CHATTY_QWEN, GEMMA, QWEN
from .model_files import ModelFiles
from .tiny_gemma import Gemma4Assistant

# A random head would never be right. These guess one of two tokens, to which a test can hold the model.
A, B = 70, 71
HEADS = {
    "qwen35moe": (replace(MODELS["qwen35moe"], has_head=True, head_guesses=(A, B)),),
    "qwen35": (replace(MODELS["qwen35moe"], has_head=True, head_guesses=(A, B), expert_count=0),),
    **{
        name: (MODELS[name], Gemma4Assistant.of(MODELS[name], head_guesses=(A, B)))
        for name in ("gemma4", "gemma4-shared-kv")
    },
}

# These guess the letters a and b.
QWEN_LETTERS, GEMMA_LETTERS = (tuple(map(each.tokens.index, "ab")) for each in (QWEN, GEMMA))
CHATTY_HEADS = {
    "qwen35moe": (replace(CHATTY_QWEN, recipe=replace(CHATTY_QWEN.recipe, has_head=True, head_guesses=QWEN_LETTERS)),),
    "gemma4": (CHATTY_GEMMA, Gemma4Assistant.of(CHATTY_GEMMA.recipe, head_guesses=GEMMA_LETTERS)),
}


def model_flags(models: ModelFiles, recipes: tuple) -> tuple:
    paths = [models.path(recipe, "Q8_0") for recipe in recipes]
    return tuple(word for pair in zip(("-m", "-md"), paths, strict=False) for word in pair)
