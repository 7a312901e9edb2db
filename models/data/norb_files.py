"""The files of smallNORB and NORB: where they come from, and their binary format."""

import gzip
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from capsule_models.data.download import download
from capsule_models.errors import ModelsError

KINDS = ("dat", "cat", "info")  # images, classes, and how each picture was taken
_BYTES, _INTEGERS = (0x1E3D4C55, np.dtype("u1")), (0x1E3D4C54, np.dtype("<i4"))
_CHUNK = 1 << 22  # bytes read at a time, and so the most that a header can make us allocate


@dataclass(frozen=True)
class Source:
    url: str
    classes: list[str]
    info_size: int
    algorithm: str
    checksums: dict[str, tuple[str, str, str]]  # part -> those of its three official .gz files

    def parts(self, role: str) -> list[str]:
        """The file-name stems for the role "training" or "testing"."""
        return [part for part in self.checksums if role in part]

    def fetch(self, folder: Path, part: str, kind: str) -> Path:
        """The local file, downloaded first if it is not there."""
        if path := find(folder, part, kind):
            return path
        path = folder / f"{part}-{kind}.mat.gz"
        checksum = self.checksums[part][KINDS.index(kind)]
        download([self.url + path.name], path, checksum, self.algorithm)
        return path


def find(folder: Path, part: str, kind: str) -> Path | None:
    paths = (folder / f"{part}-{kind}{suffix}" for suffix in (".mat", ".mat.gz"))
    return next((path for path in paths if path.is_file()), None)


def read_chunks(path: Path, *, images: bool) -> Iterator[Tensor]:
    """The array in `path`, a few megabytes of its first axis at a time."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield from _parse(file.read, *(_BYTES if images else _INTEGERS))
    except (OSError, EOFError, zlib.error, struct.error, ValueError) as error:
        raise ModelsError(f"{path} is truncated or not the right NORB file: {error}") from error


def _parse(read: Callable[[int], bytes], magic: int, dtype: np.dtype) -> Iterator[Tensor]:
    found, ndim = struct.unpack("<ii", read(8))
    if found != magic or not 1 <= ndim <= 4:
        raise ValueError(f"expected magic number {magic:#x}, 1 to 4 axes; got {found:#x}, {ndim}")
    stored = max(3, ndim)
    count, *shape = struct.unpack(f"<{stored}i", read(4 * stored))[:ndim]
    record = math.prod(shape) * dtype.itemsize
    if min([count, *shape]) < 1 or record > _CHUNK:
        raise ValueError(f"its header gives the impossible shape {[count, *shape]}")
    for start in range(0, count, _CHUNK // record):
        wanted = min(_CHUNK // record, count - start) * record
        data = read(wanted)
        if len(data) < wanted:
            raise ValueError(f"it ends after {start + len(data) // record} of {count} records")
        yield torch.from_numpy(np.frombuffer(data, dtype).reshape(-1, *shape).copy())
    if read(1):  # reading to the end also makes gzip verify its checksum
        raise ValueError(f"it goes on after the {count} records that its header gives")
