import dataclasses
import gzip
import hashlib
import pickle
import shutil
import struct
import tarfile
import tracemalloc

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from capsule_models.data import load, norb_files
from capsule_models.data.download import download
from capsule_models.data.folder import read_image
from capsule_models.data.norb_sources import SOURCES
from capsule_models.errors import ModelsError

from .support import INSTANCES, mat_bytes, write_folder, write_norb


def toys(images):
    return set((images.pixels[:, 0, 0, 0] // 20).tolist())


def views(images):
    return set(images.pixels[:, 1, 0, 0].tolist())  # 25 × elevation + azimuth


def one(root, pattern):
    return next(root.rglob(pattern))


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("name", "parts"), [("smallnorb", (1, 1)), ("norb", (10, 2))])
def test_norb_standard_split(tmp_path, name, parts, packed):
    data = load(name, write_norb(tmp_path, name, packed), 8)
    assert data.train.pixels.shape == (150 * parts[0], 2, 8, 8)
    assert data.test.labels.tolist() == [0, 1, 2, 3, 4] * 30 * parts[1]
    assert (toys(data.train), toys(data.test)) == tuple(map(set, INSTANCES.values()))
    assert load(name, tmp_path / name, 8).fingerprint() == data.fingerprint()


@pytest.mark.parametrize("has_info", [True, False])
@pytest.mark.parametrize(
    ("split", "familiar", "novel"),
    [("azimuth", {54, 80, 79, 105}, {56, 81}), ("elevation", {54, 56, 80}, {79, 81, 105})],
)
def test_viewpoint_splits_share_no_toy(tmp_path, has_info, split, familiar, novel):
    write_norb(tmp_path)
    if not has_info:
        one(tmp_path, "*training-info*").unlink()
    data = load("smallnorb", tmp_path, 8, split)
    assert (views(data.train), views(data.test), views(data.novel)) == (familiar, familiar, novel)
    assert toys(data.train) == ({4, 6, 7, 8, 9} if has_info else {0, 1, 2})
    assert not toys(data.train) & (toys(data.test) | toys(data.novel))
    assert ("split by instance" in data.note) != has_info


def test_holdout_uses_only_training_toys(tmp_path):
    data = load("smallnorb", write_norb(tmp_path), 8, "holdout")
    assert (toys(data.train), toys(data.test)) == ({4, 6, 7, 8}, {9})
    one(tmp_path, "*training-info*").unlink()
    assert len(load("smallnorb", tmp_path, 8).train) == 150
    with pytest.raises(ModelsError, match="training-info"):
        load("smallnorb", tmp_path, 8, "holdout")


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*training-dat*", lambda b: b[:-1]),
        ("*training-dat*", lambda b: b[:10]),
        ("*training-dat*", lambda b: b + b"\0"),
        ("*training-dat*", lambda b: b"<html>Not Found</html>"),
        ("*training-dat*", lambda b: b[:8] + struct.pack("<4i", 2**31 - 1, 2, 96, 96) + b[24:]),
        ("*training-dat*", lambda b: b[:8] + struct.pack("<4i", 1, 2, 2**20, 2**20) + b[24:]),
        ("*training-dat*", lambda b: b[:4] + struct.pack("<i", 2**30) + b[8:]),
        ("*testing-dat*", lambda b: mat_bytes(np.zeros((150, 12, 12), np.uint8))),
        ("*testing-cat*", lambda b: mat_bytes(np.zeros(149, "<i4"))),
        ("*testing-cat*", lambda b: mat_bytes(np.full(150, 5, "<i4"))),
        ("*testing-cat*", None),
    ],
)
def test_a_bad_norb_file_is_named_and_allocates_little(tmp_path, pattern, damage):
    path = one(write_norb(tmp_path), pattern)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    tracemalloc.start()
    try:
        with pytest.raises(ModelsError, match=path.name):
            load("smallnorb", tmp_path, 8)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    packed=st.booleans(),
    cut=st.integers(1, 30),
)
def test_mat_files_round_trip_and_no_prefix_does(tmp_path_factory, shape, packed, cut):
    array = np.arange(np.prod(shape), dtype="<i4").reshape(shape)
    path = tmp_path_factory.getbasetemp() / f"array.mat{'.gz' * packed}"
    whole = gzip.compress(mat_bytes(array)) if packed else mat_bytes(array)
    path.write_bytes(whole)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(norb_files, "_CHUNK", 2 * array[0].nbytes)
        assert (
            torch.cat(list(norb_files.read_chunks(path, images=False))).tolist() == array.tolist()
        )
    path.write_bytes(whole[:-cut])
    with pytest.raises(ModelsError, match=path.name):
        list(norb_files.read_chunks(path, images=False))


