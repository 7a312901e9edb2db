"""The sizes of a routing call and its results. They need only shapes, so they serve tracing."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .settings import CHILDREN, PARENTS, Settings, rule_fields

ROW_PADDING = 16  # kRowPadding in csrc/problem.h
FEW_ROWS = 4  # up to this many, a CPU folds a row across its SIMD lanes


class Inputs(NamedTuple):
    """With a window, the children and their activations are a map [N, H, W, C]."""

    children: Tensor  # [..., I, P*K], or with no weight the votes [..., I, J, P*D]
    weight: Tensor | None  # [T, J, K, D], or [T, 1, K, D] where the logits give J
    activation: Tensor | None  # [..., I]
    logits: Tensor | None  # [..., I, J]
    parameters: Tensor | None  # [J, F]: what the rule learns for each parent
    coordinates: Tensor | None  # [I, P*D]; constant


Maybe = Sequence[Tensor | None]
GRADIENTS = 5  # the inputs that have one come first


def outline(inputs: Inputs) -> tuple:
    """All that a Layout needs of the inputs: two shapes, the logits' J, and the working dtype."""
    children, weight, _, logits, _, _ = inputs
    dtype = torch.float32
    for x in inputs:
        if x is not None and x.dtype == torch.float64:
            dtype = torch.float64
    matrices = None if weight is None else weight.shape
    return children.shape, matrices, None if logits is None else logits.size(-1), dtype


class Layout:
    def __init__(self, shapes: tuple, settings: Settings) -> None:
        children, weight, parents, self.dtype = shapes
        self.settings = settings
        if weight is None:
            self.rows = tuple(children[:-3])
            self.C, self.J, self.D = children[-3:]
            self.T, self.P, self.K = self.C, 1, 0
        else:
            self.rows = tuple(children[:-2])
            self.T, self.J, self.K, self.D = weight
            self.C, self.P = children[-2], children[-1] // self.K
        self.shared_votes = parents is not None and parents != self.J
        self.I, self.J = self.C, self.J if parents is None else parents
        if settings.window:
            kh, kw, sy, sx, py, px = settings.window
            N, H, W = self.rows
            self.rows = N, (H + 2 * py - kh) // sy + 1, (W + 2 * px - kw) // sx + 1
            self.I = kh * kw * self.C

        fields = rule_fields(settings.rule, self.P * self.D)
        self.output = (*self.rows, self.J, fields.outputs)
        self.couplings = (*self.rows, self.I, self.J) if settings.return_couplings else None
        # What forward saves: `kept` and `norms` in csrc/engine/job.h.
        softmaxes = self.J if settings.over == CHILDREN else self.I
        norms = len(settings.schedule) - (settings.over == PARENTS and parents is None)
        each = len(settings.schedule) * self.J * fields.kept + norms * 2 * softmaxes
        rows = math.prod(self.rows)
        padded = (rows + ROW_PADDING - 1) // ROW_PADDING * ROW_PADDING
        self.state = (padded * each,) if settings.save else None
        self.state_of_rows = rows * each

    @functools.cached_property
    def narrow(self) -> bool:
        """Whether 8 lanes are enough. The fewest rows can fill 16 with their children."""
        rows = math.prod(self.rows)
        return rows <= 8 and not (rows <= FEW_ROWS and self.T == self.I)

    def gradient(self, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Room for an input's gradient, in a layout that the kernels and autograd both like."""
        n = len(self.rows)
        if name == "weight" or (name == "children" and n <= 3):
            return torch.empty_like(x, dtype=dtype)
        if name == "children":  # a kernel's view must be able to merge the row axes without a copy
            return torch.empty_like(x.flatten(2, n - 1), dtype=dtype).view(x.shape)
        if name == "logits":  # rows last, so that the kernels store whole vectors
            rows_last = x.new_empty((self.I, self.J, *self.rows), dtype=dtype)
            return rows_last.movedim((0, 1), (n, n + 1))
        return x.new_empty(x.shape, dtype=dtype)
