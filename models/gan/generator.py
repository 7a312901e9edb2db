"""The generator that every GAN here shares."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capsule_models.batch_norm import BatchNorm
from capsule_models.errors import ModelsError


class Generator(nn.Module):
    """Noise `[N, noise]`, and labels `[N]` if there are `classes`, -> `[N, C, S, S]` in (-1, 1).

    With `width` 128 and S = 28 this is the paper's: maps of 4, 6, 7, 14 and 28. Another size
    starts its doublings from a map of 6 to 10, and each further doubling halves the channels.
    """

    def __init__(
        self, channels: int, size: int, classes: int = 0, width: int = 128, noise: int = 100
    ) -> None:
        super().__init__()
        if size < 11:
            raise ModelsError(f"a GAN needs images of at least 11², got {size}²")
        self.size, self.classes, self.noise = size, classes, noise
        doublings = math.ceil(math.log2(size / 10))
        side = math.ceil(size / 2**doublings)
        widths = [max(2 * width >> n, 4) for n in range(doublings)]

        def activation(outputs: int) -> list[nn.Module]:
            return [BatchNorm(outputs), nn.LeakyReLU(0.2, inplace=True)]

        def grow(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
            layer = nn.ConvTranspose2d(inputs, outputs, kernel, stride, stride - 1, bias=False)
            return [layer, *activation(outputs)]

        # A transposed 4×4 convolution of a single pixel is this matrix product.
        self.project = nn.Linear(noise + classes, 4 * 4 * 8 * width, bias=False)
        layers = activation(8 * width)
        layers += grow(8 * width, 4 * width, 3) + grow(4 * width, widths[0], side - 5)
        for inputs, outputs in itertools.pairwise(widths):
            layers += grow(inputs, outputs, 4, 2)
        self.layers = nn.Sequential(*layers, nn.ConvTranspose2d(widths[-1], channels, 4, 2, 1))

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        if self.classes:
            if labels is None:
                raise ModelsError("a conditional generator needs a label for each sample")
            noise = torch.cat([noise, F.one_hot(labels, self.classes).to(noise)], 1)
        seed = self.project(noise).unflatten(1, (4, 4, -1)).movedim(3, 1)  # channels last
        return self.layers(seed)[..., : self.size, : self.size].tanh()
