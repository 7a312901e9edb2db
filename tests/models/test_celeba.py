"""CelebA's layouts, on small files in its formats."""

import pytest

from capsule_models import data
from capsule_models.errors import ModelsError

from .support import write_celeba


@pytest.mark.parametrize("separator", [" ", ","], ids=["official", "kaggle"])
@pytest.mark.parametrize("inside", ["", "celeba"])
def test_attributes_follow_their_images(tmp_path, separator, inside):
    found = data.load("celeba", write_celeba(tmp_path, 30, separator) / inside, 64)
    assert found.classes == ["Bright", "Always"]
    assert (len(found.train), len(found.test)) == (20, 6)
    for images in found.train, found.test:
        assert images.pixels.shape[1:] == (3, 64, 64)
        assert images.labels[:, 0].equal(images.pixels[:, 0, 32, 32] > 128)
        assert images.labels[:, 1].all()
        assert (images.pixels[:, 0].int() - images.pixels[:, 1]).abs().max() < 40  # no red frame


def test_some_of_the_images_and_no_lists(tmp_path):
    faces = write_celeba(tmp_path) / "celeba" / "img_align_celeba"
    (faces / "000001.jpg").unlink()
    assert data.load("celeba", tmp_path, 16).train.labels[:2, 0].tolist() == [True, False]
    found = data.load("celeba", faces, 16)
    assert (found.classes, len(found.train), len(found.test)) == (["face"], 26, 3)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-5], "line 32 of .*list_attr_celeba.txt"),
        (lambda text: text.replace(b"-1", b"x", 1), "line 3 of"),
        (lambda text: text[: text.index(b"000029")], "no line for 2 image.*000029"),
        (lambda text: b"\xff" + text, "not UTF-8"),
    ],
)
def test_a_damaged_list_is_named(tmp_path, spoil, message):
    path = write_celeba(tmp_path) / "celeba" / "list_attr_celeba.txt"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ModelsError, match=message):
        data.load("celeba", tmp_path, 16)


def test_missing_images_say_where_they_belong(tmp_path):
    with pytest.raises(ModelsError, match=r"unzip img_align_celeba\.zip into"):
        data.load("celeba", tmp_path / "data", 16)
