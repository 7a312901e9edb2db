"""Small data sets in the real formats, and models narrow enough to train in a test."""

import gzip
import itertools
import struct

import numpy as np
from PIL import Image

from capsule_models.cli import main
from capsule_models.data.norb_sources import SOURCES

_GAN = {"generator_width": 2, "size": 14, "crop": 14}
_CAPSULE_GAN = _GAN | {"channels": 4, "primary_types": 3, "kernel": 3}
TINY = {
    "capsnet": {"channels": 8, "primary_types": 4, "kernel": 5, "stride": 2},
    "matrix-caps": {"channels": 8, "primary_types": 2, "hidden_types": 2},
    "cnn": {"channels": 4, "hidden": 16},
    "capsule-gan": _CAPSULE_GAN,
    "conditional-capsule-gan": _CAPSULE_GAN,
    "wgan-gp": _GAN | {"channels": 2},
    "conditional-wgan-gp": _GAN | {"channels": 2},
}
INSTANCES = {"training": [4, 6, 7, 8, 9], "testing": [0, 1, 2, 3, 5]}


def flags(settings):
    return [f"--set={name}={value}" for name, value in settings.items()]


def cli(*args):
    return main([str(arg) for arg in args])


def contents(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != ".lock")
    return {str(p.relative_to(folder)): p.read_bytes() for p in files}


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


def write_celeba(root, count=30, separator=" "):
    """Odd images have a bright face and the attribute Bright; all have a red frame, and Always.

    With commas, the files are as Kaggle has them, saved again by a spreadsheet.
    """
    kaggle = separator == ","
    faces = root / "celeba" / "img_align_celeba" / ("img_align_celeba" * kaggle)
    faces.mkdir(parents=True)
    names = [f"{n + 1:06}.jpg" for n in range(count)]
    for n, name in enumerate(names):
        image = Image.new("RGB", (178, 218), "red")
        image.paste((30 + 200 * (n % 2),) * 3, (8, 24, 170, 194))
        image.save(faces / name, quality=95)
    attributes = [[name, " 1" if n % 2 else "-1", " 1"] for n, name in enumerate(names)]
    parts = [
        [name, str(max(n - count + 11, 0) and 1 + (n >= count - 6))] for n, name in enumerate(names)
    ]
    headers = {
        "list_attr_celeba": [["image_id", "Bright", "Always"]]
        if kaggle
        else [[str(count)], ["Bright", "Always", ""]],
        "list_eval_partition": [["image_id", "partition"]] * kaggle,
    }
    for (name, header), rows in zip(headers.items(), (attributes, parts), strict=True):
        text = "".join(separator.join(row) + "\r\n" for row in header + rows)
        path = root / "celeba" / f"{name}.{'csv' if kaggle else 'txt'}"
        path.write_bytes(text.encode("utf-8-sig" if kaggle else "ascii"))
    return root
