"""Finds what a layer returned among the results of a plan."""

from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from .facts import is_plain
from .plan import Refusal
from .probe import Run
from .results import Output

# The largest difference that counts as equal, relative to a tensor's largest entry. In float64 only
# a stray epsilon makes a difference at all; the nearest other rules differ a hundred times more.
TOLERANCE = 1e-4


def difference(expected: Tensor, got: Tensor, floor: float = 1e-300) -> float:
    if expected.shape != got.shape:
        return torch.inf
    scale = expected.detach().abs().max().clamp_min(floor)
    return ((expected - got).detach().abs().max() / scale).nan_to_num(torch.inf).item()


def explain(run: Run, other: Run, results: dict[str, Tensor]) -> tuple[Output, ...]:
    """Finds each leaf of the run among the results; `other` is a run at another batch size."""
    if run.skeleton != other.skeleton:
        raise Refusal("returns other things at another batch size")
    stored = run.skeleton[2][1][1]
    outputs = []
    for leaf, twin in zip(run.leaves, other.leaves, strict=True):
        output = _tensor(leaf, twin, results) if isinstance(leaf, Tensor) else None
        if is_plain(leaf) and leaf == twin:
            output = Output(constant=leaf)
        elif is_plain(leaf) and (leaf, twin) == (run.rows, other.rows):
            output = Output("rows")
        if output is None:
            what = f"an output or a stored value ({', '.join(stored)})" if stored else "an output"
            raise Refusal(f"is close to a known rule, but {what} differs from all that rule gives")
        outputs.append(output)
    return tuple(outputs)


def _tensor(leaf: Tensor, twin: Any, results: dict[str, Tensor]) -> Output | None:
    if not leaf.is_floating_point() or leaf.dim() != twin.dim():
        return None
    shape = tuple(a if a == b else -1 for a, b in zip(leaf.shape, twin.shape, strict=True))
    memory = tuple(sorted(range(leaf.dim()), key=leaf.stride().__getitem__, reverse=True))
    for name, x in results.items():
        if x.numel() != leaf.numel():
            continue
        for order in permutations(range(x.dim())):
            if difference(leaf, x.permute(order).reshape(leaf.shape)) <= TOLERANCE:
                return Output(
                    name,
                    None if order == tuple(range(x.dim())) else order,
                    shape,
                    None if leaf.is_contiguous() else memory,
                    detached=not leaf.requires_grad,
                )
    return None
