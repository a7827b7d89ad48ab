"""The file that a row runs on."""

import sys
from dataclasses import dataclass
from pathlib import Path

from gguf import GGUFReader

from comparison.table import Twin
from harness.running import BenchError
from twin import write_twin
from twins.geometry import MODELS


@dataclass(frozen=True)
class Model:
    path: Path
    is_twin: bool
    layer_count: int
    expert_count: int
    trained_context: int
    has_head: bool = False


def twin_path(twin: Twin, folder: Path, sparse: bool = False) -> Path:
    """Writes the twin unless it is in the folder already."""
    path = folder / f"{twin.name}-{twin.layer_count}{'-head' if twin.has_head else ''}.gguf"
    geometry = MODELS[twin.name].with_head if twin.has_head else MODELS[twin.name].geometry
    assert geometry
    if not path.exists():
        if not sparse:
            print(f"writing {path}", file=sys.stderr)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_twin(geometry(twin.layer_count), path, sparse)
        except OSError as error:
            raise BenchError(f"cannot write {path}: {error.strerror}") from error
    return path


def read_model(path: Path) -> Model:
    try:
        fields = GGUFReader(path).fields
        architecture = fields["general.architecture"].contents()
        blocks, experts, context = (
            fields[f"{architecture}.{key}"].contents() for key in ("block_count", "expert_count", "context_length")
        )
        head = fields.get(f"{architecture}.nextn_predict_layers")
        head_blocks = head.contents() if head else 0
    except KeyError as error:
        raise BenchError(
            f"{path} has no {error.args[0]}: name a model with routed experts, or its first shard"
        ) from error
    except (OSError, ValueError, IndexError) as error:
        raise BenchError(f"cannot read {path}: {error}") from error
    return Model(path, "tokenizer.ggml.tokens" not in fields, blocks - head_blocks, experts, context, head_blocks > 0)
