"""Allocates for the routing kernels and calls them. One set of passes serves every rule."""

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

    def outputs(self, dual: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Room for the output, the couplings (empty unless asked for) and the saved state."""
        fields = rule_fields(self.settings.rule, self.P * self.D)
        rows = 1
        for size in self.rows:
            rows = rows * size
        softmaxes = self.J if self.settings.over == CHILDREN else self.I
        state = len(self.settings.schedule) * (self.J * fields.kept + 2 * softmaxes)
        pairs = (*self.rows, self.I, self.J) if self.settings.return_couplings else (0,)
        return (
            self.empty(*self.rows, self.J, fields.outputs),
            self.empty(*pairs),
            self.empty((rows + ROW_PADDING - 1) // ROW_PADDING * ROW_PADDING * state * (1 + dual)),
        )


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
        values[1], slopes[1] = _packed(values[1]), _packed(slopes[1])
        for name, x, tangent, axes in zip(
            Inputs._fields, values, slopes, (n, 3, n, n, 3, 3), strict=True
        ):
            call.view(name, x, axes, tangent)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        output, couplings, saved = self.outputs(self.dual)
        tangent = torch.empty_like(couplings) if self.dual else None
        self.call.view("output", output, self.row_axes)
        if self.settings.return_couplings:
            self.call.view("couplings", couplings, self.row_axes, tangent)
        if self.rows.numel() % ROW_PADDING and not self.dual:
            saved.zero_()  # the kernels may leave padding unwritten, and it is an op's output
        self._run(saved, backward=False)
        if self.dual and self._saturates(self.inputs.children):
            output = saturate_float16(output)
        return output, couplings if tangent is None else tangent, saved

    def backward(
        self,
        grad_output: Tensor,
        grad_couplings: Tensor | None,
        couplings: Tensor | None,  # None: those that `forward` has just made
        saved: Tensor,
        wanted: Sequence[bool],
    ) -> list[Tensor]:
        call, n, inputs = self.call, self.row_axes, self.inputs
        call.view("grad_output", grad_output.to(self.dtype), n)
        if grad_couplings is not None:
            call.view("grad_couplings", grad_couplings.to(self.dtype), n)
            call.view("couplings", couplings, n)
        gradients = []
        for name, x, want in zip(Inputs._fields, inputs, wanted, strict=False):
            if x is None or not want:
                gradients.append(inputs.children.new_empty(0))
                continue
            gradient = self.empty(*(self.rows if name == "parameters" else ()), *x.shape)
            if 0 in self.rows or (self.settings.window and name in ("children", "activation")):
                gradient.zero_()
            call.view("grad_" + name, gradient, 3 if name == "weight" else n)
            gradients.append(gradient)
        self._run(saved, backward=True)
        return [
            self._narrow(name, gradient, x) if x is not None and want else gradient
            for name, gradient, x, want in zip(
                Inputs._fields, gradients, inputs, wanted, strict=False
            )
        ]

    def _narrow(self, name: str, gradient: Tensor, x: Tensor) -> Tensor:
        if name == "parameters":
            gradient = gradient.view(-1, *x.shape).sum(0)
        # Elsewhere an overflow stays infinite, for a loss scaler to see.
        if (self.dual or name == "activation") and self._saturates(x):
            gradient = saturate_float16(gradient)
        return gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)

    def _saturates(self, x: Tensor) -> bool:
        return self.settings.rule == EM and x.dtype == torch.float16

    def _run(self, saved: Tensor, backward: bool) -> None:
        if 0 in self.rows:
            return
        call, route, target = self.call, self.backend.module.route, self.backend.target
        # Recomputation and offloading may hand the state back at any address.
        if saved.data_ptr() % 64 or not saved.is_contiguous():
            saved = saved.clone(memory_format=torch.contiguous_format)
        call.fields.update(saved=saved.data_ptr(), saved_bytes=saved.nbytes)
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
