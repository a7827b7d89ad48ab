#!/usr/bin/env python3
"""Prints codebooks.h, from the grids in the gguf package: kernels/ops/make_codebooks.py > kernels/ops/codebooks.h"""

import textwrap

import numpy as np
from gguf import quants

HEAD = """\
/* The codebooks of the IQ1, IQ2 and IQ3 formats, for every back end. Written by make_codebooks.py.
 * The values are from the gguf package of llama.cpp: MIT License, Copyright (c) 2023 Georgi Gerganov.
 *
 * A code gives the magnitudes of a few weights, each as its index among the format's levels.
 *   IQ3   4 weights. Nibble n is weight n.
 *   IQ2   8 weights. The low two bits of nibble n are weight n, and the high two are weight n + 4.
 *   IQ1   As IQ2, but the levels have their signs. IQ1_M uses the codes of IQ1_S. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define CODEBOOK static const __device__ __attribute__((aligned(64))) uint16_t
#else
#define CODEBOOK static const __attribute__((aligned(64))) uint16_t
#endif

/* clang-format off */"""

SHIFTS = {4: [0, 4, 8, 12], 8: [0, 4, 8, 12, 2, 6, 10, 14]}


def codebook(name: str) -> str:
    source = getattr(quants, name)
    source.init_grid()
    grid = source.grid.reshape(source.grid_shape)
    codes = (np.searchsorted(source.grid_map, grid) << SHIFTS[grid.shape[1]]).sum(axis=1)
    listing = textwrap.wrap(" ".join(f"0x{code:04x}," for code in codes), 116)
    return "\n".join(
        [
            f"#define {name}_LEVELS {', '.join(map(str, source.grid_map))}",
            f"CODEBOOK {name.lower()}_codes[{len(codes)}] = {{",
            *(f"    {line}" for line in listing),
            "};",
        ]
    )


if __name__ == "__main__":
    print(HEAD, *map(codebook, ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]), sep="\n\n")
    print("/* clang-format on */")
