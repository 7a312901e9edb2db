"""Classification, for any network that maps images to one score for each class."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import capsule_ops
from capsule_models.batch_norm import calibrate
from capsule_models.capsnet import CapsNet
from capsule_models.cnn import CNN
from capsule_models.config import Config
from capsule_models.data import Dataset, Images
from capsule_models.errors import ModelsError
from capsule_models.task import Batch, Phase, Subject, Task
from capsule_models.world import World

_RECONSTRUCTION_WEIGHT = 0.0005  # on the summed squared error, as in the CapsNet paper
_CALIBRATION_IMAGES = 512
_FIRST_MARGIN, _LAST_MARGIN = 0.2, 0.9


class Classifier(Task):
    def __init__(
        self, network: type[nn.Module], config: Config, subject: Subject, world: World
    ) -> None:
        if len(subject.classes) < 2:
            raise ModelsError(
                f"a classifier needs two classes or more, but {config.data_dir} has only "
                f"{subject.classes}; give each class a subfolder"
            )
        shape = subject.channels, config.pipeline.crop, len(subject.classes)
        super().__init__(config, subject, network(*shape, **config.network), world)

    def phases(self) -> dict[str, Phase]:
        optimizer = torch.optim.AdamW(
            self.model.parameters(), weight_decay=self.config.weight_decay, fused=True
        )
        return {"network": Phase(self.model, optimizer, self.loss)}

    def draw(self, images: Images, generator: torch.Generator) -> Batch:
        inputs = self.config.pipeline.augment(images.pixels, generator)
        return {"images": inputs, "labels": images.labels}

    def margin(self, step: int) -> float:
        """The spread loss's margin, which rises linearly for `margin_steps` and then stays."""
        progress = min(1.0, step / self.config.objective["margin_steps"])
        return _FIRST_MARGIN + (_LAST_MARGIN - _FIRST_MARGIN) * progress

    def loss(self, batch: Batch, step: int) -> dict[str, Tensor]:
        model, images, labels = self.model, batch["images"], batch["labels"]
        extra: Tensor | float = 0.0
        if isinstance(model, CapsNet) and model.decoder is not None:
            capsules = model.capsules(images)
            output = capsules.norm(dim=-1).float()
            if self.config.pipeline.standardize:  # the decoder ends in a sigmoid
                images = images.sigmoid()
            error = model.reconstruct(capsules, labels) - images
            extra = _RECONSTRUCTION_WEIGHT * error.square().sum() / len(images)
        else:
            output = model(images).float()
        right = self._decide(self._scores(output)) == labels
        loss = self._class_loss(output, labels, step) + extra
        return {"loss": loss, "train_accuracy": right.float().mean()}

    def _class_loss(self, output: Tensor, labels: Tensor, step: int) -> Tensor:
        kind = self.config.objective["loss"]
        if kind == "spread":
            return capsule_ops.spread_loss(self._scores(output), labels, self.margin(step))
        if kind == "margin":
            return capsule_ops.margin_loss(self._scores(output), labels)
        logits = output if isinstance(self.model, CNN) else output.logit(1e-6)
        if self.subject.multi_label:
            return F.binary_cross_entropy_with_logits(logits, labels.float())
        return F.cross_entropy(logits, labels)

    def _decide(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def _scores(self, output: Tensor) -> Tensor:
        """From 0 to 1. Capsules' lengths and activations already are, and need not sum to 1."""
        return output.softmax(1) if isinstance(self.model, CNN) else output

    def settle_average(self, images: Images) -> None:
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        parts = order[:_CALIBRATION_IMAGES].chunk(4 if len(images) >= _CALIBRATION_IMAGES else 1)
        views = (self.config.pipeline.views(images.pixels[part])[0] for part in parts)
        calibrate(self.averaged, ([view.to(self.world.device)] for view in views))

    @torch.no_grad()
    def predict(self, pixels: Tensor, crops: int = 1) -> Tensor:
        """uint8 `[N, C, size, size]` -> scores `[N, classes]`, averaged over `crops` crops."""
        scores = []
        for chunk in pixels.split(self.config.batch_size):
            views = self.config.pipeline.views(chunk, crops)
            with self.autocast():
                outputs = [self.averaged(view.to(self.world.device)) for view in views]
            scores.append(torch.stack([self._scores(x.float()) for x in outputs]).mean(0))
        return torch.cat(scores).cpu()

    def confusion(self, images: Images, crops: int = 1) -> Tensor:
        """Counts `[true class, predicted class]`, over all of the processes."""
        classes = len(self.subject.classes)
        mine = images[self.world.rank :: self.world.size]
        guesses = self.predict(mine.pixels, crops).argmax(1) if len(mine) else mine.labels
        counts = torch.bincount(mine.labels * classes + guesses, minlength=classes**2)
        return self.world.sum(counts.to(self.world.device)).view(classes, classes).cpu()

    def evaluate(self, data: Dataset, folder: Path, step: int) -> dict[str, float]:
        return {"test_accuracy": accuracy(self.confusion(data.test))}


class Tagger(Classifier):
    """For attributes: an image has each one whose score is above 0.5."""

    def _scores(self, output: Tensor) -> Tensor:
        return output.sigmoid() if isinstance(self.model, CNN) else output

    def _decide(self, scores: Tensor) -> Tensor:
        return scores > 0.5

    def accuracies(self, images: Images, crops: int = 1) -> Tensor:
        """For each attribute, over all of the processes."""
        mine = images[self.world.rank :: self.world.size]
        guesses = self._decide(self.predict(mine.pixels, crops)) if len(mine) else mine.labels
        right = (guesses == mine.labels).sum(0).to(self.world.device)
        return self.world.sum(right).cpu() / len(images)

    def evaluate(self, data: Dataset, folder: Path, step: int) -> dict[str, float]:
        return {"test_accuracy": float(self.accuracies(data.test).mean())}


def classifier(network: type[nn.Module], config: Config, subject: Subject, world: World) -> Task:
    if subject.multi_label and config.objective["loss"] == "spread":
        raise ModelsError("the spread loss needs one class an image; use --loss margin")
    return (Tagger if subject.multi_label else Classifier)(network, config, subject, world)


def accuracy(confusion: Tensor) -> float:
    return int(confusion.trace()) / int(confusion.sum())
