#!/usr/bin/env python3
"""Writes a twin: a random-weight GGUF with a published model's shapes and block formats, which any engine can load.

Feed it ids 1000, 1001, ... 9191, as `expert bench` does, and it routes with the locality of recorded traces. It has no
tokenizer. Its routers are far easier to predict than trained ones, so it says nothing about prefetch.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, GGUFWriter

from twins.geometry import MODELS
from twins.shapes import Geometry
from twins.weights import POOL_ELEMENTS, TwinWeights

VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}
SIGNED_KEYS = {"general.sampling.top_k"}


def write_header(geometry: Geometry, path: Path) -> None:
    writer = GGUFWriter(path, geometry.architecture)
    for name, value in geometry.keys.items():
        writer.add_key_value(name, value, GGUFValueType.INT32 if name in SIGNED_KEYS else VALUE_TYPES[type(value)])
    writer.add_tokenizer_model("none")
    for tensor in geometry.tensors:
        block_format = GGMLQuantizationType[tensor.block_format]
        writer.add_tensor_info(tensor.name, tensor.shape[::-1], np.dtype(np.float32), tensor.size_bytes, block_format)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def aligned(offset: int) -> int:
    return offset + -offset % GGUF_DEFAULT_ALIGNMENT


def write_twin(geometry: Geometry, out: Path, sparse: bool = False, pool_elements: int = POOL_ELEMENTS) -> None:
    """`out` appears only when it is whole. A sparse twin has the full length, but its tensors are a hole."""
    partial = out.with_name(f"{out.name}.{os.getpid()}.partial")
    weights = TwinWeights(geometry.architecture, pool_elements)
    try:
        write_header(geometry, partial)
        offset = aligned(partial.stat().st_size)
        with partial.open("r+b") as file:
            for tensor in geometry.tensors:
                if not sparse:
                    file.seek(offset)
                    file.writelines(weights.contents(tensor))
                offset = aligned(offset + tensor.size_bytes)
            file.truncate(offset)
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", choices=MODELS, help=", ".join(MODELS))
    parser.add_argument("out", type=Path, metavar="OUT.gguf")
    parser.add_argument("--layers", type=int, metavar="N", help="keep only the first N layers")
    parser.add_argument("--head", action="store_true", help="add the draft head, for expert bench --draft-acceptance")
    parser.add_argument("--sparse", action="store_true", help="write only the header, and a hole for the tensors")
    args = parser.parse_args()

    model = MODELS[args.model]
    layer_count = model.layer_count if args.layers is None else args.layers
    if not 1 <= layer_count <= model.layer_count:
        parser.error(f"--layers must be from 1 to {model.layer_count} for {args.model}")
    if not model.has_experts and not args.sparse:
        parser.error(f"{args.model} has no routing to imitate, so it needs --sparse")
    geometry = model.with_head if args.head else model.geometry
    if not geometry:
        parser.error(f"{args.model} has no twin with a head")
    try:
        write_twin(geometry(layer_count), args.out, args.sparse)
    except OSError as error:
        print(f"twin: cannot write {args.out}: {error.strerror}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
