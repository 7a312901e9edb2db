"""Matrix capsules with EM routing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _checks
from .base import CapsuleModule, Device, Size, choice, count, counts, parameter

Capsules = tuple[Tensor, Tensor]  # pose [N, H, W, T, P, K] and activation [N, H, W, T]

_OPTIONS = (
    "iterations",
    "inverse_temperature",
    "variance_floor",
    "eps",
    "momentum",
    "initial_coupling",
)


class _MatrixCapsules(CapsuleModule):
    """The parameters and options of EM routing. `weight` is `[*window, T, J, K, D]`."""

    def __init__(
        self,
        window: tuple[int, ...],
        in_types: int,
        parents: int,
        *,
        iterations: int,
        pose_shape: Size,
        out_columns: int | None,
        beta_u_per_entry: bool,
        inverse_temperature: float | Sequence[float] | None,
        variance_floor: float,
        eps: float,
        momentum: float,
        initial_coupling: float | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_types = count("in_types", in_types)
        _checks.em_options(
            iterations, inverse_temperature, variance_floor, eps, momentum, initial_coupling
        )
        self.iterations = iterations
        self.pose_shape = counts("pose_shape", pose_shape, 2)
        self.out_columns = None if out_columns is None else count("out_columns", out_columns)
        self.beta_u_per_entry = beta_u_per_entry
        self.inverse_temperature = inverse_temperature
        self.variance_floor = variance_floor
        self.eps = eps
        self.momentum = momentum
        self.initial_coupling = initial_coupling
        rows, size = self.pose_shape
        columns = self.out_columns or size
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.weight = parameter(*window, in_types, parents, size, columns, **factory)
        self.beta_a = parameter(parents, **factory)
        self.beta_u = parameter(parents, *[rows * columns] * beta_u_per_entry, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start each transform near the identity, and each activation near 1/2.

        Parents that start alike share their children softly. With transforms far apart, the first
        E-step is already a hard choice at random, and training stays near chance for long.
        """
        nn.init.normal_(self.weight, std=0.03)
        with torch.no_grad():
            self.weight.diagonal(dim1=-2, dim2=-1).add_(1)
        nn.init.zeros_(self.beta_a)
        # Cancels log(deviation) of the first votes, about 0.05. The cost is multiplied by the
        # parent's mass, so without this a class capsule with 512 children starts at 0.99.
        nn.init.constant_(self.beta_u, 3.0)

    def children_of(self, pose: Tensor | Capsules, activation: Tensor | None) -> Capsules:
        """The checked input, given as two arguments or as the pair that `nn.Sequential` passes."""
        if activation is None:
            if isinstance(pose, Tensor) or len(pose) != 2:
                raise TypeError(
                    f"{type(self).__name__} takes a pose and an activation, or their pair"
                )
            pose, activation = pose
        elif isinstance(pose, tuple):
            raise TypeError(
                f"{type(self).__name__} got an activation both in the pair and beside it"
            )
        self.check_input("pose", pose, "N", "H", "W", self.in_types, *self.pose_shape)
        self.check_input("activation", activation, "N", "H", "W", self.in_types)
        return pose, activation


