"""A whole training step, fused and on the compiled reference: `python bench/model_step.py`.

A step is everything that the trainer does for a batch: picking and augmenting the images,
forward, backward, the optimiser and the weight average. The images are noise of smallNORB's shape
unless `--data-dir` names the real ones.
"""

import argparse
import math
from statistics import median

import torch

from capsule_models import recipes, trainer
from capsule_models.data import Images
from capsule_models.stepper import Stepper
from capsule_models.tables import print_table
from capsule_models.task import Subject
from capsule_models.world import World, find_device
from capsule_ops.nn import use_reference

FUSED, BASELINE = "fused", "torch.compile of the reference"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=recipes.PRESETS, default="small")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--iterations", type=int, help="default: the preset's")
    parser.add_argument("--data-dir")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="auto")
    args = vars(parser.parse_args())
    rounds, world = args.pop("rounds"), World(find_device(args.pop("device")))
    settings = {name: value for name, value in args.items() if value is not None}
    config = recipes.configure("matrix-caps", {"dataset": "smallnorb", **settings})
    if args["data_dir"]:
        images = trainer.load_data(config).train
    else:
        shape = 24_300, 2, config.pipeline.size, config.pipeline.size
        images = Images(torch.randint(256, shape, dtype=torch.uint8), torch.arange(shape[0]) % 5)

    subject = Subject(channels=2, classes=list("01234"), fingerprint=0)
    tasks = {name: recipes.build(config, subject, world) for name in (FUSED, BASELINE)}
    use_reference(tasks[BASELINE].model).compile(fullgraph=True, dynamic=False)
    steppers = {name: Stepper(task, images) for name, task in tasks.items()}

    # The first step compiles, and shows that both sides compute the same thing.
    losses = [stepper(0)["loss"] for stepper in steppers.values()]
    ours, theirs = (
        torch.cat([p.grad.flatten() for p in task.model.parameters() if p.grad is not None])
        for task in tasks.values()
    )
    error = float((ours - theirs).norm() / theirs.norm())
    if not (math.isclose(*losses, rel_tol=1e-3) and error < 1e-2):
        raise SystemExit(f"the two disagree: losses {losses}, gradients {error:.1e} apart")

    times: dict[str, list[float]] = {name: [] for name in steppers}
    for step in range(1, rounds + 1):  # in turns, so that a change in load hits both
        for name, stepper in steppers.items():
            times[name].append(stepper.timed(step))
    medians = {name: median(seconds) for name, seconds in times.items()}
    print(
        f"matrix-caps {config.preset}, {config.network['iterations']} iterations, "
        f"batch {config.batch_size}, {world.device}, {torch.get_num_threads()} threads; "
        f"median of {rounds}; gradients agree to {error:.0e}"
    )
    rows = [(n, f"{t * 1e3:.0f} ms", f"{medians[BASELINE] / t:.1f}×") for n, t in medians.items()]
    print_table(("path", "step", "speed"), rows)


if __name__ == "__main__":
    main()
