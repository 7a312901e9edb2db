"""Training a Wasserstein GAN with a gradient penalty, plain or with an auxiliary classifier."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from capsule_models.batch_norm import calibrate
from capsule_models.config import Config
from capsule_models.data import Dataset, Images
from capsule_models.errors import ModelsError
from capsule_models.gan import samples
from capsule_models.gan.critics import Critic
from capsule_models.gan.generator import Generator
from capsule_models.task import Batch, Phase, Subject, Task
from capsule_models.world import World

_KEPT_SAMPLES = 1000  # at each evaluation, for a judge to score later
_CALIBRATION_SAMPLES = 2048


class Players(nn.Module):
    def __init__(self, generator: Generator, critic: Critic) -> None:
        super().__init__()
        self.generator, self.critic = generator, critic


class GAN(Task):
    model: Players
    averaged: Players
    evaluates_early = True

    def __init__(
        self,
        critic: type[Critic],
        conditional: bool,
        config: Config,
        subject: Subject,
        world: World,
    ) -> None:
        if conditional and (subject.multi_label or len(subject.classes) < 2):
            has = "attributes" if subject.multi_label else "only one class"
            raise ModelsError(
                f"{config.model} needs images in two classes or more, but those in "
                f"{config.data_dir} have {has}; use {config.model.removeprefix('conditional-')}"
            )
        self.conditional = conditional
        shape = subject.channels, config.pipeline.crop, len(subject.classes) * conditional
        options = dict(config.network)
        generator = Generator(*shape, options.pop("generator_width"), options.pop("noise"))
        super().__init__(config, subject, Players(generator, critic(*shape, **options)), world)

    def phases(self) -> dict[str, Phase]:
        def phase(player: nn.Module) -> torch.optim.Optimizer:
            betas = self.config.objective["beta1"], self.config.objective["beta2"]
            return torch.optim.AdamW(
                player.parameters(), betas=betas, weight_decay=self.config.weight_decay, fused=True
            )

        critic, generator = self.model.critic, self.model.generator
        return {
            "critic": Phase(critic, phase(critic), self.critic_loss),
            "generator": Phase(generator, phase(generator), self.generator_loss),
        }

    def draw(self, images: Images, generator: torch.Generator) -> Batch:
        """Generated images get the real ones' labels, and so the same share of each class."""
        return {
            "real": self.config.pipeline.augment(images.pixels, generator) * 2 - 1,
            "labels": images.labels,
            "critic_noise": torch.randn(
                len(images), self.model.generator.noise, generator=generator
            ),
            "generator_noise": torch.randn(
                len(images), self.model.generator.noise, generator=generator
            ),
            "mix": torch.rand(len(images), 1, 1, 1, generator=generator),
        }

    def critic_loss(self, batch: Batch, step: int) -> dict[str, Tensor]:
        critic, real, labels = self.model.critic, batch["real"], batch["labels"]
        with torch.no_grad():
            fake = self.model.generator(batch["critic_noise"], labels).to(real.dtype)
        features = critic.features(torch.cat([real, fake]))
        real_score, fake_score = critic.score(features).to(real.dtype).view(2, -1).mean(1)
        between = fake.lerp(real, batch["mix"]).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        figures = {"distance": real_score - fake_score, "penalty": penalty}
        loss = self.config.objective["penalty"] * penalty - figures["distance"]
        if self.conditional:  # the mean over real images plus that over generated ones
            figures["class_loss"] = 2 * critic.class_loss(features, labels.repeat(2))
            loss = loss + self.config.objective["class_weight"] * figures["class_loss"]
        return {"critic_loss": loss, **figures}

    def generator_loss(self, batch: Batch, step: int) -> dict[str, Tensor]:
        critic, labels = self.model.critic, batch["labels"]
        features = critic.features(self.model.generator(batch["generator_noise"], labels))
        loss = -critic.score(features).to(batch["real"].dtype).mean()
        if self.conditional:
            loss = loss + self.config.objective["class_weight"] * critic.class_loss(
                features, labels
            )
        return {"generator_loss": loss}

    def settle_average(self, images: Images) -> None:
        noise, labels = (
            x.to(self.world.device) for x in self._inputs(_CALIBRATION_SAMPLES, seed=0)
        )
        calibrate(self.averaged.generator, zip(noise.split(256), labels.split(256), strict=True))

    def _inputs(self, count: int, seed: int, label: int | None = None) -> tuple[Tensor, Tensor]:
        """Sample n has the same noise whatever `count` is. Without `label`, classes take turns."""
        noise = np.random.default_rng(seed).standard_normal(
            (count, self.model.generator.noise), np.float32
        )
        turns = torch.arange(count) % len(self.subject.classes)
        return torch.from_numpy(noise), turns if label is None else torch.full_like(turns, label)

    @torch.no_grad()
    def sample(self, count: int, seed: int = 0, label: int | None = None) -> Images:
        """Images from the averaged generator. Their labels mean something only if conditional."""
        noise, labels = self._inputs(count, seed, label)
        pixels = []
        for part in zip(noise.split(256), labels.split(256), strict=True):
            images = self.averaged.generator(*(x.to(self.world.device) for x in part))
            pixels.append((127.5 * (images + 1)).round().byte().contiguous().cpu())
        return Images(torch.cat(pixels), labels)

    def evaluate(self, data: Dataset, folder: Path, step: int) -> dict[str, float]:
        if self.world.is_main:
            samples.keep(self.sample(_KEPT_SAMPLES), self.columns, folder, step)
        return {"samples": _KEPT_SAMPLES}

    @property
    def columns(self) -> int:
        """Of a grid: one for each class, where that is legible."""
        classes = len(self.subject.classes)
        return classes * max(10 // classes, 1) if self.conditional and classes <= 20 else 10
