"""The network of "Matrix Capsules with EM Routing" (Hinton, Sabour and Frosst, 2018)."""

import math
from typing import Any

from torch import Tensor, nn

from capsule_models.batch_norm import BatchNorm
from capsule_models.errors import ModelsError
from capsule_ops.nn import ClassMatrixCapsules, ConvMatrixCapsules, PrimaryMatrixCapsules

POSES = {"matrix": (4, 4), "vector": (1, 16)}
_FIRST_LOG_DEVIATION = -3.0  # of the votes in a new network
_FIRST_REWARD = 2.0  # for each pose entry of a child; 6 learnt a little more slowly


class MatrixCaps(nn.Module):
    """Images `[N, C, S, S]` -> the activation of each class's capsule `[N, classes]`.

    `channels`, `primary_types` and `hidden_types` are the paper's A, B and C = D.
    `class_gain` is explained at `_reward_mass`; 0 keeps the paper's inverse temperatures.
    `batch_norm`, which the paper lacks, follows the first convolution and every hidden activation.
    """

    def __init__(
        self,
        in_channels: int = 2,
        size: int = 32,
        classes: int = 5,
        *,
        channels: int = 32,
        primary_types: int = 32,
        hidden_types: int = 32,
        iterations: int = 3,
        pose: str = "matrix",
        coordinates: bool = True,
        compete: str = "all",
        variance_floor: float = 5e-4,
        class_gain: float = 2.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        if size < 13:
            raise ModelsError(f"matrix-caps needs images of at least 13², got {size}²")
        routing: dict[str, Any] = {
            "iterations": iterations,
            "pose_shape": POSES[pose],
            "variance_floor": variance_floor,
        }
        # Padding gives MNIST's 28 pixels the same maps (14, 6 and 4) as smallNORB's 32.
        padding = 2 if size < 32 else 0
        self.conv = nn.Conv2d(in_channels, channels, 5, stride=2, padding=padding)
        self.conv_norm = BatchNorm(channels) if batch_norm else nn.Identity()
        self.primary = PrimaryMatrixCapsules(channels, primary_types, pose_shape=POSES[pose])
        self.hidden = nn.Sequential(
            ConvMatrixCapsules(primary_types, hidden_types, 3, 2, compete=compete, **routing),
            ConvMatrixCapsules(hidden_types, hidden_types, 3, 1, compete=compete, **routing),
        )
        self.norms = nn.ModuleList(
            _ActivationNorm(types) if batch_norm else nn.Identity()
            for types in (primary_types, hidden_types, hidden_types)
        )
        self.classes = ClassMatrixCapsules(
            hidden_types, classes, coordinate_addition=coordinates, **routing
        )
        if class_gain:
            side = (size + 2 * padding - 5) // 2 + 1
            side = (side - 3) // 2 + 1 - 2
            _reward_mass(self.classes, side * side * hidden_types, class_gain)

    def parts(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The primary capsules: pose `[N, H, W, B, 4, 4]` and activation `[N, H, W, B]`."""
        pose, activation = self.primary(self.conv_norm(self.conv(images)).relu())
        return pose, self.norms[0](activation)

    def forward(self, images: Tensor) -> Tensor:
        pose, activation = self.parts(images)
        for layer, norm in zip(self.hidden, self.norms[1:], strict=True):
            pose, activation = layer(pose, activation)
            activation = norm(activation)
        return self.classes(pose, activation)[1]


class _ActivationNorm(BatchNorm):
    """Spreads out activations `[N, H, W, T]`, which the paper's temperatures leave near 1/2."""

    def forward(self, x: Tensor) -> Tensor:
        return (
            super()
            .forward(x.to(self.weight.dtype).logit(1e-6).movedim(3, 1))
            .movedim(1, 3)
            .sigmoid()
        )


def _reward_mass(layer: ClassMatrixCapsules, children: int, gain: float) -> None:
    """Start each class's logit at `gain × (mass / even share − 1)`.

    The logit is `λ (β_a − mass Σ_h (β_u + log σ_h))`. Where that sum starts near 0, training can
    tip it above 0. Then a class loses by attracting children, poses grow tenfold, and learning is
    slow. Starting well below 0 keeps mass as evidence for a class; β_a then centres the logits.
    """
    even_share = 0.5 * children / layer.classes  # activations start near 1/2
    even_reward = even_share * math.prod(layer.pose_shape) * _FIRST_REWARD
    layer.inverse_temperature = gain / even_reward
    nn.init.constant_(layer.beta_u, -_FIRST_LOG_DEVIATION - _FIRST_REWARD)
    nn.init.constant_(layer.beta_a, -even_reward)
