"""What the assembly of AMD's and Intel's compilers says about a kernel."""

import re
from typing import NamedTuple

LABEL = re.compile(r"^(?:\w+ )?<?((?:BB|L)\d+)>?:")
BRANCH = re.compile(r"\b(?:s_c?branch\w*|while|goto\S*|jmpi)\s.*?\b((?:BB|L)\d+)\b")
PRODUCT = re.compile(r"\bv_wmma_|\bv_dot[48]|\bdpas\.|\bdp4a\b")
# AMD's instructions are indented. Intel's have their width in brackets.
INSTRUCTION = re.compile(r"^\s+[a-z]\w*_\w|^(?:\(\S+\))?\s+[a-z][\w.]* +\(\d+")


class Counts(NamedTuple):
    instructions: int
    hot_loop: int
    products: int  # matrix and dot-product instructions in the hot loop


class Report(NamedTuple):
    kernel: str
    variant: str
    registers: int
    scratch_bytes: int
    spills: int
    counts: Counts
    listing: str  # the file with the assembly, if it is kept


def count_instructions(assembly: str) -> Counts:
    """The hot loop is the shortest of those with the most products. Where no loop has any, it is the whole kernel."""
    products_before = [0]  # each instruction
    labels: dict[str, int] = {}
    loops: list[tuple[int, int]] = []
    for line in assembly.splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(products_before) - 1
        elif INSTRUCTION.match(line):
            products_before.append(products_before[-1] + bool(PRODUCT.search(line)))
            if (branch := BRANCH.search(line)) and branch[1] in labels:
                start = labels[branch[1]]
                loops.append((len(products_before) - 1 - start, products_before[-1] - products_before[start]))
    total = len(products_before) - 1
    if total == 0:
        raise ValueError(f"found no instruction in a listing that begins {assembly[:200]!r}")
    with_products = [loop for loop in loops if loop[1] > 0]
    length, products = min(with_products, key=lambda loop: (-loop[1], loop[0]), default=(total, products_before[-1]))
    return Counts(total, length, products)
