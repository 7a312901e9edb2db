"""Generated images on disk: grids to look at, and the sets that a run keeps for a judge."""

from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from capsule_models.data import Images
from capsule_models.data.pipeline import is_stereo
from capsule_models.files import atomic_write
from capsule_models.run import Run, read_tensors, write_tensors

_GRID_ROWS = 10


def grid(pixels: Tensor, columns: int) -> Tensor:
    """uint8 `[N, C, S, S]` -> one picture `[H, W, 3]`. A stereo pair's views lie side by side."""
    from torchvision.utils import make_grid

    if is_stereo(pixels.shape[1]):
        pixels = torch.cat(pixels.split(1, 1), 3)
    return make_grid(pixels, columns, padding=2, pad_value=128).permute(1, 2, 0)


def save_grid(pixels: Tensor, columns: int, path: Path) -> Path:
    with atomic_write(path) as file:
        Image.fromarray(grid(pixels, columns).numpy()).save(file, "png")
    return path


def _path(folder: Path, step: int, suffix: str) -> Path:
    return folder / "samples" / f"{step:07}{suffix}"


def keep(images: Images, columns: int, folder: Path, step: int) -> None:
    save_grid(images.pixels[: _GRID_ROWS * columns], columns, _path(folder, step, ".png"))
    write_tensors(_path(folder, step, ".safetensors"), {"pixels": images.pixels}, step)


def kept(run: Run) -> Iterator[tuple[int, Tensor]]:
    """For each evaluation of a run, the real images seen by then, and its samples' pixels."""
    for line in run.read_metrics():
        path = _path(run.folder, line["step"], ".safetensors")
        if "samples" in line and path.exists():  # users may delete these to save space
            yield line["images"], read_tensors(path)[0]["pixels"]