def test_norb_downloads_with_checksums(tmp_path, monkeypatch):
    site = write_norb(tmp_path / "site", packed=True) / "smallnorb"
    source = SOURCES["smallnorb"]
    sums = {p: [md5(site / f"{p}-{k}.mat.gz") for k in norb_files.KINDS] for p in source.checksums}
    source = dataclasses.replace(source, url=site.as_uri() + "/")
    monkeypatch.setitem(SOURCES, "smallnorb", source)
    with pytest.raises(ModelsError, match=r"md5 is \w+, expected"):
        load("smallnorb", tmp_path / "data", 8)
    assert not list((tmp_path / "data" / "smallnorb").iterdir())
    monkeypatch.setitem(SOURCES, "smallnorb", dataclasses.replace(source, checksums=sums))
    assert len(load("smallnorb", tmp_path / "data", 8).test) == 150
    assert len(list((tmp_path / "data" / "smallnorb").iterdir())) == 6


def test_download_tries_each_mirror(tmp_path):
    (tmp_path / "whole").write_bytes(b"capsules")
    (tmp_path / "cut").write_bytes(b"caps")
    urls = [(tmp_path / name).as_uri() for name in ("absent", "cut", "whole")]
    download(urls, tmp_path / "out" / "file", md5(tmp_path / "whole"))
    assert [p.read_bytes() for p in (tmp_path / "out").iterdir()] == [b"capsules"]


def test_mnist_plain_packed_and_damaged(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
    images = struct.pack(">4i", 0x803, 3, 28, 28) + pixels.tobytes()
    labels = struct.pack(">2i", 0x801, 3) + bytes([7, 0, 9])
    for part, pack, suffix in (("train", bytes, ""), ("t10k", gzip.compress, ".gz")):
        (raw / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(images))
        (raw / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(labels))
    data = load("mnist", tmp_path, 28)
    for part in (data.train, data.test):
        assert np.array_equal(part.pixels[:, 0], pixels)
        assert part.labels.tolist() == [7, 0, 9]
    turned = load("rotated-mnist", tmp_path, 28).train
    assert turned.labels.tolist() == [7, 0, 9]
    assert all(np.array_equal(turned.pixels[n, 0], np.rot90(pixels[n], n)) for n in range(3))
    for path in sorted(raw.iterdir()):
        whole = path.read_bytes()
        for damaged in (whole[:-1], b"", b"<html>Not Found</html>"):
            path.write_bytes(damaged)
            with pytest.raises(ModelsError, match=path.name):
                load("mnist", tmp_path, 28)
        path.write_bytes(whole)
    (raw / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 0x801, 2) + bytes(2))
    with pytest.raises(ModelsError, match="each of the 3 images"):
        load("mnist", tmp_path, 28)


