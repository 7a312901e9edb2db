"""Layers that do not route: from feature maps to capsules, and from capsules to scores."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .base import CapsuleModule, Device, Size, count, counts

_CONVOLUTIONS: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def _flatten(capsules: Tensor) -> Tensor:
    """[N, T, K, *grid] -> [N, positions T, K]. Types vary fastest, so child i has type i % T."""
    return capsules.movedim((1, 2), (-2, -1)).flatten(1, -2)


class PrimaryCapsules(CapsuleModule):
    """A convolution whose channels are read as squashed vectors.

    Maps `[N, C, H, W]` to `[N, H' W' T, D]`, in which child i has type `i % T`; or with
    `flatten=False` to the map `[N, T, D, H', W']` that `ConvCapsules2d` takes.
    A `kernel_size` of one or three numbers makes the convolution 1-D or 3-D.
    """

    def __init__(
        self,
        in_channels: int,
        out_types: int,
        out_size: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        bias: bool = True,
        flatten: bool = True,
        squash_offset: float = 1.0,
        squash_eps: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        axes = len(kernel_size) if isinstance(kernel_size, tuple | list) else 2
        if axes not in _CONVOLUTIONS:
            raise ValueError(f"kernel_size must have one to three numbers, got {kernel_size!r}")
        self.in_channels = count("in_channels", in_channels)
        self.out_types = count("out_types", out_types)
        self.out_size = count("out_size", out_size)
        self.flatten = flatten
        self.squash_offset = squash_offset
        self.squash_eps = squash_eps
        self.conv = _CONVOLUTIONS[axes](
            in_channels,
            out_types * out_size,
            counts("kernel_size", kernel_size, axes),
            counts("stride", stride, axes),
            counts("padding", padding, axes, least=0),
            counts("dilation", dilation, axes),
            bias=bias,
            device=device,
            dtype=dtype,
        )

    def reset_parameters(self) -> None:
        """Initialise the convolution as torch does."""
        self.conv.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        self.check_input("x", x, "N", self.in_channels, *"ZHW"[-len(self.conv.kernel_size) :])
        capsules = self.conv(x).unflatten(1, (self.out_types, self.out_size))
        capsules, dim = (_flatten(capsules), -1) if self.flatten else (capsules, 2)
        squashed: Tensor = self.ops.squash(
            capsules, dim, offset=self.squash_offset, eps=self.squash_eps
        )
        return squashed


class PrimaryMatrixCapsules(CapsuleModule):
    """Two convolutions: linear poses and logistic activations.

    Maps `[N, C, H, W]` to the pair (pose `[N, H', W', T, P, K]`, activation `[N, H', W', T]`).
    `pose_shape` is (P, K), or one number for both.
    """

    def __init__(
        self,
        in_channels: int,
        out_types: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        padding: Size = 0,
        *,
        pose_shape: Size = 4,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = count("in_channels", in_channels)
        self.out_types = count("out_types", out_types)
        self.pose_shape = counts("pose_shape", pose_shape, 2)
        window = (
            counts("kernel_size", kernel_size, 2),
            counts("stride", stride, 2),
            counts("padding", padding, 2, least=0),
        )
        self.pose, self.activation = (
            _CONVOLUTIONS[2](in_channels, channels, *window, bias=bias, device=device, dtype=dtype)
            for channels in (out_types * math.prod(self.pose_shape), out_types)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Scale to the fan-in: after a ReLU, logits deviate by about 1 and poses by 0.2.

        Small poses keep the votes' variance near its floor, where the E-step is still soft.
        """
        for conv, gain in ((self.pose, 0.2), (self.activation, 1.0)):
            nn.init.normal_(conv.weight, std=gain * math.sqrt(2 / conv.weight[0].numel()))
            if conv.bias is not None:
                nn.init.zeros_(conv.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        self.check_input("x", x, "N", self.in_channels, "H", "W")
        pose = self.pose(x).movedim(1, -1).unflatten(-1, (self.out_types, *self.pose_shape))
        return pose, self.activation(x).movedim(1, -1).sigmoid()


class Squash(CapsuleModule):
    """`capsule_ops.squash` as a module."""

    def __init__(self, dim: int = -1, *, offset: float = 1.0, eps: float = 0.0) -> None:
        super().__init__()
        self.dim = dim
        self.offset = offset
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        squashed: Tensor = self.ops.squash(x, self.dim, offset=self.offset, eps=self.eps)
        return squashed


class FlattenCapsules(nn.Module):
    """A map `[N, T, K, *grid]` as the `[N, positions T, K]` that `DenseCapsules` takes."""

    def forward(self, capsules: Tensor) -> Tensor:
        return _flatten(capsules)


class CapsuleLength(CapsuleModule):
    """The length of each capsule: `[..., J, D]` -> `[..., J]`, which `MarginLoss` takes."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, capsules: Tensor) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(capsules, dim=self.dim)
        return lengths
