"""CapsNet, from "Dynamic Routing Between Capsules" (Sabour, Frosst and Hinton, 2017)."""

import torch.nn.functional as F
from torch import Tensor, nn

from capsule_models.errors import ModelsError
from capsule_ops.nn import DenseCapsules, PrimaryCapsules

PRIMARY_SIZE, CLASS_SIZE = 8, 16


class CapsNet(nn.Module):
    """Images `[N, C, S, S]` -> the length of each class's capsule `[N, classes]`.

    The defaults are the paper's. `reconstruction` adds its decoder, for `reconstruct`.
    """

    def __init__(
        self,
        in_channels: int = 1,
        size: int = 28,
        classes: int = 10,
        *,
        channels: int = 256,
        primary_types: int = 32,
        kernel: int = 9,
        stride: int = 1,
        iterations: int = 3,
        reconstruction: bool = False,
    ) -> None:
        super().__init__()
        side = ((size - kernel) // stride + 1 - kernel) // 2 + 1
        if side < 1:
            raise ModelsError(f"capsnet needs images of at least {(kernel - 1) * stride + kernel}²")
        self.image_shape = (in_channels, size, size)
        self.conv = nn.Conv2d(in_channels, channels, kernel, stride)
        self.primary = PrimaryCapsules(channels, primary_types, PRIMARY_SIZE, kernel, stride=2)
        children = side * side * primary_types
        self.classes = DenseCapsules(children, PRIMARY_SIZE, classes, CLASS_SIZE, iterations)
        self.decoder = None
        if reconstruction:
            self.decoder = nn.Sequential(
                nn.Linear(classes * CLASS_SIZE, 512),
                nn.ReLU(),
                nn.Linear(512, 1024),
                nn.ReLU(),
                nn.Linear(1024, in_channels * size * size),
                nn.Sigmoid(),
                nn.Unflatten(1, self.image_shape),
            )

    def parts(self, images: Tensor) -> Tensor:
        """The primary capsules `[N, positions × types, 8]`."""
        return self.primary(self.conv(images).relu())

    def capsules(self, images: Tensor) -> Tensor:
        """The class capsules `[N, classes, 16]`."""
        return self.classes(self.parts(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.capsules(images).norm(dim=-1)

    def reconstruct(self, capsules: Tensor, labels: Tensor) -> Tensor:
        """The image that each sample's capsule for `labels` describes, from 0 to 1."""
        if self.decoder is None:
            raise ModelsError("this CapsNet was built without reconstruction=True")
        chosen = F.one_hot(labels, capsules.shape[1])[..., None]
        return self.decoder((capsules * chosen).flatten(1))
