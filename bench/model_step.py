"""A whole training step, fused and on the reference: `python bench/model_step.py MODEL`.

A step is everything that the trainer does for a batch: picking and augmenting the images,
forward, backward, the optimisers and the weight average. The images are noise of the data set's
shape. The reference is compiled, except in a GAN: `torch.compile` has no double backward.
"""

import argparse
import copy
import itertools
import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

from capsule_models import recipes, trainer
from capsule_models.data import Images
from capsule_models.gan.critics import CapsuleCritic
from capsule_models.gan.task import GAN
from capsule_models.stepper import Stepper
from capsule_models.tables import print_table
from capsule_models.task import Subject, Task
from capsule_models.world import World, find_device
from capsule_ops.nn import use_reference

# model -> its data set, with its channels and classes
MODELS = {
    "capsnet": ("mnist", 1, 10),
    "matrix-caps": ("smallnorb", 2, 5),
    "capsule-gan": ("mnist", 1, 10),
    "conditional-capsule-gan": ("mnist", 1, 10),
}


class _Given(torch.nn.Module):
    """Stands in for a critic's last convolution: its "images" are already that one's output."""

    kernel_size = (1, 1)

    def forward(self, maps: Tensor) -> Tensor:
        return maps


def capsule_part(task: GAN, images: Images) -> Callable[[], list[Tensor]]:
    """The critic's loss and gradients from the primary capsules' squash on, with no convolution."""
    critic, size = copy.deepcopy(task.model.critic), task.config.batch_size
    assert isinstance(critic, CapsuleCritic)
    labels = images.labels[:size].to(task.world.device)
    with torch.no_grad():
        maps = critic.primary.conv(critic.stem(images.pixels[: 3 * size].to(labels.device) / 255))
    maps = maps.contiguous(memory_format=torch.channels_last)
    both, between = (x.clone().requires_grad_() for x in maps.split(2 * size))
    critic.stem, critic.primary.conv = torch.nn.Sequential(), _Given()
    critic.primary.in_channels = maps.shape[1]

    def step() -> list[Tensor]:
        features = critic.features(both)
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        loss = critic.score(features).view(2, -1).mean(1).diff(dim=0).sum()
        loss = loss + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()
        if task.conditional:
            loss = loss + critic.class_loss(features, labels.repeat(2))
        return list(torch.autograd.grad(loss, [both, between, *critic.parameters()]))

    return step


def whole_step(task: Task, images: Images) -> Callable[[], list[Tensor]]:
    stepper, steps = Stepper(task, images), itertools.count()
    first = next(iter(stepper.phases.values())).module

    def step() -> list[Tensor]:
        stepper(next(steps))
        return [p.grad for p in first.parameters() if p.grad is not None]

    return step


def compare(steps: list[Callable[[], list[Tensor]]], rounds: int, device: torch.device) -> list:
    """Median seconds of ours and the baseline. Their first calls compile, and must agree."""
    ours, theirs = (torch.cat([g.flatten() for g in step()]) for step in steps)
    if not (error := float((ours - theirs).norm() / theirs.norm())) < 1e-2:
        raise SystemExit(f"the two disagree: their gradients are {error:.1e} apart")
    times: list[list[float]] = [[], []]
    for _ in range(rounds):  # in turns, so that a change in load hits both
        for step, seconds in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            seconds.append(time.perf_counter() - start)
    return [median(seconds) for seconds in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS, default="matrix-caps")
    parser.add_argument("--preset", choices=recipes.PRESETS, default="small")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--iterations", type=int, help="default: the preset's")
    parser.add_argument("--data-dir", help="for the real images")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="auto")
    args = vars(parser.parse_args())
    model, rounds, world = (
        args.pop("model"),
        args.pop("rounds"),
        World(find_device(args.pop("device"))),
    )
    dataset, channels, classes = MODELS[model]
    settings = {name: value for name, value in args.items() if value is not None}
    config = recipes.configure(model, {"dataset": dataset, **settings})
    if args["data_dir"]:
        images = trainer.load_data(config).train
    else:
        shape = 24_300, channels, config.pipeline.size, config.pipeline.size
        images = Images(
            torch.randint(256, shape, dtype=torch.uint8), torch.arange(shape[0]) % classes
        )

    subject = Subject(channels, [str(n) for n in range(classes)], fingerprint=0)
    fused, plain = (recipes.build(config, subject, world) for _ in range(2))
    use_reference(plain.model)
    parts: dict[str, Callable] = {"whole step": whole_step}
    if isinstance(plain, GAN):
        parts = {"the critic step's capsules": capsule_part, **parts}
    else:
        plain.model.compile(fullgraph=True, dynamic=False)
    rows = []
    for name, part in parts.items():
        ours, theirs = compare(
            [part(task, images) for task in (fused, plain)], rounds, world.device
        )
        rows.append(
            (name, f"{ours * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms", f"{theirs / ours:.1f}×")
        )
    routing = f"{config.network['iterations']} iterations, batch {config.batch_size}"
    where = f"{world.device}, {torch.get_num_threads()} threads"
    print(f"{model} {config.preset}, {routing}, {where}; median of {rounds}")
    baseline = "eager" if isinstance(plain, GAN) else "compiled"
    print_table(("", "fused", f"{baseline} reference", "ratio"), rows)


if __name__ == "__main__":
    main()
