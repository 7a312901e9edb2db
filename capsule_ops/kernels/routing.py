"""Allocates for the routing kernels and calls them. One set of passes serves every rule."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._precision import cast, saturate_float16
from . import backends
from .calls import Call, three_axes
from .settings import CHILDREN, EM, Settings, rule_fields

ROW_PADDING = 16  # kRowPadding in csrc/problem.h
# The kernels count these in 32 bits. Offsets and rows have 64.
MOST_CAPSULES, MOST_ENTRIES = 2**30, 2**26


class Inputs(NamedTuple):
    """With a window, the children and their activations are a map [N, H, W, C]."""

    children: Tensor  # [..., I, P*K], or with no weight the votes [..., I, J, P*D]
    weight: Tensor | None  # [T, J, K, D]
    activation: Tensor | None  # [..., I]
    logits: Tensor | None  # [..., I, J]
    parameters: Tensor | None  # [J, F]: what the rule learns for each parent
    coordinates: Tensor | None  # [I, P*D]; constant


Maybe = Sequence[Tensor | None]
GRADIENTS = 5  # the inputs that have one come first


class Layout:
    """The sizes of a call and its outputs. It reads only shapes, so it serves tracing too."""

    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        children, weight = inputs.children, inputs.weight
        self.inputs, self.settings = inputs, settings
        self.dtype = torch.float32
        for x in inputs:
            if x is not None and x.dtype == torch.float64:
                self.dtype = torch.float64
        if weight is None:
            self.rows = children.shape[:-3]
            self.C, self.J, self.D = children.shape[-3:]
            self.T, self.P, self.K = self.C, 1, 0
        else:
            self.rows = children.shape[:-2]
            self.T, self.J, self.K, self.D = weight.shape
            self.C, self.P = children.shape[-2], children.shape[-1] // self.K
        self.I = self.C
        if settings.window:
            kh, kw, sy, sx, py, px = settings.window
            N, H, W = self.rows
            self.rows = torch.Size((N, (H + 2 * py - kh) // sy + 1, (W + 2 * px - kw) // sx + 1))
            self.I = kh * kw * self.C

    def empty(self, *sizes: int) -> Tensor:
        return self.inputs.children.new_empty(sizes, dtype=self.dtype)

    def outputs(self) -> tuple[Tensor, Tensor]:
        """Room for the output, and for the couplings, which are empty unless asked for."""
        entries = rule_fields(self.settings.rule, self.P * self.D).outputs
        pairs = (*self.rows, self.I, self.J) if self.settings.return_couplings else (0,)
        return self.empty(*self.rows, self.J, entries), self.empty(*pairs)

    def state(self) -> Tensor:
        """Room for what forward saves: `kept` and `norms` in csrc/engine/job.h."""
        if not self.settings.save:
            return self.empty(0)
        kept = rule_fields(self.settings.rule, self.P * self.D).kept
        softmaxes = self.J if self.settings.over == CHILDREN else self.I
        rows = (math.prod(self.rows) + ROW_PADDING - 1) // ROW_PADDING * ROW_PADDING
        return self.empty(rows * len(self.settings.schedule) * (self.J * kept + 2 * softmaxes))

    def gradient(self, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Room for an input's gradient, in a layout that the kernels and autograd both like."""
        n = len(self.rows)
        if name == "logits":  # rows last, so that the kernels store whole vectors
            return x.new_empty((self.I, self.J, *self.rows), dtype=dtype).movedim(
                (0, 1), (n, n + 1)
            )
        if name == "weight" or (name == "children" and n <= 3):
            return torch.empty_like(x, dtype=dtype)
        if name == "children":  # `Call.view` must be able to merge the row axes without a copy
            return torch.empty_like(x.flatten(2, n - 1), dtype=dtype).view(x.shape)
        return x.new_empty(x.shape, dtype=dtype)


