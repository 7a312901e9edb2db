"""Convolutional vector capsules, as in SegCaps and 3D-UCaps."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Device, Size, count, counts
from .dynamic import DynamicRoutingModule, Routed, weight_std


class _ConvCapsules(DynamicRoutingModule):
    """Map `[N, I, K, *grid]` to `[N, J, D, *grid']`.

    A convolution turns each of the I child types into J votes at every output position, and each
    position routes its own votes. `weight` is `[*kernel, I, J, K, D]`.

    Args:
        in_types, in_size, out_types, out_size: I, K, J and D.
        kernel_size, stride, padding, dilation, output_padding: as in torch's convolutions.
            Only the transposed layers take an `output_padding`.
        share_types: every child type uses the same kernel; the I of `weight` is 1.
        bias: learn a `[J, D]` term of every sum.
        learn_logits: learn the starting logits `[I, J]`.

    The other options are those of `capsule_ops.dynamic_routing`.
    """

    axes: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_types: int,
        in_size: int,
        out_types: int,
        out_size: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        output_padding: Size = 0,
        iterations: int = 3,
        share_types: bool = False,
        bias: bool = False,
        learn_logits: bool = False,
        softmax_over: str = "parents",
        detach_votes: bool = False,
        leaky: bool = False,
        agreement: str = "dot",
        accumulate: bool = True,
        squash_offset: float = 1.0,
        squash_eps: float = 0.0,
        squash_output: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.in_types = count("in_types", in_types)
        self.in_size = count("in_size", in_size)
        self.out_types = count("out_types", out_types)
        self.out_size = count("out_size", out_size)
        self.kernel_size = counts("kernel_size", kernel_size, self.axes)
        self.stride = counts("stride", stride, self.axes)
        self.padding = counts("padding", padding, self.axes, least=0)
        self.dilation = counts("dilation", dilation, self.axes)
        self.output_padding = counts("output_padding", output_padding, self.axes, least=0)
        if any(self.output_padding) and not self.transposed:
            raise ValueError(f"output_padding is for transposed layers only, got {output_padding}")
        self.share_types = share_types
        kernels = 1 if share_types else in_types
        super().__init__(
            in_types, out_types, out_size, iterations,
            bias=bias, learn_logits=learn_logits, softmax_over=softmax_over,
            detach_votes=detach_votes, leaky=leaky, agreement=agreement, accumulate=accumulate,
            squash_offset=squash_offset, squash_eps=squash_eps, squash_output=squash_output,
            weight_shape=(*self.kernel_size, kernels, out_types, in_size, out_size),
            device=device, dtype=dtype,
        )  # fmt: skip

    def initial_std(self) -> float:
        taps = math.prod(self.kernel_size) / (math.prod(self.stride) if self.transposed else 1)
        sizes = self.in_types, self.out_types, self.out_size
        return weight_std(*sizes, self.softmax_over, self.leaky) / math.sqrt(max(taps, 1))

    def votes(self, u: Tensor) -> Tensor:
        """`[N, I, K, *grid]` -> `[N, *grid', I, J, D]`, a view of the convolution's output."""
        self.check_input("u", u, "N", self.in_types, self.in_size, *"ZHW"[-self.axes :])
        groups = 1 if self.share_types else self.in_types
        kernel = self.weight.movedim((-4, -3, -1, -2), (0, 1, 2, 3))  # [groups, J, D, K, *kernel]
        x = u.flatten(0, 1) if self.share_types else u.flatten(1, 2)
        if self.transposed:
            kernel = kernel.flatten(1, 2).transpose(1, 2).flatten(0, 1)  # [groups K, J D, *kernel]
            y = getattr(F, f"conv_transpose{self.axes}d")(
                x,
                kernel,
                None,
                self.stride,
                self.padding,
                self.output_padding,
                groups,
                self.dilation,
            )
        else:
            y = getattr(F, f"conv{self.axes}d")(
                x, kernel.flatten(0, 2), None, self.stride, self.padding, self.dilation, groups
            )
        grid = [y.shape[2 + axis] for axis in range(self.axes)]
        votes: Tensor = y.reshape(u.shape[0], self.in_types, self.out_types, self.out_size, *grid)
        return votes.movedim((1, 2, 3), (-3, -2, -1))

    def forward(
        self,
        u: Tensor,
        mask: Tensor | None = None,
        *,
        activation: Tensor | None = None,
        logits: Tensor | None = None,
        return_couplings: bool = False,
    ) -> Routed:
        """`mask`, `activation`: `[N, *grid', I]`. `logits`, couplings: `[N, *grid', I, J]`."""
        votes = self.votes(u)
        routed = self.route(
            votes, None, logits, mask=mask, activation=activation, return_couplings=return_couplings
        )
        if isinstance(routed, tuple):
            return routed[0].movedim((-2, -1), (1, 2)), routed[1]
        return routed.movedim((-2, -1), (1, 2))


class ConvCapsules2d(_ConvCapsules):
    __doc__ = _ConvCapsules.__doc__
    axes = 2


class ConvCapsules3d(_ConvCapsules):
    __doc__ = _ConvCapsules.__doc__
    axes = 3


class ConvTransposeCapsules2d(_ConvCapsules):
    """`ConvCapsules2d` with a transposed convolution, to enlarge a map."""

    axes = 2
    transposed = True


class ConvTransposeCapsules3d(_ConvCapsules):
    """`ConvCapsules3d` with a transposed convolution, to enlarge a map."""

    axes = 3
    transposed = True
