from urllib.error import URLError
from urllib.request import urlopen

import pytest

from capsule_models import trainer
from capsule_models.data import download

from .support import TINY, write_folder, write_norb


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Only file:// addresses open, so no test can reach a real download host."""

    def local_only(url, timeout):
        if not url.startswith("file://"):
            raise URLError("offline")
        return urlopen(url, timeout=timeout)

    monkeypatch.setattr(download, "urlopen", local_only)


@pytest.fixture(scope="session")
def norb_root(tmp_path_factory):
    return write_norb(tmp_path_factory.mktemp("norb"))


@pytest.fixture(scope="session")
def image_root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """A CapsNet that has learnt the digits. Tests that change a run copy it first."""
    out = tmp_path_factory.mktemp("runs") / "digits"
    trainer.train("capsnet", out, {**TINY["capsnet"], "epochs": 5, "batch_size": 32})
    return out
