"""Everything that decides a run's result."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from capsule_models.data import PIPELINES, Pipeline
from capsule_models.data.norb import SPLITS
from capsule_models.errors import ModelsError

CHOICES = {
    "dataset": tuple(PIPELINES),
    "split": SPLITS,
    "precision": ("fp32", "bf16"),
    "loss": ("spread", "margin", "cross-entropy"),
    "pose": ("matrix", "vector"),
    "compete": ("all", "window"),
    "routing": ("literal", "leaky", "children"),
}
# Every other whole number is a size or a count, and so at least 1.
_MAY_BE_ZERO = {"seed", "eval_every", "shift", "test_images", "warmup", "padding", "erase"}


@dataclass(frozen=True)
class Config:
    """A run stores this with every preset written out, so later defaults cannot change it.

    No schedule depends on `epochs` or `steps`: a run that is extended equals one that was
    that long from the start.
    """

    model: str
    preset: str
    dataset: str
    pipeline: Pipeline
    network: dict[str, Any] = field(default_factory=dict)  # the network's keyword arguments
    objective: dict[str, Any] = field(default_factory=dict)  # the settings of the model's task
    data_dir: str = "data"
    split: str = "standard"
    seed: int = 0
    epochs: int = 10
    steps: int | None = None  # the total, in place of `epochs`
    batch_size: int = 64  # over all processes together
    learning_rate: float = 1e-3
    warmup: int = 20  # steps over which the learning rate rises
    half_life: int = 10_000  # steps in which it then halves
    weight_decay: float = 0.0
    clip: float = 0.0  # the largest gradient norm; 0 is no limit
    precision: str = "fp32"
    eval_every: int = 0  # steps; 0 is once an epoch
    test_images: int = 0  # test on a fixed random sample of this many; 0 is all
    log_every: int = 50

    def settings(self) -> dict[str, Any]:
        """Every setting under one flat set of names, as the command line has them."""
        flat = dataclasses.asdict(self)
        for section in ("pipeline", "network", "objective"):
            flat.update(flat.pop(section))
        return flat

    def updated(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with some of `settings()` changed, each checked."""
        current = self.settings()
        new = dict(current)
        for name, value in changes.items():
            if name not in current:
                raise ModelsError(
                    f"{self.model} has no setting {name!r}; it has {', '.join(sorted(current))}"
                )
            _check(name, value, current[name])
            new[name] = float(value) if type(current[name]) is float else value
        if "epochs" in changes and "steps" not in changes:
            new["steps"] = None
        # Absolute, so that `evaluate` and `--resume` work from any folder.
        new["data_dir"] = str(Path(new["data_dir"]).expanduser().absolute())
        stored = dataclasses.asdict(self)
        return Config.from_dict(
            {
                name: {key: new[key] for key in old} if isinstance(old, dict) else new[name]
                for name, old in stored.items()
            }
        )

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "Config":
        return Config(**{**stored, "pipeline": Pipeline(**stored["pipeline"])})

    def learning_rate_at(self, step: int) -> float:
        rise = min(1.0, (step + 1) / (self.warmup + 1))
        return self.learning_rate * rise * 0.5 ** (step / self.half_life)


def _check(name: str, value: Any, like: Any) -> None:
    kind = int if like is None else type(like)
    least = int(kind is int and name not in _MAY_BE_ZERO)
    if name in CHOICES:
        good, expected = value in CHOICES[name], f"one of {', '.join(CHOICES[name])}"
    elif kind is int:
        good, expected = type(value) is int and value >= least, f"an integer, {least} or more"
    elif name in ("beta1", "beta2"):
        good, expected = type(value) in (int, float) and 0 <= value < 1, "from 0 to below 1"
    elif kind is float:
        good = type(value) in (int, float) and 0 <= value < math.inf
        expected = "a finite number, 0 or more"
    else:
        good, expected = type(value) is kind, "true or false" if kind is bool else "text"
    if not good:
        raise ModelsError(f"{name} must be {expected}, got {value!r}")
