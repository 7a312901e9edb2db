"""The data sets that scikit-learn and torchvision know."""

import gzip
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capsule_models.data.download import download
from capsule_models.data.images import Dataset, Images, resize
from capsule_models.errors import ModelsError

DIGITS = list("0123456789")


def digits(size: int) -> Dataset:
    """scikit-learn's 1,797 handwritten 8×8 digits; a fifth of each class is the test set."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    pixels = (torch.from_numpy(bunch.images)[:, None] * (255 / 16)).round().byte()
    images = Images(resize(pixels, size), torch.from_numpy(bunch.target).long())
    return Dataset(*images.hold_out(), DIGITS)


def mnist(name: str, root: Path, size: int) -> Dataset:
    """`name` is the torchvision class: "MNIST" or "FashionMNIST"."""
    import torchvision

    source = getattr(torchvision.datasets, name)
    folder = root / name / "raw"

    def read(part: str) -> Images:
        paths = folder / f"{part}-images-idx3-ubyte", folder / f"{part}-labels-idx1-ubyte"
        pixels, labels = _read_idx(source, paths[0], 3), _read_idx(source, paths[1], 1)
        if len(pixels) != len(labels) or labels.max() > 9:
            raise ModelsError(
                f"{paths[1]} should have a label from 0 to 9 for each of the {len(pixels)} images "
                f"in {paths[0].name}, but has {len(labels)} labels up to {labels.max()}"
            )
        return Images(resize(pixels[:, None], size), labels.long())

    return Dataset(read("train"), read("t10k"), DIGITS if name == "MNIST" else source.classes)


def rotated_mnist(root: Path, size: int) -> Dataset:
    """MNIST with image n turned by n quarter turns. A 6 and a 9 then differ only in style."""
    data = mnist("MNIST", root, size)
    for images in (data.train, data.test):
        for turns in (1, 2, 3):
            images.pixels[turns::4] = images.pixels[turns::4].rot90(turns, (2, 3))
    return data


def _read_idx(source: Any, path: Path, ndim: int) -> Tensor:
    """torchvision's own download leaves partial files, and its errors do not name the file."""
    from torchvision.datasets.mnist import read_sn3_pascalvincent_tensor as read

    packed = path.with_name(path.name + ".gz")
    if not path.exists() and not packed.exists():
        urls = [mirror + packed.name for mirror in source.mirrors]
        download(urls, packed, dict(source.resources)[packed.name])
    found = path if path.exists() else packed
    try:
        with tempfile.TemporaryDirectory() as scratch:  # the data folder may be read-only
            if found == packed:
                path = Path(scratch, path.name)
                path.write_bytes(gzip.decompress(packed.read_bytes()))
            array = read(str(path))
    except (OSError, EOFError, zlib.error, AssertionError, KeyError, RuntimeError, ValueError) as e:
        raise ModelsError(f"{found} is truncated or not an IDX file: {e}") from e
    if array.dtype != torch.uint8 or array.ndim != ndim:
        raise ModelsError(f"{found} should hold bytes on {ndim} axes, not {list(array.shape)}")
    return array


def cifar10(root: Path, size: int) -> Dataset:
    from torchvision.datasets import CIFAR10
    from torchvision.datasets.utils import check_integrity, extract_archive

    def check(path: Path, md5: str) -> None:
        if not check_integrity(str(path), md5):
            raise ModelsError(f"{path} is missing or damaged: its MD5 should be {md5}")

    folder, archive = root / CIFAR10.base_folder, root / CIFAR10.filename
    if not folder.exists():
        if not archive.exists():
            download([CIFAR10.url], archive, CIFAR10.tgz_md5)
        check(archive, CIFAR10.tgz_md5)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            extract_archive(archive, scratch)
            Path(scratch, folder.name).rename(folder)
    meta = CIFAR10.meta["filename"], CIFAR10.meta["md5"]
    for name, md5 in (*CIFAR10.train_list, *CIFAR10.test_list, meta):
        check(folder / name, md5)
    parts = [CIFAR10(root, train=train) for train in (True, False)]
    train, test = (
        Images(resize(torch.from_numpy(p.data).movedim(3, 1), size), torch.tensor(p.targets))
        for p in parts
    )
    return Dataset(train, test, parts[0].classes)
