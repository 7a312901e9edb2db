"""Checked downloads."""

import hashlib
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from capsule_models.errors import ModelsError
from capsule_models.files import atomic_write


def download(urls: Sequence[str], path: Path, checksum: str, algorithm: str = "md5") -> None:
    """Save the first of `urls` that has the right checksum as `path`, or leave nothing."""
    failures = []
    for url in urls:
        digest = hashlib.new(algorithm, usedforsecurity=False)
        try:
            with urlopen(url, timeout=30) as response, atomic_write(path) as file:
                with tqdm(desc=path.name, unit="B", unit_scale=True, disable=None) as bar:
                    while chunk := response.read(1 << 20):
                        digest.update(chunk)
                        bar.update(file.write(chunk))
                if digest.hexdigest() != checksum:
                    raise ValueError(f"{algorithm} is {digest.hexdigest()}, expected {checksum}")
            return
        except (OSError, HTTPException, ValueError) as error:
            failures.append(f"{url}: {error}")
    raise ModelsError(
        f"{path} is missing and could not be downloaded ({'; '.join(failures)}). "
        "Put the file there, or point --data-dir at the folder that has it."
    )
