"""From stored bytes to a network's input, a whole batch at a time."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

CROPS = (1, 5, 9, 25)


@dataclass(frozen=True)
class Pipeline:
    size: int  # the side at which images are stored
    crop: int  # the side that the network sees
    shift: int = 0  # training moves the crop by up to this many pixels each way
    zoom: float = 0.0  # ... scales it by up to exp(±zoom)
    mirror: bool = False  # ... mirrors half of the images
    brightness: float = 0.0  # ... adds up to ± this, on pixels from 0 to 1
    contrast: float = 0.0  # ... and multiplies the contrast by 1 ± this
    standardize: bool = False  # each crop gets mean 0 and variance 1
    high_pass: float = 0.0  # each crop loses its Gaussian blur of this deviation, in pixels
    erase: int = 0  # training blanks a square of this side, anywhere in the crop

    def augment(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        """uint8 [N, C, size, size] -> float32 [N, C, crop, crop], drawn from `generator`."""
        count = len(pixels)
        offset = torch.randint(-self.shift, self.shift + 1, (count, 2), generator=generator)
        zoom, mirror, brightness, contrast = torch.rand(4, count, generator=generator) * 2 - 1
        images = pixels / 255
        scale = (self.zoom * zoom).exp()[:, None].repeat(1, 2)
        if self.mirror:
            scale[:, 0] *= torch.where(mirror < 0, -1, 1)
            if is_stereo(pixels.shape[1]):  # in a mirror, the left eye sees what the right one did
                images = torch.where(mirror.view(-1, 1, 1, 1) < 0, images.flip(1), images)
        images = self._sample(images, offset, scale)
        if self.brightness or self.contrast:
            mean = images.mean((2, 3), keepdim=True)
            images = (images - mean) * (1 + self.contrast * contrast.view(-1, 1, 1, 1)) + mean
            # Only the clipping survives standardising: it imitates over- and underexposure.
            images = (images + self.brightness * brightness.view(-1, 1, 1, 1)).clamp(0, 1)
        images = self._finish(images)
        if self.erase:
            centre = torch.rand(count, 2, 1, generator=generator) * self.crop
            y, x = ((torch.arange(self.crop) + 0.5 - centre).abs() < self.erase / 2).unbind(1)
            images = images.masked_fill(y[:, None, :, None] & x[:, None, None, :], 0)
        return images

    def views(self, pixels: Tensor, crops: int = 1) -> list[Tensor]:
        """The fixed crops that evaluation averages over, each [N, C, crop, crop]."""
        reach = max(self.shift // 2, 1)
        line = torch.linspace(-reach, reach, 5 if crops == 25 else 3).tolist()
        grid = list(itertools.product(line, line))
        offsets = [(0.0, 0.0)] if crops == 1 else grid[::2] if crops == 5 else grid
        images, ones = pixels / 255, torch.ones(len(pixels), 2)
        return [self._finish(self._sample(images, ones * torch.tensor(o), ones)) for o in offsets]

    def _sample(self, images: Tensor, offset: Tensor, scale: Tensor) -> Tensor:
        """Crops whose centres are `offset` [N, (x, y)] pixels from the images' centres."""
        linear = torch.diag_embed(scale * self.crop / self.size)
        theta = torch.cat([linear, 2 * offset[..., None] / self.size], -1)
        grid = F.affine_grid(theta, [len(images), 1, self.crop, self.crop], align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def _finish(self, images: Tensor) -> Tensor:
        if self.high_pass:  # leaves the edges, without the shading that varies with the light
            line = torch.arange(self.crop)
            blur = (-0.5 * ((line[:, None] - line) / max(self.high_pass, 0.01)) ** 2).softmax(1)
            images = images - blur @ images @ blur.T
        if not self.standardize:
            return images
        # The two cameras of a stereo pair differ in exposure; colour channels keep their balance.
        axes = (2, 3) if is_stereo(images.shape[1]) else (1, 2, 3)
        centred = images - images.mean(axes, keepdim=True)
        return centred / centred.square().mean(axes, keepdim=True).sqrt().clamp_min(1 / 255)


def is_stereo(channels: int) -> bool:
    return channels == 2
