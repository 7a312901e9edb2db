"""Every model by name: its task, and the settings of its presets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from capsule_models.capsnet import CapsNet
from capsule_models.classifier import Classifier
from capsule_models.cnn import CNN
from capsule_models.config import Config
from capsule_models.data import PIPELINES
from capsule_models.errors import ModelsError
from capsule_models.matrix_caps import MatrixCaps
from capsule_models.task import Subject, Task
from capsule_models.world import World

PRESETS = ("small", "paper")


@dataclass(frozen=True)
class Recipe:
    task: Callable[[Config, Subject, World], Task]
    network: dict[str, Any]  # every keyword argument of the network, for the `small` preset
    objective: dict[str, Any]
    small: dict[str, Any]  # the other settings that differ from `Config`'s defaults
    paper: dict[str, Any]  # what the `paper` preset then changes


RECIPES = {
    "capsnet": Recipe(
        partial(Classifier, CapsNet),
        network={
            "channels": 32,
            "primary_types": 8,
            "kernel": 9,
            "stride": 1,
            "iterations": 3,
            "reconstruction": False,
        },
        objective={"loss": "margin", "margin_steps": 2000},
        small={"learning_rate": 3e-3, "half_life": 3000},
        paper={"channels": 256, "primary_types": 32, "learning_rate": 1e-3, "batch_size": 128},
    ),
    "matrix-caps": Recipe(
        partial(Classifier, MatrixCaps),
        network={
            "channels": 64,
            "primary_types": 8,
            "hidden_types": 16,
            "iterations": 2,
            "pose": "matrix",
            "coordinates": True,
            "compete": "window",
            "variance_floor": 5e-4,
            "class_gain": 2.0,
        },
        objective={"loss": "spread", "margin_steps": 2000},
        small={"learning_rate": 3e-3, "batch_size": 32, "half_life": 5000},
        paper={
            "channels": 32,
            "primary_types": 32,
            "hidden_types": 32,
            "iterations": 3,
            "compete": "all",
            "batch_size": 64,
            "half_life": 20_000,
        },
    ),
    "cnn": Recipe(
        partial(Classifier, CNN),
        network={"channels": 32, "hidden": 1024, "dropout": 0.5},
        objective={"loss": "cross-entropy", "margin_steps": 2000},
        small={},
        paper={},
    ),
}


def configure(model: str, settings: Mapping[str, Any]) -> Config:
    """The preset that `settings` names (or `small`), with the rest of `settings` on top."""
    dataset, preset = settings.get("dataset", "digits"), settings.get("preset", "small")
    for value, known in ((model, RECIPES), (dataset, PIPELINES), (preset, PRESETS)):
        if value not in known:
            raise ModelsError(f"expected one of {', '.join(known)}, got {value!r}")
    if settings.get("model", model) != model:
        raise ModelsError(f"the model is {model}, and a setting cannot make it {settings['model']}")
    recipe = RECIPES[model]
    config = Config(model, preset, dataset, PIPELINES[dataset], recipe.network, recipe.objective)
    config = config.updated(recipe.small).updated(recipe.paper if preset == "paper" else {})
    config = config.updated(settings)
    if config.pipeline.crop > config.pipeline.size:
        raise ModelsError(f"crop must be at most size ({config.pipeline.size})")
    return config


def build(config: Config, subject: Subject, world: World) -> Task:
    """A task whose first weights depend only on the seed."""
    if config.model not in RECIPES:
        raise ModelsError(f"this version has no model {config.model!r}")
    torch.manual_seed(config.seed)
    return RECIPES[config.model].task(config, subject, world)