class ConvMatrixCapsules(_MatrixCapsules):
    """`capsule_ops.em_routing_conv2d` as a layer.

    Maps (pose `[N, H, W, T, P, K]`, activation `[N, H, W, T]`) to
    (pose `[N, H', W', J, P, D]`, activation `[N, H', W', J]`). `weight` is `[kh, kw, T, J, K, D]`.

    Args:
        in_types, out_types: T and J.
        pose_shape: (P, K), or one number for both.
        out_columns: D, if it is not K.
        beta_u_per_entry: `beta_u` is `[J, P D]`, not `[J]`.

    The other options are the function's.
    """

    def __init__(
        self,
        in_types: int,
        out_types: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        *,
        iterations: int = 3,
        compete: str = "all",
        pose_shape: Size = 4,
        out_columns: int | None = None,
        beta_u_per_entry: bool = False,
        inverse_temperature: float | Sequence[float] | None = None,
        variance_floor: float = 5e-4,
        eps: float = 1e-7,
        momentum: float = 0.0,
        initial_coupling: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.out_types = count("out_types", out_types)
        self.kernel_size = counts("kernel_size", kernel_size, 2)
        self.stride = counts("stride", stride, 2)
        self.padding = counts("padding", padding, 2, least=0)
        self.compete = choice("compete", compete, "all", "window")
        super().__init__(
            self.kernel_size, in_types, out_types, iterations=iterations,
            pose_shape=pose_shape, out_columns=out_columns, beta_u_per_entry=beta_u_per_entry,
            inverse_temperature=inverse_temperature, variance_floor=variance_floor, eps=eps,
            momentum=momentum, initial_coupling=initial_coupling, device=device, dtype=dtype,
        )  # fmt: skip

    def forward(
        self,
        pose: Tensor | Capsules,
        activation: Tensor | None = None,
        *,
        return_couplings: bool = False,
    ) -> tuple[Tensor, ...]:
        """With `return_couplings`, a third result `[N, H', W', kh, kw, T, J]`."""
        parents: tuple[Tensor, ...] = self.ops.em_routing_conv2d(
            *self.children_of(pose, activation),
            self.weight,
            self.beta_a,
            self.beta_u,
            return_couplings=return_couplings,
            **self.options((*_OPTIONS, "stride", "padding", "compete")),
        )
        return parents


class ClassMatrixCapsules(_MatrixCapsules):
    """Route a whole map to one capsule for each class, with weights shared across positions.

    Maps (pose `[N, H, W, T, P, K]`, activation `[N, H, W, T]`), of any H and W, to
    (pose `[N, J, P, D]`, activation `[N, J]`). `weight` is `[T, J, K, D]`.

    With `coordinate_addition`, `(row + 0.5) / H` and `(column + 0.5) / W` are added to the first
    two entries of each vote's last column (for a vector pose, to its first two entries).
    The other arguments are those of `ConvMatrixCapsules` and `capsule_ops.em_routing`.
    """

    def __init__(
        self,
        in_types: int,
        classes: int,
        *,
        iterations: int = 3,
        coordinate_addition: bool = True,
        pose_shape: Size = 4,
        out_columns: int | None = None,
        beta_u_per_entry: bool = False,
        inverse_temperature: float | Sequence[float] | None = None,
        variance_floor: float = 5e-4,
        eps: float = 1e-7,
        momentum: float = 0.0,
        initial_coupling: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.classes = count("classes", classes)
        self.coordinate_addition = coordinate_addition
        super().__init__(
            (), in_types, classes, iterations=iterations,
            pose_shape=pose_shape, out_columns=out_columns, beta_u_per_entry=beta_u_per_entry,
            inverse_temperature=inverse_temperature, variance_floor=variance_floor, eps=eps,
            momentum=momentum, initial_coupling=initial_coupling, device=device, dtype=dtype,
        )  # fmt: skip
        if coordinate_addition and self.pose_shape[0] * self.weight.shape[-1] < 2:
            raise ValueError("coordinate_addition needs votes of at least two entries, got 1")

    def coordinates(self, height: int, width: int) -> Tensor:
        """`[H, W, P, D]`: what coordinate addition adds to the votes from each position."""
        rows, columns = self.pose_shape[0], (self.out_columns or self.pose_shape[1])
        entries = (columns - 1, 2 * columns - 1) if rows > 1 else (0, 1)
        # Half precision cannot count the positions of a large map.
        exact = torch.promote_types(self.weight.dtype, torch.float32)
        unit = torch.eye(rows * columns, device=self.weight.device, dtype=exact)
        y, x = (
            (torch.arange(n, device=unit.device, dtype=exact) + 0.5) / n for n in (height, width)
        )
        added = y[:, None, None] * unit[entries[0]] + x[:, None] * unit[entries[1]]
        return added.unflatten(-1, (rows, columns)).to(self.weight.dtype)

    def forward(
        self,
        pose: Tensor | Capsules,
        activation: Tensor | None = None,
        *,
        coordinates: Tensor | None = None,
        return_couplings: bool = False,
    ) -> tuple[Tensor, ...]:
        """`coordinates` `[H, W, P, D]` replace the layer's own. Couplings are `[N, H W T, J]`."""
        pose, activation = self.children_of(pose, activation)
        height, width = pose.shape[1], pose.shape[2]
        self.check_input("activation", activation, "N", height, width, self.in_types)
        if coordinates is not None:
            self.check_input("coordinates", coordinates, height, width, "P", "D")
        elif self.coordinate_addition:
            coordinates = self.coordinates(height, width)
        if coordinates is not None:
            coordinates = coordinates.flatten(0, 1).repeat_interleave(self.in_types, 0)
        parents: tuple[Tensor, ...] = self.ops.em_routing(
            pose.flatten(1, 3),
            activation.flatten(1),
            self.weight,
            self.beta_a,
            self.beta_u,
            coordinates=coordinates,
            return_couplings=return_couplings,
            **self.options(_OPTIONS),
        )
        return parents
