"""Small data sets in the real formats, and models narrow enough to train in a test."""

import gzip
import itertools
import struct

import numpy as np
from PIL import Image

from capsule_models.cli import main
from capsule_models.data.norb_sources import SOURCES

TINY = {
    "capsnet": {"channels": 8, "primary_types": 4, "kernel": 5, "stride": 2},
    "matrix-caps": {"channels": 8, "primary_types": 2, "hidden_types": 2},
    "cnn": {"channels": 4, "hidden": 16},
}
INSTANCES = {"training": [4, 6, 7, 8, 9], "testing": [0, 1, 2, 3, 5]}


def flags(settings):
    return [f"--set={name}={value}" for name, value in settings.items()]


def cli(*args):
    return main([str(arg) for arg in args])


def contents(folder):
    return {p.name: p.read_bytes() for p in folder.iterdir() if p.name != ".lock"}


def mat_bytes(array):
    magic = 0x1E3D4C55 if array.dtype == np.uint8 else 0x1E3D4C54
    sizes = [*array.shape, 1, 1][: max(3, array.ndim)]
    return struct.pack(f"<{2 + len(sizes)}i", magic, array.ndim, *sizes) + array.tobytes()


def write_norb(root, name="smallnorb", packed=False):
    """Left images are flat at 20 × the instance; right ones at 25 × elevation + azimuth."""
    source = SOURCES[name]
    (root / name).mkdir(parents=True)
    for role, instances in INSTANCES.items():
        rows = np.array(list(itertools.product(instances, (2, 3), (4, 6, 30), range(5))), "<i4")
        info = np.pad(rows[:, :3], ((0, 0), (0, source.info_size - 3)))
        levels = np.stack([20 * rows[:, 0], 25 * rows[:, 1] + rows[:, 2]], 1).astype(np.uint8)
        dat = np.tile(levels[..., None, None], (12, 12))
        for part in source.parts(role):
            for kind, array in {"dat": dat, "cat": rows[:, 3], "info": info}.items():
                data = gzip.compress(mat_bytes(array)) if packed else mat_bytes(array)
                (root / name / f"{part}-{kind}.mat{'.gz' * packed}").write_bytes(data)
    return root


def write_folder(root):
    """Ten red and ten blue images, in folders whose names a renderer might take for markup."""
    for name, colour in {"[bold]red": (200, 0, 0), r"$\blue$": (0, 0, 200)}.items():
        (root / name).mkdir(parents=True)
        for i in range(10):
            Image.new("RGB", (20 + i, 40 - i), (*colour[:1], 5 * i, colour[2])).save(
                root / name / f"{i}.png"
            )
    return root