class Passes(Layout):
    """With `tangents`, every pass runs on dual numbers and returns its results' tangents."""

    def __init__(self, inputs: Inputs, settings: Settings, tangents: Maybe | None = None) -> None:
        super().__init__(inputs, settings)
        self._check_limits()
        self.backend = backends.for_routing(inputs.children)
        self.call = call = Call(self.backend, inputs.children.device, self.dtype)
        self.dual = tangents is not None
        window = tuple(settings.window) or (1, 1, 1, 1, 0, 0)
        rows = three_axes(self.rows)
        call.fields.update(
            settings._asdict(), dual=self.dual, rows=rows,
            map=tuple(inputs.children.shape[1:3]) if settings.window else rows[1:],
            kernel=window[:2], stride=window[2:4], padding=window[4:],
            C=self.C, T=self.T, J=self.J, P=self.P, K=self.K, D=self.D,
        )  # fmt: skip
        self.row_axes = n = len(self.rows)
        values = cast(self.dtype, *inputs)
        slopes = cast(self.dtype, *(tangents or [None] * GRADIENTS), None)
        if self.backend.target == "cuda":
            values[1], slopes[1] = _packed(values[1]), _packed(slopes[1])
        for name, x, tangent, axes in zip(
            Inputs._fields, values, slopes, (n, 3, n, n, 3, 3), strict=True
        ):
            call.view(name, x, axes, tangent)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        output, couplings = self._bind_outputs()
        saved = self.state()
        if self.rows.numel() % ROW_PADDING:
            saved.zero_()  # the kernels may leave padding unwritten, and it is an op's output
        self._run(saved, backward=False)
        return output, couplings, saved

    def backward(
        self,
        wanted: Sequence[bool],
        grad_output: Tensor,
        grad_couplings: Tensor | None,
        couplings: Tensor,
        saved: Tensor,
    ) -> list[Tensor]:
        if grad_couplings is not None:
            # With no saved state forward runs again, and must not write over its old output.
            own = couplings if saved.numel() else torch.empty_like(couplings)
            self.call.view("couplings", own, self.row_axes)
        return self._gradients(wanted, grad_output, grad_couplings, saved)

    def double_backward(
        self, wanted: Sequence[bool], grad_output: Tensor, grad_couplings: Tensor | None
    ) -> list[Tensor]:
        output, couplings = self._bind_outputs()
        gradients = self._gradients(wanted, grad_output, grad_couplings, self.empty(0))
        if self._saturates(self.inputs.children):
            output = saturate_float16(output)
        return [output, couplings, *gradients]

    def _bind_outputs(self) -> tuple[Tensor, Tensor]:
        output, couplings = self.outputs()
        self.call.view("output", output, self.row_axes)
        if self.settings.return_couplings and self.dual:
            self.call.view("couplings", torch.empty_like(couplings), self.row_axes, couplings)
        elif self.settings.return_couplings:
            self.call.view("couplings", couplings, self.row_axes)
        return output, couplings

    def _gradients(
        self,
        wanted: Sequence[bool],
        grad_output: Tensor,
        grad_couplings: Tensor | None,
        saved: Tensor,
    ) -> list[Tensor]:
        call, n = self.call, self.row_axes
        grad_output, grad_couplings = cast(self.dtype, grad_output, grad_couplings)
        call.view("grad_output", grad_output, n)
        call.view("grad_couplings", grad_couplings, n)
        found = {}
        for name, x, want in zip(Inputs._fields, self.inputs, wanted, strict=False):
            if x is None or not want:
                continue
            if name == "parameters":  # one for each row, to be summed
                gradient = self.empty(*self.rows, *x.shape)
            else:
                gradient = self.gradient(name, x, self.dtype)
            if 0 in self.rows or (self.settings.window and name in ("children", "activation")):
                gradient.zero_()
            call.view("grad_" + name, gradient, 3 if name == "weight" else n)
            found[name] = gradient, x
        self._run(saved, backward=True)
        return [
            self._narrow(name, *found[name]) if name in found else self.inputs.children.new_empty(0)
            for name in Inputs._fields[:GRADIENTS]
        ]

    def _narrow(self, name: str, gradient: Tensor, x: Tensor) -> Tensor:
        if name == "parameters":
            gradient = gradient.view(-1, *x.shape).sum(0)
        # Elsewhere an overflow stays infinite, for a loss scaler to see.
        if (self.dual or name == "activation") and self._saturates(x):
            gradient = saturate_float16(gradient)
        if gradient.dtype == x.dtype:
            return gradient
        return self.gradient(name, x, x.dtype).copy_(gradient)

    def _saturates(self, x: Tensor) -> bool:
        return self.settings.rule == EM and x.dtype == torch.float16

    def _run(self, saved: Tensor, backward: bool) -> None:
        if 0 in self.rows:
            return
        call, route, target = self.call, self.backend.module.route, self.backend.target
        # Recomputation and offloading may hand the state back at any address.
        if saved.data_ptr() % 64 or not saved.is_contiguous():
            saved = saved.clone(memory_format=torch.contiguous_format)
        call.fields.update(saved=saved.data_ptr() if saved.numel() else 0, saved_bytes=saved.nbytes)
        if not saved.is_cuda:
            route(target, call.fields, backward, call.allocate)
            return
        with torch.cuda.device(call.device):
            stream = torch.cuda.current_stream().cuda_stream
            call.fields.update(device=call.device.index, stream=stream)
            route(target, call.fields, backward, call.allocate)

    def _check_limits(self) -> None:
        counts = max(self.I, self.J, *self.settings.window)
        entries = max(self.P * self.K, self.P * self.D, self.K * self.D)
        if counts > MOST_CAPSULES or entries > MOST_ENTRIES:
            raise ValueError(
                f"I, J, stride and padding must be at most {MOST_CAPSULES}, and the entries of a "
                f"capsule or a weight matrix at most {MOST_ENTRIES}, got {counts} and {entries}"
            )


def _packed(weight: Tensor | None) -> Tensor | None:
    if weight is None or (weight.is_contiguous() and weight.data_ptr() % 16 == 0):
        return weight
    return weight.clone(memory_format=torch.contiguous_format)
