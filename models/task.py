"""What the trainer asks of a model. A classifier has one phase; a GAN has two."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from capsule_models.batch_norm import norms_in
from capsule_models.config import Config
from capsule_models.data import Dataset, Images
from capsule_models.world import World

Batch = dict[str, Tensor]  # every value has one row for each sample


@dataclass(frozen=True)
class Subject:
    """What a model must know about its data set, stored so that it opens without the data."""

    channels: int
    classes: list[str]
    fingerprint: int
    multi_label: bool = False  # the classes are attributes, of which an image has any number

    @staticmethod
    def of(data: Dataset) -> "Subject":
        pixels, labels = data.train.pixels, data.train.labels
        return Subject(pixels.shape[1], data.classes, data.fingerprint(), labels.dim() == 2)


@dataclass(frozen=True)
class Phase:
    """One optimiser's turn in a step.

    `loss(batch, step)` returns batch means by name. Its first entry is the whole loss, gradient
    penalty included: the trainer calls backward once, on that, and only for `module`.
    """

    module: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[Batch, int], dict[str, Tensor]]


class Task(ABC):
    """A model with its losses and its evaluation.

    `model` is what trains. `averaged` follows it, as a running mean of its weights over about the
    last tenth of the steps, and is what gets evaluated and saved for use. That mean gives what
    annealing the learning rate to zero would, with no need to know where the run ends.
    """

    evaluates_early = False  # also after steps 32, 64, 128, ... before the first regular time

    def __init__(self, config: Config, subject: Subject, model: nn.Module, world: World) -> None:
        self.config, self.subject, self.world = config, subject, world
        self.model = model.to(world.device)
        self.restart_average()
        for norm in norms_in(self.model):
            norm.shared = world.size > 1

    def restart_average(self) -> None:
        """Make `averaged` a copy of `model`, as is needed after a change to its modules."""
        self.averaged = copy.deepcopy(self.model).requires_grad_(False).eval()

    @abstractmethod
    def phases(self) -> dict[str, Phase]:
        """New optimisers, in the order in which they take their turns."""

    @abstractmethod
    def draw(self, images: Images, generator: torch.Generator) -> Batch:
        """Augment the whole batch and draw any noise, before the processes divide it."""

    @abstractmethod
    def evaluate(self, data: Dataset, folder: Path, step: int) -> dict[str, float]:
        """Figures for `metrics.jsonl`. Every process calls it; the main one may save pictures."""

    def settle_average(self, images: Images) -> None:  # noqa: B027
        """Calibrate any batch norm in `averaged`, before it is used or saved.

        The result may depend only on the weights and on `images`, the training set.
        """

    def autocast(self) -> torch.autocast:
        enabled = self.config.precision == "bf16"
        return torch.autocast(self.world.device.type, torch.bfloat16, enabled=enabled)

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        for mean, new in zip(self.averaged.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(new, 10 / (step + 10))
        for kept, current in zip(self.averaged.buffers(), self.model.buffers(), strict=True):
            kept.copy_(current)
