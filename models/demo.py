"""`capsule-models demo`: the drop-in on a plain CapsNet, its step times, and a whole training."""

import copy
import dataclasses
import tempfile
import time
from statistics import median

import torch

import capsule_ops
from capsule_models import trainer
from capsule_models.capsnet import CapsNet
from capsule_models.classifier import Classifier
from capsule_models.data import Images
from capsule_models.errors import ModelsError
from capsule_models.plain_capsnet import PlainCapsNet
from capsule_models.recipes import configure
from capsule_models.run import Run
from capsule_models.stepper import Stepper
from capsule_models.tables import print_table
from capsule_models.task import Subject, Task
from capsule_models.world import World
from capsule_ops.nn import use_reference

# Light convolutions under the paper's routing layer: 1,152 children of size 8, 10 parents of 16.
_NETWORK = {"channels": 16, "primary_types": 32, "kernel": 3, "stride": 2, "iterations": 3}


def step_time(task: Task, images: Images, steps: int = 3) -> float:
    """The median seconds of a whole training step, after one to warm up."""
    stepper = Stepper(task, images)
    return median([stepper.timed(step) for step in range(steps + 1)][1:])


def run_demo(epochs: int, world: World) -> None:
    settings = {"epochs": epochs, "batch_size": 32, "shift": 0}
    config = dataclasses.replace(configure("capsnet", settings), network=_NETWORK)
    data = trainer.load_data(config)
    subject = Subject.of(data)

    def new(network: type[torch.nn.Module]) -> Classifier:
        torch.manual_seed(config.seed)
        return Classifier(network, config, subject, world)

    print("1. A CapsNet in plain PyTorch, after capsule_ops.accelerate(model, x):\n")
    task = new(PlainCapsNet)
    example = config.pipeline.views(data.train.pixels[:4])[0].to(world.device)
    report = capsule_ops.accelerate(task.model, example)
    print(report, flush=True)
    if not report.replaced:
        raise ModelsError("the demo's routing layer was not recognised")
    task.restart_average()

    print(f"\n2. One training step, at batch {config.batch_size} on {world.device}:", flush=True)
    reference = new(CapsNet)
    use_reference(reference.model)
    paths = {
        "plain PyTorch": new(PlainCapsNet),
        "capsule_ops.reference": reference,
        "accelerated (fused kernels)": copy.deepcopy(task),
    }
    times = {name: step_time(each, data.train) for name, each in paths.items()}
    slowest = times["plain PyTorch"]
    rows = [(name, f"{t * 1e3:.1f} ms", f"{slowest / t:.1f}×") for name, t in times.items()]
    print_table(("path", "step time", "speed"), rows)

    print(f"3. Training the accelerated model on {len(data.train):,} handwritten digits:\n")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        trainer.fit(task, data, Run(folder))
        result = Run(folder).read_metrics()[-1]["test_accuracy"]
    seconds = time.perf_counter() - start
    print(f"\nTest accuracy {result:.2%} on {len(data.test)} other digits, after {seconds:.0f} s.")
