"""Data sets as they are held in memory: bytes, already at the size that training uses."""

import zlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # uint8 [N, C, S, S]
    labels: Tensor  # int64 [N], or bool [N, classes] where an image may have several

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Images":
        return Images(self.pixels[index], self.labels[index])

    def hold_out(self) -> tuple["Images", "Images"]:
        """Split off every fifth image of each class, from its second on, as a test set."""
        held = torch.zeros(len(self), dtype=torch.bool)
        for label in self.labels.unique():
            held[(self.labels == label).nonzero()[1::5]] = True
        return self[~held], self[held]


@dataclass(frozen=True)
class Dataset:
    train: Images
    test: Images
    classes: list[str]
    novel: Images | None = None  # test images from viewpoints that `train` leaves out
    note: str = ""  # what a reader of the results must know about this split

    def fingerprint(self) -> int:
        """Tells a resumed run whether these are the images that it began with."""
        pixels, labels = (
            x.contiguous().numpy().data for x in (self.train.pixels, self.train.labels)
        )
        return zlib.crc32(pixels, zlib.crc32(labels))


def resize(pixels: Tensor, size: int) -> Tensor:
    """uint8 [N, C, H, W] -> [N, C, size, size]; training and prediction both go through here."""
    if pixels.shape[-2:] == (size, size):
        return pixels
    # In float32: the uint8 kernel rounds differently from one instruction set to the next.
    resized = F.interpolate(pixels.float(), (size, size), mode="bilinear", antialias=True)
    return resized.round().byte()
