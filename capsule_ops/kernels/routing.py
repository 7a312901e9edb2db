"""Allocates for the routing kernels and calls them. One set of passes serves every rule.

A small layer spends most of its time here, so what follows from shapes and options is cached.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._precision import saturate_float16
from . import backends
from .layout import GRADIENTS, Inputs, Layout, Maybe, outline
from .memory import converted, fresh
from .settings import EM, Settings

# The kernels count these in 32 bits. Offsets and rows have 64.
MOST_CAPSULES, MOST_ENTRIES = 2**30, 2**26
_WITHOUT_ROWS = frozenset(["weight", "grad_weight", "parameters", "coordinates"])


@functools.lru_cache(maxsize=256)
def _plan(shapes: tuple, integers: tuple, numbers: tuple) -> tuple[Layout, dict[str, object]]:
    """The layout, and the fields of csrc/problem.h that it settles."""
    settings = Settings.unpack(integers, numbers)
    layout = Layout(shapes, settings)
    sizes = {name: getattr(layout, name) for name in "CTJPKD"}
    counts = max(layout.I, layout.J, *settings.window)
    entries = max(layout.P * layout.K, layout.P * layout.D, layout.K * layout.D)
    if counts > MOST_CAPSULES or entries > MOST_ENTRIES:
        raise ValueError(
            f"I, J, stride and padding must be at most {MOST_CAPSULES}, and the entries of a "
            f"capsule or a weight matrix at most {MOST_ENTRIES}, got {counts} and {entries}"
        )
    rows = (1,) * (3 - len(layout.rows)) + layout.rows
    rows = (*rows[:2], math.prod(rows[2:]))  # as `Passes._bind` merges them
    window = tuple(settings.window) or (1, 1, 1, 1, 0, 0)
    return layout, dict(
        settings._asdict(), **sizes, float64=layout.dtype == torch.float64, rows=rows,
        map=tuple(shapes[0][1:3]) if settings.window else rows[1:],
        kernel=window[:2], stride=window[2:4], padding=window[4:],
    )  # fmt: skip


class Passes:
    """With `tangents`, every pass runs on dual numbers and returns its results' tangents.

    A result that is not asked for is None.
    """

    def __init__(
        self,
        inputs: Inputs,
        integers: Sequence[int],
        numbers: Sequence[float],
        tangents: Maybe | None = None,
    ) -> None:
        self.layout, fields = _plan(outline(inputs), tuple(integers), tuple(numbers))
        self.fields = fields.copy()
        self.fields["dual"] = self.dual = tangents is not None
        self.backend = backends.for_routing(inputs.children)
        self.inputs = inputs
        self.alive: list[Tensor | None] = []  # what the fields point into
        slopes = [*(tangents or [None] * GRADIENTS), None]
        if self.backend.target == "cuda":
            inputs = inputs._replace(weight=self._for_gpu(inputs.weight))
            slopes[1] = self._for_gpu(slopes[1])
        elif self.layout.shared_votes:
            self.fields["shared_votes"] = True
        self.bound: Any = inputs  # as the kernels see them
        for name, x, tangent in zip(Inputs._fields, inputs, slopes, strict=True):
            if x is not None:
                self._bind(name, x, tangent)

    def forward(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        layout = self.layout
        output, couplings = self._outputs()
        saved = None if layout.state is None else self._empty(layout.state)
        if saved is not None and layout.state_of_rows < saved.numel():
            saved[layout.state_of_rows :].zero_()  # it may go unwritten, and is an op's output
        self._run(saved, backward=False)
        return output, couplings, saved

    def backward(
        self,
        wanted: Sequence[bool],
        grad_output: Tensor,
        grad_couplings: Tensor | None,
        couplings: Tensor | None,
        saved: Tensor | None,
    ) -> list[Tensor | None]:
        if saved is not None and not saved.numel():
            saved = None
        if grad_couplings is not None:
            # With no saved state forward runs again, and must not write over its old output.
            if saved is None or couplings is None:
                couplings = self._empty(grad_couplings.shape)
            self._bind("couplings", couplings)
        return self._gradients(wanted, grad_output, grad_couplings, saved)

    def double_backward(
        self, wanted: Sequence[bool], grad_output: Tensor, grad_couplings: Tensor | None
    ) -> list[Tensor | None]:
        output, couplings = self._outputs()
        gradients = self._gradients(wanted, grad_output, grad_couplings, None)
        if self._saturates(self.inputs.children):
            output = saturate_float16(output)
        return [output, couplings, *gradients]

    def _outputs(self) -> tuple[Tensor, Tensor | None]:
        self._bind("output", output := self._empty(self.layout.output))
        if self.layout.couplings is None:
            return output, None
        couplings = self._empty(self.layout.couplings)
        if self.dual:
            self._bind("couplings", self._empty(self.layout.couplings), couplings)
        else:
            self._bind("couplings", couplings)
        return output, couplings

    def _gradients(
        self,
        wanted: Sequence[bool],
        grad_output: Tensor,
        grad_couplings: Tensor | None,
        saved: Tensor | None,
    ) -> list[Tensor | None]:
        layout = self.layout
        self._bind("grad_output", grad_output)
        if grad_couplings is not None:
            self._bind("grad_couplings", grad_couplings)
        found = []
        for n, x in enumerate(self.inputs[:GRADIENTS]):
            if x is None or not wanted[n]:
                continue
            name = Inputs._fields[n]
            if name == "parameters":  # one for each row, to be summed
                gradient = self._empty((*layout.rows, *x.shape))
            else:
                gradient = fresh(layout.gradient(name, self.bound[n], layout.dtype))
            if 0 in layout.rows or (layout.settings.window and name in ("children", "activation")):
                gradient.zero_()
            self._bind("grad_" + name, gradient)
            found.append((n, name, gradient, x))
        self._run(saved, backward=True)
        gradients: list[Tensor | None] = [None] * GRADIENTS
        for n, name, gradient, x in found:
            gradients[n] = self._narrow(name, gradient, x)
        return gradients

    def _narrow(self, name: str, gradient: Tensor, x: Tensor) -> Tensor:
        """Gives a gradient its input's shape and dtype."""
        if name == "parameters":
            gradient = gradient.view(-1, *x.shape).sum(0)
        if name == "weight" and self.layout.shared_votes:
            gradient = gradient.sum_to_size(x.shape)
        if gradient.dtype == x.dtype and (name != "weight" or self.bound.weight is x):
            return gradient
        # Elsewhere an overflow stays infinite, for a loss scaler to see.
        if (self.dual or name == "activation") and self._saturates(x):
            gradient = saturate_float16(gradient)
        return fresh(self.layout.gradient(name, x, x.dtype)).copy_(gradient)

    def _saturates(self, x: Tensor) -> bool:
        return self.layout.settings.rule == EM and x.dtype == torch.float16

    def _for_gpu(self, weight: Tensor | None) -> Tensor | None:
        """Packed and aligned, with a matrix for each parent."""
        if weight is None:
            return None
        if weight.is_contiguous() and weight.data_ptr() % 16 == 0 and not self.layout.shared_votes:
            return weight
        whole = weight.expand(-1, self.layout.J, -1, -1)
        return whole.clone(memory_format=torch.contiguous_format)

    def _empty(self, sizes: Sequence[int]) -> Tensor:
        return fresh(self.inputs.children.new_empty(sizes, dtype=self.layout.dtype))

    def _bind(self, name: str, x: Tensor, tangent: Tensor | None = None) -> None:
        """Passes x in the working dtype, with its row axes made three."""
        layout = self.layout
        axes = 3 if name in _WITHOUT_ROWS else len(layout.rows)
        x = converted(x, layout.dtype)
        if axes > 3:  # outputs are laid out so that this never copies one
            x = x.flatten(2, axes - 1)
        if tangent is not None:
            tangent = converted(tangent, layout.dtype).reshape(x.shape)
            if tangent.stride() != x.stride():
                x, tangent = x.contiguous(), tangent.contiguous()
        self.alive += x, tangent
        strides = (0,) * (3 - axes) + x.stride()
        self.fields[name] = x.data_ptr(), 0 if tangent is None else tangent.data_ptr(), strides

    def _allocate(self, size: int) -> int:
        """Scratch comes from torch, whose allocator knows about streams and CUDA graphs."""
        scratch = fresh(self.inputs.children.new_empty(size, dtype=torch.uint8))
        self.alive.append(scratch)
        return scratch.data_ptr()

    def _run(self, saved: Tensor | None, backward: bool) -> None:
        if 0 in self.layout.rows:
            return
        backend, fields, children = self.backend, self.fields, self.inputs.children
        fields["workers"], fields["room"] = backend.worker_count(), backend.room
        if saved is not None:
            # Recomputation and offloading may hand the state back at any address.
            if saved.data_ptr() % 64 or not saved.is_contiguous():
                saved = saved.clone(memory_format=torch.contiguous_format)
            fields["saved"], fields["saved_bytes"] = saved.data_ptr(), saved.nbytes
        if not children.is_cuda:
            target = backend.narrow if backend.narrow and self.layout.narrow else backend.target
            backend.module.route(target, fields, backward, self._allocate)
            return
        with torch.cuda.device(children.device):
            fields["device"] = children.device.index
            fields["stream"] = torch.cuda.current_stream().cuda_stream
            backend.module.route(backend.target, fields, backward, self._allocate)
