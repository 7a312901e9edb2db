"""The network of "Matrix Capsules with EM Routing" (Hinton, Sabour and Frosst, 2018)."""

from typing import Any

from torch import Tensor, nn

from capsule_models.errors import ModelsError
from capsule_ops.nn import ClassMatrixCapsules, ConvMatrixCapsules, PrimaryMatrixCapsules

POSES = {"matrix": (4, 4), "vector": (1, 16)}


class MatrixCaps(nn.Module):
    """Images `[N, C, S, S]` -> the activation of each class's capsule `[N, classes]`.

    `channels`, `primary_types` and `hidden_types` are the paper's A, B and C = D.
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
        self.conv = nn.Conv2d(in_channels, channels, 5, stride=2, padding=2 * (size < 32))
        self.primary = PrimaryMatrixCapsules(channels, primary_types, pose_shape=POSES[pose])
        self.hidden = nn.Sequential(
            ConvMatrixCapsules(primary_types, hidden_types, 3, 2, compete=compete, **routing),
            ConvMatrixCapsules(hidden_types, hidden_types, 3, 1, compete=compete, **routing),
        )
        self.classes = ClassMatrixCapsules(
            hidden_types, classes, coordinate_addition=coordinates, **routing
        )

    def parts(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The primary capsules: pose `[N, H, W, B, 4, 4]` and activation `[N, H, W, B]`."""
        return self.primary(self.conv(images).relu())

    def forward(self, images: Tensor) -> Tensor:
        return self.classes(self.hidden(self.parts(images)))[1]
