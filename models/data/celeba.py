"""CelebA: aligned faces, and 40 attributes where their list is at hand."""

from pathlib import Path

import torch

from capsule_models.data.folder import image_files, read_images
from capsule_models.data.images import Dataset, Images
from capsule_models.errors import ModelsError

FACE = 148 / 178  # of the shorter side: the usual centre crop of the 178×218 files
_TRAINING, _TESTING = 0, 2  # partition 1 is for validation, and goes unused


def celeba(root: Path, size: int) -> Dataset:
    """torchvision's layout, Kaggle's (nested, with CSV lists), or only the folder of JPEGs."""
    folder = root / "celeba" if (root / "celeba").is_dir() else root
    faces = folder / "img_align_celeba" if (folder / "img_align_celeba").is_dir() else folder
    paths = {path.stem: path for path in image_files(faces)} if faces.is_dir() else {}
    if not paths:
        raise ModelsError(
            f"{faces} has no images. CelebA cannot be downloaded automatically: unzip "
            f"img_align_celeba.zip into {root / 'celeba'}, beside list_attr_celeba.txt"
        )
    attributes, labels = [], torch.zeros(len(paths), dtype=torch.long)
    if listed := _table(folder, "list_attr_celeba", list(paths), {-1, 1}):
        attributes, labels = listed[0], listed[1] > 0
    parts = _table(folder, "list_eval_partition", list(paths), {0, 1, 2})
    # With no official partition, every tenth image is for testing.
    part = parts[1][:, 0] if parts else (torch.arange(len(paths)) % 10 == 1) * _TESTING

    def read(which: int) -> Images:
        chosen = [path for path, p in zip(paths.values(), part.tolist(), strict=True) if p == which]
        return Images(read_images(chosen, size, FACE), labels[part == which])

    return Dataset(read(_TRAINING), read(_TESTING), attributes or ["face"])


def _table(
    folder: Path, name: str, images: list[str], allowed: set[int]
) -> tuple[list[str], torch.Tensor] | None:
    """A list's column names, and its row for each of `images`; None if there is no such list."""
    path = next((p for s in (".txt", ".csv") if (p := folder / (name + s)).exists()), None)
    if path is None:
        return None
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelsError(f"{path} is not UTF-8 text: {error}") from error
    columns: list[str] = []
    rows: dict[str, list[int]] = {}
    values = {str(value): value for value in allowed}
    for number, line in enumerate(text.translate(str.maketrans(',;"', "   ")).splitlines(), 1):
        first, *rest = line.split() or [""]
        if "." not in first and not rows:  # the count of images, or the columns' names
            columns = rest if first == "image_id" else [first, *rest] if rest else columns
        elif first:
            width = len(columns) or 1
            if len(rest) != width or not values.keys() >= set(rest):
                raise ModelsError(
                    f"line {number} of {path} should have a file name and {width} of "
                    f"{sorted(allowed)}"
                )
            rows[Path(first).stem] = [values[value] for value in rest]
    if missing := [image for image in images if image not in rows]:
        raise ModelsError(f"{path} has no line for {len(missing)} image(s), such as {missing[0]}")
    return columns, torch.tensor([rows[image] for image in images], dtype=torch.int8)
