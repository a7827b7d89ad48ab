"""A value of each form that a type of the OpenAI or Anthropic SDK allows, with a made-up word in every free text."""

import itertools
import types
import typing
from collections.abc import Iterator

import typing_extensions as extensions

WRAPPERS = (extensions.Required, extensions.NotRequired, extensions.Annotated)
SCALARS = {bool: False, int: 7, float: 0.5}


def samples(hint, skipped_keys: frozenset[str]) -> list:
    """Every member of every union is in some sample. Free texts are None until `fill`."""
    origin, arguments = extensions.get_origin(hint), extensions.get_args(hint)
    if origin in WRAPPERS:
        return samples(arguments[0], skipped_keys)
    if origin in (typing.Union, types.UnionType):
        return [sample for member in arguments for sample in samples(member, skipped_keys)]
    if origin in (typing.Literal, extensions.Literal):
        return [arguments[0]]
    if extensions.is_typeddict(hint):
        hints = {key: member for key, member in extensions.get_type_hints(hint).items() if key not in skipped_keys}
        forms = {key: found for key, member in hints.items() if (found := samples(member, skipped_keys))}
        count = max(map(len, forms.values()), default=1)
        return [{key: found[i % len(found)] for key, found in forms.items()} for i in range(count)]
    if hint is object or origin is dict:
        return [{"key": None}]
    if hint is str:
        return [None]
    if hint in SCALARS:
        return [SCALARS[hint]]
    is_list = origin is not None and origin.__name__ in ("list", "Iterable", "Sequence", "SequenceNotStr")
    return [[sample] for sample in samples(arguments[0], skipped_keys)] if is_list else []


def fill(sample, words: dict[str, tuple[str, ...]], path: tuple[str, ...] = (), numbers: Iterator | None = None):
    """Adds each word to `words`, with the types and keys that lead to it."""
    numbers = numbers or itertools.count()
    if isinstance(sample, dict):
        own = (sample["type"],) if isinstance(sample.get("type"), str) else ()
        return {key: fill(member, words, (*path, *own, key), numbers) for key, member in sample.items()}
    if isinstance(sample, list):
        return [fill(item, words, path, numbers) for item in sample]
    if sample is not None:
        return sample
    word = f"w{next(numbers)}z"
    words[word] = path
    return word
