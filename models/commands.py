"""What each command of `capsule-models` does; one function for each."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from capsule_models import experiments, trainer
from capsule_models.classifier import Classifier, accuracy
from capsule_models.data import Dataset
from capsule_models.data.folder import read_image, to_grey
from capsule_models.data.pipeline import is_stereo
from capsule_models.demo import run_demo
from capsule_models.errors import ModelsError
from capsule_models.run import Run
from capsule_models.tables import print_table
from capsule_models.world import World, find_device, join


def demo(args: Namespace) -> None:
    run_demo(args.epochs, World(find_device(args.device)))


def train(args: Namespace) -> None:
    out = args.out or Path("runs", f"{args.model}-{args.settings.get('dataset', 'digits')}")
    with join(args.device) as world:
        trainer.train(args.model, out, args.settings, resume=args.resume, world=world)
        if world.is_main:
            print(f"The run is in {out}")


def experiment(args: Namespace) -> None:
    out = args.out or Path("runs", args.name)
    with join(args.device) as world:
        experiments.run_experiment(args.name, out, args.settings, args.resume, world)


def evaluate(args: Namespace) -> None:
    task = _classifier(args)
    data = _data(task, args.data_dir)
    confusion = task.confusion(data.test, args.crops)
    figures = {"test_accuracy": accuracy(confusion), "images": len(data.test), "crops": args.crops}
    if data.novel is not None:
        figures["novel_accuracy"] = accuracy(task.confusion(data.novel, args.crops))
    if args.json:
        print(json.dumps({**figures, "classes": data.classes, "confusion": confusion.tolist()}))
        return
    counts = zip(data.classes, confusion.diag().tolist(), confusion.sum(1).tolist(), strict=True)
    rows = [(name, n, f"{right / n:.2%}" if n else "-") for name, right, n in counts]
    print_table(("class", "images", "accuracy"), rows)
    if data.note:
        print(data.note)
    print(trainer.format_line(figures))


def predict(args: Namespace) -> None:
    task = _classifier(args)
    scores = task.predict(_pixels(task, args.images, args.right), args.crops)
    classes = task.subject.classes
    for path, row in zip(args.images, scores, strict=True):
        best = classes[int(row.argmax())]
        if args.json:
            each = dict(zip(classes, row.tolist(), strict=True))
            print(json.dumps({"image": str(path), "class": best, "scores": each}))
        else:
            print(f"{path}\t{best}\t{row.max():.3f}")


def plot(args: Namespace) -> None:
    from capsule_models import parse_tree, pictures  # matplotlib is slow to import

    task = _classifier(args)
    data = _data(task, args.data_dir)
    if args.image:
        pixels = _pixels(task, [args.image], args.right)
    elif 0 <= args.index < len(data.test):
        pixels = data.test.pixels[args.index, None]
    else:
        raise ModelsError(f"--index must be from 0 to {len(data.test) - 1}, got {args.index}")
    figures = {
        "curves": pictures.curves(Run(args.run).read_metrics()),
        "confusion": pictures.confusion(task.confusion(data.test), data.classes),
    }
    image = task.config.pipeline.views(pixels)[0].to(task.world.device)
    if tree := parse_tree.parse(task.averaged, image):
        figures["parse-tree"] = pictures.parse_tree(tree, image[0].cpu(), data.classes)
    for name, figure in figures.items():
        print(pictures.save(figure, (args.out or args.run) / f"{name}.png"))


def _classifier(args: Namespace) -> Classifier:
    task = trainer.load(args.run, args.device)
    if not isinstance(task, Classifier):
        raise ModelsError(f"{args.run} holds a {task.config.model}, which is not a classifier")
    return task


def _data(task: Classifier, data_dir: str | None) -> Dataset:
    config = task.config.updated({"data_dir": data_dir} if data_dir else {})
    data = trainer.load_data(config)
    found = data.test.pixels.shape[1], data.classes
    if found != (task.subject.channels, task.subject.classes):
        raise ModelsError(
            f"the run has {task.subject.channels} channels and the classes {task.subject.classes}, "
            f"but {config.data_dir} has {found[0]} and {found[1]}"
        )
    return data


def _pixels(task: Classifier, paths: Sequence[Path], right: Sequence[Path]) -> Tensor:
    """Image files as the run's data set would hold them: uint8 `[N, C, size, size]`."""
    channels = task.subject.channels
    if is_stereo(channels) and len(right) != len(paths):
        raise ModelsError(
            f"this model takes stereo pairs: give {len(paths)} right-hand view(s) after --right"
        )
    if right and not is_stereo(channels):
        raise ModelsError("--right is for models of stereo pairs, and this one takes single images")
    views = [
        torch.stack([read_image(path, task.config.pipeline.size) for path in side])
        for side in (paths, right)
        if side
    ]
    return views[0] if channels == 3 else torch.cat([to_grey(view) for view in views], 1)
