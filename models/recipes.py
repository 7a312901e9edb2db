"""Every model by name: its task, and the settings of its presets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from capsule_models.capsnet import CapsNet
from capsule_models.classifier import classifier
from capsule_models.cnn import CNN
from capsule_models.config import Config
from capsule_models.data import PIPELINES, Pipeline
from capsule_models.errors import ModelsError
from capsule_models.gan.critics import CapsuleCritic, ConvCritic, Critic
from capsule_models.gan.task import GAN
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
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)  # ... and some data sets
    augments: bool = True  # False: images are shown as they are, for a generator to imitate


def _gan(critic: type[Critic], conditional: bool, small: dict, paper: dict) -> Recipe:
    """All GANs share their generator and optimiser; `small` and `paper` describe the critic."""
    return Recipe(
        partial(GAN, critic, conditional),
        network={"generator_width": 16, "noise": 10, **small},
        objective={"penalty": 10.0, "beta1": 0.0, "beta2": 0.99}
        | ({"class_weight": 10.0} if conditional else {}),
        small={"learning_rate": 3e-3, "half_life": 3000, "epochs": 5},
        paper={
            "generator_width": 128,
            "noise": 100,
            "learning_rate": 2e-4,
            "half_life": 10**9,
            "batch_size": 128,
            "epochs": 50,
            "beta1": 0.5,
            "beta2": 0.999,
            **({"class_weight": 1.0} if conditional else {}),
            **paper,
        },
        datasets={"folder": {"size": 64, "crop": 64}},
        augments=False,
    )


_CAPSULE_CRITIC = (
    {
        "channels": 24,
        "primary_types": 12,
        "kernel": 9,
        "stride": 2,
        "padding": 1,
        "iterations": 3,
        "routing": "leaky",
    },
    {"channels": 256, "primary_types": 32, "kernel": 9, "stride": 1, "padding": 0},
)


RECIPES = {
    "capsnet": Recipe(
        partial(classifier, CapsNet),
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
        datasets={"celeba": {"stride": 2}},
    ),
    "matrix-caps": Recipe(
        partial(classifier, MatrixCaps),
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
            "batch_norm": True,
        },
        objective={"loss": "spread", "margin_steps": 400},
        small={"learning_rate": 1e-2, "batch_size": 32, "half_life": 4000},
        paper={
            "channels": 32,
            "primary_types": 32,
            "hidden_types": 32,
            "iterations": 3,
            "compete": "all",
            "batch_size": 64,
            "learning_rate": 3e-3,
            "half_life": 20_000,
        },
    ),
    "cnn": Recipe(
        partial(classifier, CNN),
        network={"channels": 32, "hidden": 1024, "dropout": 0.5},
        objective={"loss": "cross-entropy", "margin_steps": 2000},
        small={},
        paper={},
    ),
    "capsule-gan": _gan(CapsuleCritic, False, *_CAPSULE_CRITIC),
    "conditional-capsule-gan": _gan(CapsuleCritic, True, *_CAPSULE_CRITIC),
    # Each CNN critic has about as many parameters as its capsule twin.
    "wgan-gp": _gan(ConvCritic, False, {"channels": 14}, {"channels": 64}),
    "conditional-wgan-gp": _gan(ConvCritic, True, {"channels": 18}, {"channels": 64}),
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
    pipeline = PIPELINES[dataset]
    if not recipe.augments:
        pipeline = Pipeline(pipeline.crop, pipeline.crop)
    config = Config(model, preset, dataset, pipeline, recipe.network, recipe.objective)
    config = config.updated(recipe.small).updated(recipe.paper if preset == "paper" else {})
    config = config.updated(recipe.datasets.get(dataset, {})).updated(settings)
    if config.pipeline.crop > config.pipeline.size:
        raise ModelsError(f"crop must be at most size ({config.pipeline.size})")
    return config


def build(config: Config, subject: Subject, world: World) -> Task:
    """A task whose first weights depend only on the seed."""
    if config.model not in RECIPES:
        raise ModelsError(f"this version has no model {config.model!r}")
    torch.manual_seed(config.seed)
    return RECIPES[config.model].task(config, subject, world)
