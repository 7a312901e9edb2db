"""What each command of `capsule-models` does; one function for each."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from capsule_models import experiments, trainer
from capsule_models.classifier import Classifier, Tagger, accuracy
from capsule_models.data import Dataset
from capsule_models.data.celeba import FACE
from capsule_models.data.folder import read_images, to_grey
from capsule_models.data.pipeline import is_stereo
from capsule_models.demo import run_demo
from capsule_models.errors import ModelsError
from capsule_models.gan import commands as gan_commands
from capsule_models.gan.task import GAN
from capsule_models.run import Run
from capsule_models.tables import print_table
from capsule_models.world import World, find_device, join

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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


def sample(args: Namespace) -> None:
    gan_commands.sample(args)


def evaluate(args: Namespace) -> None:
    task = trainer.load(args.runs[0], args.device)
    if isinstance(task, GAN):
        return gan_commands.evaluate(args)
    if len(args.runs) > 1 or args.judge:
        raise ModelsError(f"only GANs share a table or take a judge, and {args.runs[0]} is not one")
    assert isinstance(task, Classifier)
    data = trainer.load_data_of(task, args.data_dir)
    if isinstance(task, Tagger):
        return _evaluate_attributes(task, data, args)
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


def _evaluate_attributes(task: Tagger, data: Dataset, args: Namespace) -> None:
    each = task.accuracies(data.test, args.crops).tolist()
    figures = {"test_accuracy": fmean(each), "images": len(data.test), "crops": args.crops}
    if args.json:
        print(json.dumps({**figures, "classes": data.classes, "accuracies": each}))
        return
    rows = zip(data.classes, data.test.labels.sum(0).tolist(), each, strict=True)
    print_table(("attribute", "images", "accuracy"), [(c, n, f"{a:.2%}") for c, n, a in rows])
    print(trainer.format_line(figures))


def predict(args: Namespace) -> None:
    task = _classifier(args.run, args.device)
    scores = task.predict(_pixels(task, args.images, args.right), args.crops)
    classes = task.subject.classes
    for path, row in zip(args.images, scores, strict=True):
        each = dict(zip(classes, row.tolist(), strict=True))
        found: dict[str, object]
        if isinstance(task, Tagger):
            present = [name for name, score in each.items() if score > 0.5]
            found, text = {"classes": present}, "\t".join(present)
        else:
            best = classes[int(row.argmax())]
            found, text = {"class": best}, f"{best}\t{row.max():.3f}"
        line = {"image": str(path), **found, "scores": each}
        print(json.dumps(line) if args.json else f"{path}\t{text}")


def plot(args: Namespace) -> None:
    from capsule_models import pictures  # matplotlib is slow to import

    task, metrics = trainer.load(args.run, args.device), Run(args.run).read_metrics()
    if isinstance(task, Classifier):
        figures = {"curves": pictures.curves(metrics), **_classifier_figures(task, args)}
    else:
        figures = {"curves": pictures.gan_curves(metrics)}
    for name, figure in figures.items():
        print(pictures.save(figure, (args.out or args.run) / f"{name}.png"))


def _classifier_figures(task: Classifier, args: Namespace) -> dict[str, "Figure"]:
    from capsule_models import parse_tree, pictures

    data = trainer.load_data_of(task, args.data_dir)
    if args.image:
        pixels = _pixels(task, [args.image], args.right)
    elif 0 <= args.index < len(data.test):
        pixels = data.test.pixels[args.index, None]
    else:
        raise ModelsError(f"--index must be from 0 to {len(data.test) - 1}, got {args.index}")
    figures = {}
    if not isinstance(task, Tagger):
        figures["confusion"] = pictures.confusion(task.confusion(data.test), data.classes)
    image = task.config.pipeline.views(pixels)[0].to(task.world.device)
    if tree := parse_tree.parse(task.averaged, image):
        figures["parse-tree"] = pictures.parse_tree(tree, image[0].cpu(), data.classes)
    return figures


def _classifier(folder: Path, device: str) -> Classifier:
    task = trainer.load(folder, device)
    if not isinstance(task, Classifier):
        raise ModelsError(f"{folder} holds a {task.config.model}, which is not a classifier")
    return task


def _pixels(task: Classifier, paths: Sequence[Path], right: Sequence[Path]) -> Tensor:
    """Image files as the run's data set would hold them: uint8 `[N, C, size, size]`."""
    channels = task.subject.channels
    if is_stereo(channels) and len(right) != len(paths):
        raise ModelsError(
            f"this model takes stereo pairs: give {len(paths)} right-hand view(s) after --right"
        )
    if right and not is_stereo(channels):
        raise ModelsError("--right is for models of stereo pairs, and this one takes single images")
    centre = FACE if task.config.dataset == "celeba" else None
    views = [
        read_images(side, task.config.pipeline.size, centre) for side in (paths, right) if side
    ]
    return views[0] if channels == 3 else torch.cat([to_grey(view) for view in views], 1)
