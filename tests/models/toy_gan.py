"""The smallest task with two optimisers, noise, a gradient penalty and no accuracy.

As a script, under torchrun, it trains into the folder that its argument names.
"""

import sys

import torch
from torch import nn

from capsule_models import recipes, trainer
from capsule_models.task import Phase, Task
from capsule_models.world import join


class ToyGAN(Task):
    def __init__(self, config, subject, world):
        pixels = config.pipeline.crop**2
        critic = nn.Sequential(nn.Linear(pixels, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
        model = nn.ModuleDict({"generator": nn.Linear(4, pixels), "critic": critic})
        super().__init__(config, subject, model, world)

    def phases(self):
        losses = {"critic": self.critic_loss, "generator": self.generator_loss}
        return {
            name: Phase(
                self.model[name], torch.optim.SGD(self.model[name].parameters(), momentum=0.5), loss
            )
            for name, loss in losses.items()
        }

    def draw(self, images, generator):
        return {
            "real": self.config.pipeline.augment(images.pixels, generator).flatten(1),
            "noise": torch.randn(len(images), 4, generator=generator),
            "mix": torch.rand(len(images), 1, generator=generator),
        }

    def critic_loss(self, batch, step):
        critic, fake = self.model.critic, self.model.generator(batch["noise"]).detach()
        between = fake.lerp(batch["real"], batch["mix"]).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        gap = critic(fake).mean() - critic(batch["real"]).mean()
        return {"critic_loss": gap + 10 * penalty, "penalty": penalty}

    def generator_loss(self, batch, step):
        return {"generator_loss": -self.model.critic(self.model.generator(batch["noise"])).mean()}

    def evaluate(self, data, folder, step):
        return {}


RECIPE = recipes.Recipe(ToyGAN, {}, {}, {"steps": 6, "batch_size": 7, "learning_rate": 0.1}, {})

if __name__ == "__main__":
    recipes.RECIPES["toy-gan"] = RECIPE
    with join("cpu") as world:
        trainer.train("toy-gan", sys.argv[1], {}, world=world)
