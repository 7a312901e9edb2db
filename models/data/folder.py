"""A user's own image files."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from capsule_models.data.images import Dataset, Images, resize
from capsule_models.errors import ModelsError

EXTENSIONS = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm"),
    *(".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
TRAIN_FOLDERS = ("train", "training")
TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")


def read_image(path: Path, size: int, centre: float | None = None) -> Tensor:
    """uint8 [3, size, size], as a viewer shows it: upright, and on white where transparent.

    `centre` keeps only a central square, whose side is that share of the shorter one.
    """
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits a pixel, which `convert` would clip
                image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
            elif image.mode == "F":
                raise ValueError("floating-point pixels have no fixed range; save it as PNG")
            white = Image.new("RGBA", image.size, "white")
            pixels = np.array(Image.alpha_composite(white, image.convert("RGBA")).convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ModelsError(f"{path} cannot be read as an image: {error}") from error
    if centre:
        side = max(round(centre * min(pixels.shape[:2])), 1)
        top, left = ((extent - side) // 2 for extent in pixels.shape[:2])
        pixels = pixels[top : top + side, left : left + side]
    return resize(torch.from_numpy(pixels).permute(2, 0, 1)[None], size)[0]


def read_images(paths: Sequence[Path], size: int, centre: float | None = None) -> Tensor:
    """`read_image` of each file, as uint8 [N, 3, size, size]."""
    pixels = torch.empty(len(paths), 3, size, size, dtype=torch.uint8)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        images = pool.map(lambda path: read_image(path, size, centre), paths)
        for n, image in enumerate(tqdm(images, "reading images", len(paths), False, disable=None)):
            pixels[n] = image
    return pixels


def to_grey(pixels: Tensor) -> Tensor:
    """uint8 [N, 3, S, S] -> [N, 1, S, S], by ITU-R 601 luma."""
    luma = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
    return (pixels * luma).sum(1, keepdim=True).round().byte()


def _entries(folder: Path) -> list[Path]:
    # Hidden names include macOS's "._photo.jpg", which has an image's extension and no image.
    return sorted(p for p in folder.iterdir() if p.name[0] != "." and p.name != "__MACOSX")


def image_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if folder.resolve() in above:  # a link back to a parent
        return
    for path in _entries(folder):
        if path.is_dir():
            yield from image_files(path, above | {folder.resolve()})
        elif path.suffix.lower() in EXTENSIONS:
            yield path


def _subfolders(folder: Path) -> list[Path]:
    """Those with an image somewhere inside."""
    above = frozenset({folder.resolve()})
    return [p for p in _entries(folder) if p.is_dir() and any(image_files(p, above))]


def _by_class(folder: Path) -> dict[str, list[Path]]:
    """Each subfolder with images is a class; a folder without any is a single class."""
    above = frozenset({folder.resolve()})
    classes = {p.name: list(image_files(p, above)) for p in _subfolders(folder)}
    if not classes and not (loose := list(image_files(folder))):
        raise ModelsError(f"{folder} has no images ({', '.join(sorted(EXTENSIONS))})")
    return classes or {folder.name: loose}


def _read(files: dict[str, list[Path]], classes: list[str], size: int) -> Images:
    labelled = [(path, classes.index(name)) for name, paths in files.items() for path in paths]
    pixels = read_images([path for path, _ in labelled], size)
    return Images(pixels, torch.tensor([label for _, label in labelled]))


def _layout(root: Path) -> tuple[Path, Path | None]:
    """The folder that holds the training classes, and the one with the test classes, if any."""
    parts = {p.name.lower(): p for p in _subfolders(root)}
    trains, tests = (
        [parts[n] for n in names if n in parts] for names in (TRAIN_FOLDERS, TEST_FOLDERS)
    )
    if not trains or (len(parts) > 1 and not tests):  # beside "car" and "bus", "train" is a class
        return root, None
    # A competition's test folder has no labels, and so no subfolders.
    return trains[0], next((test for test in tests if _subfolders(test)), None)


def folder(root: Path, size: int) -> Dataset:
    """`root/CLASS/*`, or `root/train/CLASS/*` beside `root/test/CLASS/*`."""
    if not root.is_dir():
        raise ModelsError(f"{root} is not a folder; --data-dir should name the images' folder")
    train_folder, test_folder = _layout(root)
    files = _by_class(train_folder)
    classes = list(files)
    train = _read(files, classes, size)
    if test_folder:
        files = _by_class(test_folder)
        if unknown := sorted(files.keys() - set(classes)):
            raise ModelsError(f"{test_folder} has classes that {train_folder} lacks: {unknown}")
        test = _read(files, classes, size)
    else:
        train, test = train.hold_out()
    if not len(test):
        raise ModelsError(f"{root} has too few images: no class has a second one to test on")
    if all((part.pixels == part.pixels[:, :1]).all() for part in (train, test)):
        train, test = (Images(p.pixels[:, :1].contiguous(), p.labels) for p in (train, test))
    return Dataset(train, test, classes)
