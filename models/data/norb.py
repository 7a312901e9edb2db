"""smallNORB and NORB as stereo pairs, with the splits that the experiments use."""

from pathlib import Path

import torch
from torch import Tensor

from capsule_models.data.images import Dataset, Images, resize
from capsule_models.data.norb_files import Source, find, read_chunks
from capsule_models.data.norb_sources import SOURCES
from capsule_models.errors import ModelsError

SPLITS = ("standard", "holdout", "azimuth", "elevation")
INSTANCE, ELEVATION, AZIMUTH = range(3)  # columns of an info file
# split -> its column, and the values there that training sees (azimuths in tens of degrees)
_FAMILIAR = {"azimuth": (AZIMUTH, [30, 32, 34, 0, 2, 4]), "elevation": (ELEVATION, [0, 1, 2])}
_HELD_OUT_INSTANCE = 9
_STAND_IN_INSTANCES = [0, 1, 2]


def norb(name: str, root: Path, size: int, split: str) -> Dataset:
    """`name` is "smallnorb" or "norb". No split has one toy on both sides."""
    source = SOURCES[name]
    folder = root / name
    if not folder.is_dir() and any(root.glob(f"{name}-5x*.mat*")):
        folder = root  # --data-dir names the files' own folder

    def read(role: str) -> tuple[Images, Tensor]:
        parts = [_read(source, folder, p, size, split != "standard") for p in source.parts(role)]
        pixels, labels, info = (torch.cat(column) for column in zip(*parts, strict=True))
        return Images(pixels, labels), info

    if split == "standard":
        return Dataset(read("training")[0], read("testing")[0], source.classes)
    if split == "holdout":
        images, info = read("training")
        held = info[:, INSTANCE] == _HELD_OUT_INSTANCE
        note = f"Tested on the held-out training toys of instance {_HELD_OUT_INSTANCE}."
        return Dataset(images[~held], images[held], source.classes, note=note)

    test, test_info = read("testing")
    first = source.parts("training")[0]
    # Copies of the data that lack the training viewpoints are in circulation.
    if find(folder, first, "dat") and not find(folder, first, "info"):
        seen = torch.isin(test_info[:, INSTANCE], torch.tensor(_STAND_IN_INSTANCES))
        train, info, test, test_info = test[seen], test_info[seen], test[~seen], test_info[~seen]
        note = (
            f"{first}-info.mat is missing, so the test toys are split by instance: "
            f"{_STAND_IN_INSTANCES} train, and the others test."
        )
    else:
        (train, info), note = read("training"), ""
    column, values = _FAMILIAR[split]
    trained, familiar = (torch.isin(i[:, column], torch.tensor(values)) for i in (info, test_info))
    return Dataset(train[trained], test[familiar], source.classes, test[~familiar], note)


def _read(
    source: Source, folder: Path, part: str, size: int, with_info: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """One part's pixels [N, 2, size, size], labels [N] and info [N, 4 or 10] (empty if unused)."""
    if not find(folder, part, "dat"):
        source.fetch(folder, part, "info")  # a download is whole, so later splits work offline
    dat = source.fetch(folder, part, "dat")
    chunks = []
    for chunk in read_chunks(dat, images=True):
        if chunk.ndim != 4 or chunk.shape[1] != 2 or min(chunk.shape[2:]) < 8:
            raise ModelsError(f"{dat} should hold stereo pairs, not {list(chunk.shape[1:])} arrays")
        chunks.append(resize(chunk, size))
    pixels = torch.cat(chunks)

    def table(kind: str, shape: list[int]) -> Tensor:
        path = source.fetch(folder, part, kind)
        values = torch.cat(list(read_chunks(path, images=False))).long()
        if list(values.shape) != shape:
            raise ModelsError(
                f"{path} does not match {dat.name}: "
                f"expected shape {shape}, got {list(values.shape)}"
            )
        if kind == "cat" and not 0 <= values.min() <= values.max() < len(source.classes):
            raise ModelsError(f"{path} has labels outside 0 to {len(source.classes) - 1}")
        return values

    info = table("info", [len(pixels), source.info_size]) if with_info else torch.empty(0)
    return pixels, table("cat", [len(pixels)]), info
