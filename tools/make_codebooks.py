#!/usr/bin/env python3
"""Print src/formats/codebooks.inc, from the codebooks that the `gguf` package publishes."""

import gguf.quants
import numpy as np

HEADER = """\
// The codebooks of the IQ types, as published in the gguf package (MIT licence, copyright the ggml authors).
// Made by tools/make_codebooks.py. An entry is a word of formats/table_runs.h, whose nibbles rank the magnitudes."""


def entries(name: str) -> list[int]:
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    return [sum(int(rank) << (column % 4 * 8 + column // 4 * 4) for column, rank in enumerate(row)) for row in ranks]


def main() -> None:
    print(HEADER)
    for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"):
        print(f"// {name}")
        words = entries(name)
        for first in range(0, len(words), 10):
            print(" ".join(f"{word:#010x}," for word in words[first : first + 10]))


if __name__ == "__main__":
    main()