def test_cifar10_from_its_archive(tmp_path, monkeypatch):
    source = torchvision.datasets.CIFAR10
    folder = tmp_path / "site" / source.base_folder
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)
    (folder / "batch").write_bytes(pickle.dumps({"data": pixels, "labels": [1, 0]}))
    (folder / "meta").write_bytes(pickle.dumps({"names": ["a", "b"]}))
    archive = tmp_path / "site" / source.filename
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    batches = [["batch", md5(folder / "batch")]]
    meta = {"filename": "meta", "key": "names", "md5": md5(folder / "meta")}
    stand_ins = {"url": archive.as_uri(), "tgz_md5": md5(archive), "meta": meta}
    for name, value in {**stand_ins, "train_list": batches, "test_list": batches}.items():
        monkeypatch.setattr(source, name, value)
    data = load("cifar10", tmp_path / "data", 32)
    assert np.array_equal(data.train.pixels.flatten(1), pixels)
    assert (data.test.labels.tolist(), data.classes) == ([1, 0], ["a", "b"])
    one(tmp_path / "data", "batch").write_bytes(b"")
    with pytest.raises(ModelsError, match="batch is missing or damaged"):
        load("cifar10", tmp_path / "data", 32)


def test_a_folder_as_users_have_it(tmp_path):
    for name in ("cat", "dog/nested", "empty", ".ipynb_checkpoints", "__MACOSX"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("cat/a.PNG", "cat/b.JPEG", "dog/a.Bmp", "dog/nested/b.tif", "__MACOSX/a.png"):
        Image.new("L", (len(name), 30), 100).save(tmp_path / name)
    for name in ("cat/._a.PNG", "cat/Thumbs.db", "dog/notes.txt", "README", ".DS_Store"):
        (tmp_path / name).write_text("stray")
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    data = load("folder", tmp_path, 8)
    assert (data.classes, data.train.labels.tolist()) == (["cat", "dog"], [0, 1])
    assert data.test.pixels.shape == (2, 1, 8, 8)
    assert (data.train.pixels == 100).all()
    Image.new("RGB", (5, 5), "red").save(tmp_path / "dog" / "z.webp")
    assert load("folder", tmp_path, 8).train.pixels.shape == (3, 3, 8, 8)
    (tmp_path / "cat" / "a.PNG").write_bytes((tmp_path / "cat" / "a.PNG").read_bytes()[:45])
    with pytest.raises(ModelsError, match=r"a\.PNG"):
        load("folder", tmp_path, 8)


def test_test_classes_are_matched_by_name(tmp_path):
    write_folder(tmp_path / "Train")
    shutil.copytree(tmp_path / "Train" / "[bold]red", tmp_path / "val" / "[bold]red")
    data = load("folder", tmp_path, 8)
    assert (len(data.train), data.test.labels.tolist()) == (
        20,
        [data.classes.index("[bold]red")] * 10,
    )
    assert data.classes[0] != "[bold]red"
    (tmp_path / "val" / "[bold]red").rename(tmp_path / "val" / "green")
    with pytest.raises(ModelsError, match="green"):
        load("folder", tmp_path, 8)


@pytest.mark.parametrize(
    ("folders", "classes", "sizes"),
    [
        ("car train", ["car", "train"], (4, 2)),
        ("training/a training/b testing/b", ["a", "b"], (6, 3)),
        ("train/a train/b", ["a", "b"], (4, 2)),
        ("train/a train/b test", ["a", "b"], (4, 2)),
        ("train/a train/b test valid/a", ["a", "b"], (6, 3)),
    ],
)
def test_folder_layouts(tmp_path, folders, classes, sizes):
    for name in folders.split():
        (tmp_path / name).mkdir(parents=True)
        for i in range(3):
            Image.new("L", (4, 4)).save(tmp_path / name / f"{i}.png")
    data = load("folder", tmp_path, 4)
    assert (data.classes, (len(data.train), len(data.test))) == (classes, sizes)


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    path = tmp_path / "image.png"
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(path)
    assert (read_image(path, 2) == 128).all()
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(path)
    assert (read_image(path, 2) == 255).all()
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)).save(path, exif=exif)
    assert read_image(path, 2)[0].tolist() == [[3, 1], [4, 2]]
