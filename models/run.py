"""A run's folder. Nothing in it is pickled, and every file but the log is replaced whole.

config.json             the format version, the settings, and the data set's classes
metrics.jsonl           one object a line
model.safetensors       the averaged weights, as the network's own state dict
checkpoint.safetensors  all that `--resume` needs
samples/                a GAN's images at each evaluation
"""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from capsule_models.config import Config
from capsule_models.errors import ModelsError
from capsule_models.files import PARTIAL, atomic_write
from capsule_models.task import Subject

FORMAT = 2  # 1 lacks some settings, which then take the defaults of their classes
_LOCK = ".lock"


class Run:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.config = self.folder / "config.json"
        self.metrics = self.folder / "metrics.jsonl"
        self.weights = self.folder / "model.safetensors"
        self.checkpoint = self.folder / "checkpoint.safetensors"

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Hold the folder for training, unless that could destroy something."""
        self.refuse_to_overwrite(resume)
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / _LOCK).acquire(timeout=0)
        except Timeout:
            raise ModelsError(f"another process is training in {self.folder}") from None
        with lock:
            self.refuse_to_overwrite(resume)  # again: another process may just have finished
            for leftover in self.folder.rglob(f".*{PARTIAL}"):
                leftover.unlink()
            yield

    def refuse_to_overwrite(self, resume: bool) -> None:
        if self.config.exists():
            if not resume:
                raise ModelsError(
                    f"{self.folder} already has a run; continue it with --resume, "
                    "or choose another --out"
                )
            if self.weights.exists() and not self.checkpoint.exists():
                raise ModelsError(f"{self.checkpoint} is missing, so the run cannot be resumed")
        elif self.folder.exists() and (
            not self.folder.is_dir()
            or any(p.name != _LOCK and p.suffix != PARTIAL for p in self.folder.iterdir())
        ):
            raise ModelsError(f"{self.folder} is neither a run nor empty; choose another --out")

    def write_config(self, config: Config, subject: Subject) -> None:
        sections = {"config": dataclasses.asdict(config), "data": dataclasses.asdict(subject)}
        with atomic_write(self.config) as file:
            file.write(json.dumps({"format": FORMAT, **sections}, indent=2).encode() + b"\n")

    def read_config(self) -> tuple[Config, Subject]:
        if not self.config.is_file():
            raise ModelsError(f"{self.folder} is not a run: it has no {self.config.name}")
        try:
            stored = json.loads(self.config.read_bytes())
            _check_format(self.config, stored["format"])
            return Config.from_dict(stored["config"]), Subject(**stored["data"])
        except (ValueError, KeyError, TypeError) as error:
            raise ModelsError(f"{self.config} is damaged: {error!r}") from error

    def log(self, line: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        """The whole lines: a kill may have cut the last one short."""
        text = self.metrics.read_bytes() if self.metrics.exists() else b""
        try:
            return [json.loads(line) for line in text.split(b"\n")[:-1]]
        except ValueError as error:
            raise ModelsError(f"{self.metrics} is damaged: {error}") from error

    def forget_after(self, step: int) -> None:
        """Drop the lines that a resumed run is about to write again."""
        kept = [line for line in self.read_metrics() if line["step"] <= step]
        with atomic_write(self.metrics) as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in kept)


def write_tensors(path: Path, tensors: dict[str, Tensor], step: int) -> None:
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    # One entry: safetensors writes several in no fixed order, and equal runs should be equal files.
    metadata = {"capsule_models": json.dumps({"format": FORMAT, "step": step})}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(on_cpu, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], int]:
    """The tensors, and the number of steps that made them."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["capsule_models"])
            _check_format(path, metadata["format"])
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, metadata["step"]
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ModelsError(f"{path} is missing or damaged: {error}") from error


def _check_format(path: Path, found: int) -> None:
    if found > FORMAT:
        raise ModelsError(
            f"{path} has format {found}, and this version reads up to {FORMAT}; upgrade capsule-ops"
        )
