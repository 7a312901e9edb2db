"""The one trainer: it starts or resumes a run, and logs, evaluates and saves as steps go by."""

import dataclasses
import sys
import textwrap
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

from capsule_models import data as datasets
from capsule_models.config import Config
from capsule_models.data import Dataset
from capsule_models.errors import ModelsError
from capsule_models.recipes import build, configure
from capsule_models.run import Run, read_tensors, write_tensors
from capsule_models.stepper import Diverged, Stepper
from capsule_models.task import Subject, Task
from capsule_models.world import World, find_device

Line = dict[str, Any]  # of metrics.jsonl

CHECKPOINT_SECONDS = 30.0  # between checkpoints, besides the one after each evaluation
_FREE_ON_RESUME = {"epochs", "steps", "data_dir", "eval_every", "log_every", "test_images"}


def train(
    model: str,
    out: Path | str,
    settings: Mapping[str, Any],
    *,
    resume: bool = False,
    world: World | None = None,
    until: Callable[[Line], bool] | None = None,
) -> Task:
    """Train `model` into the folder `out`; `settings` are names from `Config.settings`.

    With `resume`, a run already there continues under its own settings, and otherwise one starts.
    `until` sees lines of the metrics, each evaluation's among them; True ends the run early.
    """
    world, run = world or World(find_device()), Run(out)
    if world.is_main:
        run.refuse_to_overwrite(resume)  # before the data, which may be slow to read
    stored = world.from_main(run.read_config() if world.is_main and run.config.exists() else None)
    config = _resumed(run, stored[0], model, settings) if stored else configure(model, settings)
    with world.main_first():
        data = load_data(config)
    subject = Subject.of(data)
    if stored and subject != stored[1]:
        raise ModelsError(f"the images in {config.data_dir} are not those that {out} began with")
    task = build(config, subject, world)
    with run.claim(resume and stored is not None) if world.is_main else nullcontext():
        if world.is_main:
            print(_summary(task, data), flush=True)
        fit(task, data, run, until)
    return task


def _summary(task: Task, data: Dataset) -> str:
    parameters = sum(p.numel() for p in task.model.parameters())
    classes = textwrap.shorten(", ".join(data.classes), 60, placeholder=" ...")
    return (
        f"{task.config.model}, {parameters:,} parameters, on {task.world.device}; "
        f"{len(data.train):,} training and {len(data.test):,} test images of {classes}"
    )


def _resumed(run: Run, stored: Config, model: str, settings: Mapping[str, Any]) -> Config:
    given, before = {"model": model, **settings}, stored.settings()
    fixed = (given.keys() & before.keys()) - _FREE_ON_RESUME
    if clashes := [f"{k} is {before[k]}, not {given[k]}" for k in fixed if before[k] != given[k]]:
        raise ModelsError(f"cannot resume {run.folder}: its {'; its '.join(sorted(clashes))}")
    return stored.updated(settings)


def load_data(config: Config) -> Dataset:
    data = datasets.load(config.dataset, Path(config.data_dir), config.pipeline.size, config.split)
    if not config.test_images:
        return data
    order = torch.randperm(len(data.test), generator=torch.Generator().manual_seed(0))
    return dataclasses.replace(data, test=data.test[order[: config.test_images]])


def load_data_of(task: Task, data_dir: str | None = None) -> Dataset:
    """A trained task's data, from `data_dir` if it has moved."""
    config = task.config.updated({"data_dir": data_dir} if data_dir else {})
    data = load_data(config)
    found = data.test.pixels.shape[1], data.classes
    if found != (task.subject.channels, task.subject.classes):
        raise ModelsError(
            f"the run has {task.subject.channels} channels and the classes {task.subject.classes}, "
            f"but {config.data_dir} has {found[0]} and {found[1]}"
        )
    return data


def load(folder: Path | str, device: str = "auto") -> Task:
    """A run's task, ready to evaluate; `.averaged` is its trained network."""
    run = Run(folder)
    task = build(*run.read_config(), World(find_device(device)))
    try:
        task.averaged.load_state_dict(read_tensors(run.weights)[0])
    except RuntimeError as error:
        raise ModelsError(f"{run.weights} does not fit {run.config}: {error}") from error
    return task


def fit(task: Task, data: Dataset, run: Run, until: Callable[[Line], bool] | None = None) -> None:
    """Take the steps that `run` still lacks. The main process must hold its folder."""
    config, world = task.config, task.world
    stepper = Stepper(task, data.train)
    total = config.steps or config.epochs * stepper.steps_per_epoch
    eval_every = config.eval_every or stepper.steps_per_epoch
    saved, line = _restore(stepper, run, total)
    finished = bool(until and line and until(line))
    saved_at, recent = time.monotonic(), []
    quiet = None if world.is_main else True  # None shows a bar on a terminal only
    with tqdm(desc=config.model, total=total, initial=saved, unit="step", disable=quiet) as bar:
        try:
            for step in range(saved + 1, total + 1):
                if finished:
                    break
                recent.append(stepper(step - 1))
                bar.update()
                early = task.evaluates_early and 32 <= step < eval_every and step.bit_count() == 1
                evaluating = early or step % eval_every == 0 or step == total
                if not evaluating and step % config.log_every:
                    continue
                if not all(x.isfinite().all() for x in stepper.state().values()):
                    raise Diverged(f"the weights are not finite after step {step}")
                figures = {name: fmean(each[name] for each in recent) for name in recent[0]}
                bar.set_postfix(figures)
                recent.clear()
                logged = {"step": step, "epoch": round(step / stepper.steps_per_epoch, 4)}
                logged |= {"images": step * config.batch_size, **figures}
                saving = evaluating or time.monotonic() - saved_at > CHECKPOINT_SECONDS
                if saving:
                    task.settle_average(data.train)
                if evaluating:
                    logged |= task.evaluate(data, run.folder, step)
                    finished = bool(until and until(logged))
                if not world.is_main:
                    continue
                run.log(logged)
                if evaluating:
                    bar.write(format_line(logged))
                    sys.stdout.flush()
                # Only after a line, so that no half-summed figures need saving.
                if saving:
                    write_tensors(run.checkpoint, stepper.state(), step)
                    write_tensors(run.weights, task.averaged.state_dict(), step)
                    saved, saved_at = step, time.monotonic()
        except Diverged as error:
            kept = f"{run.checkpoint} keeps step {saved}" if saved else "nothing was saved yet"
            raise Diverged(f"stopped: {error}; {kept}. A lower learning rate may help") from None


def format_line(line: Line) -> str:
    return "  ".join(f"{name} {round(value, 4)}" for name, value in line.items())


def _restore(stepper: Stepper, run: Run, total: int) -> tuple[int, Line | None]:
    """Bring the stepper and the folder to the last checkpoint; return its step and its line."""
    task, world = stepper.task, stepper.world
    found = read_tensors(run.checkpoint) if world.is_main and run.checkpoint.exists() else None
    state, step = world.from_main(found) or ({}, 0)
    if step > total:
        raise ModelsError(
            f"{run.folder} is at step {step}, past the {total} asked for; "
            "--epochs and --steps are totals"
        )
    if step:
        try:
            stepper.load_state(state)
        except RuntimeError as error:
            raise ModelsError(f"{run.checkpoint} does not fit {run.config}: {error}") from error
    lines = []
    if world.is_main:
        run.write_config(task.config, task.subject)
        run.forget_after(step)
        lines = run.read_metrics()
        if step:  # a kill may have come between the checkpoint and the weights
            write_tensors(run.weights, task.averaged.state_dict(), step)
    return step, world.from_main(lines[-1] if lines else None)
