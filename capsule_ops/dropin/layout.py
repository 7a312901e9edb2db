"""Tensor layouts, written as strings of letters in row-major order.

"njd" stands for [N, J, D], and equally for [N, J * D] or [N, 1, J, D, 1].
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, permutations
from operator import mul

from torch import Tensor

ROWS = 0  # in a shape, stands for the batch size of the call
Sizes = Mapping[str, int]


@dataclass(frozen=True)
class View:
    """Reshape, permute, reshape. A step that would change nothing is None."""

    split: tuple[int, ...] | None = None
    order: tuple[int, ...] | None = None
    merged: tuple[int, ...] | None = None

    def apply(self, x: Tensor, rows: int) -> Tensor:
        if self.split is not None:
            x = x.reshape([size or rows for size in self.split])
        if self.order is not None:
            x = x.permute(self.order)
        if self.merged is not None:
            x = x.reshape([size or rows for size in self.merged])
        return x

    def code(self, name: str) -> str:
        if self.split is not None:
            name += f".reshape({', '.join(str(size or 'N') for size in self.split)})"
        if self.order is not None:
            name += f".permute{self.order}"
        if self.merged is not None:
            name += f".reshape({', '.join(str(size or 'N') for size in self.merged)})"
        return name


def arrange(shape: Sequence[int], order: str, sizes: Sizes, target: str, free: str = "") -> View:
    """The view of a tensor laid out as `order` that has one axis for each word of `target`.

    Letters that `order` lacks count as size 1. The `free` letter may have any size in later calls.
    """
    words = ["".join(c for c in word if c in order) for word in target.split()]

    def size(letters: str) -> int:
        if "n" in letters:
            return ROWS
        return -1 if free and free in letters else math.prod(sizes[c] for c in letters)

    split, merged = tuple(map(size, order)), tuple(map(size, words))
    ready = tuple(shape) == tuple(sizes[c] for c in order)
    permutation = tuple(order.index(c) for c in "".join(words))
    if permutation == tuple(range(len(order))):
        return View() if ready and split == merged else View(merged)
    moved = tuple(split[axis] for axis in permutation)
    return View(None if ready else split, permutation, None if moved == merged else merged)


def orders(letters: str, sizes: Sizes, before_rows: int = 1) -> Iterator[str]:
    """Every order of the letters that matter, with `before_rows` numbers' worth ahead of n."""
    for order in permutations(c for c in letters if c == "n" or sizes[c] > 1):
        if (
            "n" not in order
            or math.prod(sizes[c] for c in order[: order.index("n")]) == before_rows
        ):
            yield "".join(order)


def aligned(shape: Sequence[int], order: str, sizes: Sizes, divisible: str) -> bool:
    """Whether no letter but `divisible` spans two axes of the shape."""
    edges = [1, *accumulate((sizes[c] for c in order), mul)]
    place = order.find(divisible)
    low, high = edges[place : place + 2] if place >= 0 else (1, 1)
    return all(
        edge in edges or (edge % low == 0 and high % edge == 0) for edge in accumulate(shape, mul)
    )


def spans(shape: Sequence[int]) -> set[int]:
    """The products of neighbouring axes."""
    return {size for start in range(len(shape)) for size in accumulate(shape[start:], mul)}
