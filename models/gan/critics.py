"""The capsule critic and the CNN one. Each has shared features, a score, and perhaps classes."""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import capsule_ops
from capsule_models.capsnet import CLASS_SIZE, PRIMARY_SIZE
from capsule_models.errors import ModelsError
from capsule_ops.nn import DenseCapsules, PrimaryCapsules

ROUTINGS: dict[str, dict] = {
    "literal": {},  # a softmax over one parent is 1, so nothing routes
    "leaky": {"leaky": True},  # a child may also vote for nobody
    "children": {"softmax_over": "children"},  # the children compete for the parent
}


class Critic(nn.Module, ABC):
    """Images `[N, C, S, S]` in (-1, 1) -> scores `[N]`, which are higher for real ones."""

    @abstractmethod
    def features(self, images: Tensor) -> Tensor:
        """What both heads read. No sample's depend on another's, as the penalty requires."""

    @abstractmethod
    def score(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def class_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean loss of the auxiliary classifier, which only a critic with classes has."""

    def forward(self, images: Tensor) -> Tensor:
        return self.score(self.features(images))


class CapsuleCritic(Critic):
    """CapsNet up to the primary capsules, then one unsquashed capsule whose length is the score.

    With `classes` it is the split-auxiliary critic: the same primary capsules also feed a squashed
    capsule for each class. Images above 32² are first halved by 4×4 convolutions.
    """

    def __init__(
        self,
        in_channels: int = 1,
        size: int = 28,
        classes: int = 0,
        *,
        channels: int = 256,
        primary_types: int = 32,
        kernel: int = 9,
        stride: int = 1,
        padding: int = 0,
        iterations: int = 3,
        routing: str = "leaky",
    ) -> None:
        super().__init__()
        self.stem, side = nn.Sequential(), size
        while side > 32:
            halved = max(channels // 4, 16)
            self.stem.extend([nn.Conv2d(in_channels, halved, 4, 2, 1), nn.LeakyReLU(0.2, True)])
            in_channels, side = halved, side // 2
        self.stem.extend([nn.Conv2d(in_channels, channels, kernel, stride, padding), nn.ReLU(True)])
        for step in (stride, 2):
            side = (side + 2 * padding - kernel) // step + 1
            if side < 1:
                raise ModelsError(f"images of {size}² are too small for two kernels of {kernel}²")
        self.primary = PrimaryCapsules(channels, primary_types, PRIMARY_SIZE, kernel, 2, padding)
        children = side * side * primary_types
        self.realness = DenseCapsules(
            children, PRIMARY_SIZE, 1, CLASS_SIZE, iterations, squash_output=False,
            **ROUTINGS[routing],
        )  # fmt: skip
        if classes:
            self.classes = DenseCapsules(children, PRIMARY_SIZE, classes, CLASS_SIZE, iterations)

    def features(self, images: Tensor) -> Tensor:
        return self.primary(self.stem(_channels_last(images)))

    def score(self, features: Tensor) -> Tensor:
        return _length(self.realness(features))[:, 0]

    def class_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return capsule_ops.margin_loss(_length(self.classes(features)), labels)


class ConvCritic(Critic):
    """Four 5×5 convolutions of stride 2, each twice as wide as the last, and linear heads."""

    def __init__(
        self, in_channels: int = 1, size: int = 28, classes: int = 0, *, channels: int = 64
    ) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        for width in (channels, 2 * channels, 4 * channels, 8 * channels):
            self.stem.extend([nn.Conv2d(in_channels, width, 5, 2, 2), nn.LeakyReLU(0.2, True)])
            in_channels = width
        features = in_channels * math.ceil(size / 16) ** 2
        self.realness = nn.Linear(features, 1, bias=False)  # a bias would cancel in the loss
        if classes:
            self.classes = nn.Linear(features, classes)

    def features(self, images: Tensor) -> Tensor:
        return self.stem(_channels_last(images)).flatten(1)

    def score(self, features: Tensor) -> Tensor:
        return self.realness(features)[:, 0]

    def class_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.classes(features), labels)


def _channels_last(images: Tensor) -> Tensor:
    """The convolutions keep this layout, in which they run faster and capsules lie together."""
    return images.to(memory_format=torch.channels_last)


def _length(capsules: Tensor) -> Tensor:
    return capsules.to(torch.promote_types(capsules.dtype, torch.float32)).norm(dim=-1)
