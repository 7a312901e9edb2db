"""A trained CapsNet that scores generated images against real ones."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from capsule_models.capsnet import CapsNet
from capsule_models.classifier import Classifier
from capsule_models.data import Dataset
from capsule_models.data.images import resize
from capsule_models.errors import ModelsError
from capsule_models.gan import samples, scores
from capsule_models.gan.scores import Verdicts
from capsule_models.gan.task import GAN
from capsule_models.run import Run, read_tensors
from capsule_models.task import Task

_REAL_IMAGES = 20_000  # of the training set, which stand for the real distribution


@dataclass(frozen=True)
class Scorecard:
    """A figure is None where it does not apply, or where a class has too few images for it."""

    name: str
    verdicts: Verdicts
    inception_score: float | None
    modified_inception_score: float | None
    class_accuracy: float | None  # the share of images judged as the class that was asked for
    fid: list[float | None]  # for each class
    images_seen: int | None = None
    history: tuple[tuple[int, float], ...] = ()  # (images seen, Inception Score)

    @property
    def counts(self) -> list[int]:
        return self.verdicts.present.sum(0).tolist()

    @property
    def mean_fid(self) -> float | None:
        """A mean over only the classes that a generator did draw would reward dropping some."""
        known = [value for value in self.fid if value is not None]
        return fmean(known) if len(known) == len(self.fid) else None


class Judge:
    def __init__(self, task: Classifier, data: Dataset) -> None:
        self.task, self.data = task, data
        self.classes, self.multi_label = task.subject.classes, task.subject.multi_label
        order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
        self.real = self.look(data.train.pixels[order[:_REAL_IMAGES]])
        self.test = self.look(data.test.pixels)
        self.temperature = (
            None
            if self.multi_label
            else scores.fit_temperature(self.test.lengths, data.test.labels)
        )

    @torch.no_grad()
    def look(self, pixels: Tensor) -> Verdicts:
        """uint8 `[N, C, S, S]`, of any size S."""
        network, pipeline = self.task.averaged, self.task.config.pipeline
        assert isinstance(network, CapsNet)
        views = (pipeline.views(resize(part, pipeline.size))[0] for part in pixels.split(256))
        capsules = torch.cat([network.capsules(x.to(self.task.world.device)).cpu() for x in views])
        lengths = capsules.norm(dim=-1)
        longest = lengths.argmax(1, keepdim=True) == torch.arange(len(self.classes))
        return Verdicts(capsules.double(), lengths > 0.5 if self.multi_label else longest)

    def card(self, name: str, verdicts: Verdicts, asked: Tensor | None = None) -> Scorecard:
        """`asked` `[N]` are the classes that the images were meant to show."""
        plain = modified = None
        if self.temperature:
            logits = verdicts.lengths / self.temperature
            plain, modified = (
                scores.inception_score(logits),
                scores.modified_inception_score(logits),
            )
        right = None
        if asked is not None and not self.multi_label:
            right = float(verdicts.present.gather(1, asked[:, None]).double().mean())
        return Scorecard(name, verdicts, plain, modified, right, self._distances(verdicts))

    def _distances(self, verdicts: Verdicts) -> list[float | None]:
        return [
            scores.frechet_distance(self.real.of_class(label), verdicts.of_class(label))
            for label in range(len(self.classes))
        ]

    def yardsticks(self) -> list[Scorecard]:
        """The best that a generator could do, and what memorising one image a class would."""
        cards = [self.card("real test images", self.test, self.data.test.labels)]
        if not self.multi_label:
            firsts = self.real.present.byte().argmax(0)[self.real.present.any(0)]
            memorised = self.real[firsts.repeat(scores.FEWEST)]
            cards.append(self.card("one real image a class", memorised))
        return cards

    def score_run(self, folder: Path, gan: GAN, count: int, seed: int) -> Scorecard:
        images, run = gan.sample(count, seed), Run(folder)
        asked = images.labels if gan.conditional else None
        card = self.card(str(folder), self.look(images.pixels), asked)
        history = tuple(
            (seen, scores.inception_score(self.look(pixels).lengths / self.temperature))
            for seen, pixels in samples.kept(run)
            if self.temperature
        )
        steps = read_tensors(run.weights)[1]
        return replace(card, images_seen=steps * gan.config.batch_size, history=history)


def check_fit(judge: Task, judge_folder: Path, gan: GAN, folder: Path) -> None:
    """Refuse a judge whose scores for this GAN would mean nothing."""
    if not isinstance(judge.averaged, CapsNet):
        raise ModelsError(f"a judge is a capsnet, but {judge_folder} holds a {judge.config.model}")
    ours, theirs = gan.subject, judge.subject
    unlabelled = len(ours.classes) == 1
    for what, mine, other in (
        ("data set", gan.config.dataset, judge.config.dataset),
        ("channels", ours.channels, theirs.channels),
        ("classes", theirs.classes if unlabelled else ours.classes, theirs.classes),
    ):
        if mine != other:
            raise ModelsError(
                f"{judge_folder} cannot judge {folder}: they differ in {what} ({other} and {mine})"
            )
