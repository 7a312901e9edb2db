"""Every data set by name, with the input pipeline that suits it."""

from pathlib import Path

from capsule_models.data import celeba, folder, norb, standard
from capsule_models.data.images import Dataset, Images
from capsule_models.data.pipeline import Pipeline
from capsule_models.errors import ModelsError

__all__ = ["PIPELINES", "Dataset", "Images", "Pipeline", "load"]

_STEREO = Pipeline(48, 32, shift=4, standardize=True, high_pass=2.0, erase=12)
PIPELINES = {
    "digits": Pipeline(28, 28, shift=1),
    "mnist": Pipeline(28, 28, shift=2),
    "fashion-mnist": Pipeline(28, 28, shift=1),
    "rotated-mnist": Pipeline(28, 28, shift=2),
    "celeba": Pipeline(64, 64, shift=2, mirror=True),
    "cifar10": Pipeline(32, 32, shift=3, mirror=True, standardize=True),
    "smallnorb": _STEREO,
    "norb": _STEREO,
    "folder": Pipeline(32, 32, shift=2),
}


def load(name: str, root: Path, size: int, split: str = "standard") -> Dataset:
    """Read a data set from under `root`, downloading what is missing, at `size` × `size`."""
    if name in norb.SOURCES:
        data = norb.norb(name, root, size, split)
    elif split != "standard":
        raise ModelsError(f"split {split!r} needs smallnorb or norb, not {name}")
    else:
        data = {
            "digits": lambda: standard.digits(size),
            "mnist": lambda: standard.mnist("MNIST", root, size),
            "fashion-mnist": lambda: standard.mnist("FashionMNIST", root, size),
            "rotated-mnist": lambda: standard.rotated_mnist(root, size),
            "celeba": lambda: celeba.celeba(root, size),
            "cifar10": lambda: standard.cifar10(root, size),
            "folder": lambda: folder.folder(root, size),
        }[name]()
    if not all(len(part) for part in (data.train, data.test, data.novel) if part is not None):
        raise ModelsError(f"the {split} split of {name} in {root} leaves one side with no images")
    return data
