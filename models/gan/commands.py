"""`capsule-models sample`, and `evaluate` for GAN runs."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from capsule_models import trainer
from capsule_models.classifier import Classifier
from capsule_models.errors import ModelsError
from capsule_models.gan import samples
from capsule_models.gan.judge import Judge, check_fit
from capsule_models.gan.task import GAN

_COVERED = 5  # the class whose coverage the paper plots


def load(folder: Path, device: str) -> GAN:
    task = trainer.load(folder, device)
    if not isinstance(task, GAN):
        raise ModelsError(f"{folder} holds a {task.config.model}, which is not a GAN")
    return task


def sample(args: Namespace) -> None:
    gan = load(args.run, args.device)
    if args.label is not None and not gan.conditional:
        raise ModelsError(f"--class needs a conditional GAN, but this is a {gan.config.model}")
    if (args.out or Path("samples.png")).suffix.lower() != ".png":
        raise ModelsError(f"--out must name a .png file, got {args.out}")
    label = None if args.label is None else _index(args.label, gan.subject.classes)
    pixels = gan.sample(args.count, args.seed, label).pixels
    out = args.out or args.run / "samples.png"
    print(samples.save_grid(pixels, args.columns or gan.columns, out))


def evaluate(args: Namespace) -> None:
    from capsule_models import pictures  # matplotlib is slow to import
    from capsule_models.gan import report

    gans = [(folder, load(folder, args.device)) for folder in args.runs]
    dataset = gans[0][1].config.dataset
    judge_folder = args.judge or Path("runs", f"capsnet-{dataset}")
    if not args.judge and not judge_folder.exists():
        raise ModelsError(
            f"a GAN needs a judge: name a capsnet run with --judge, or make {judge_folder} with "
            f"`capsule-models train capsnet --dataset {dataset}`"
        )
    task = trainer.load(judge_folder, args.device)
    for folder, gan in gans:
        check_fit(task, judge_folder, gan, folder)
    assert isinstance(task, Classifier)
    classes = task.subject.classes
    label = min(_COVERED, len(classes) - 1) if args.label is None else _index(args.label, classes)

    judge = Judge(task, trainer.load_data_of(task, args.data_dir))
    cards = [judge.score_run(folder, gan, args.count, args.seed) for folder, gan in gans]
    shown = [gan.sample(100, args.seed).pixels for _, gan in gans]
    every = cards + judge.yardsticks()
    if args.json:
        for card in every:
            print(json.dumps(report.as_json(card, judge), allow_nan=False))
    else:
        report.print_tables(every, judge)
    figure = report.figure(list(zip(cards, shown, strict=True)), judge, label)
    path = pictures.save(figure, (args.out or args.runs[0]) / "evaluation.png")
    if not args.json:
        print(path)


def _index(name: str, classes: Sequence[str]) -> int:
    if name not in classes:
        raise ModelsError(f"--class must be one of {', '.join(classes)}, got {name!r}")
    return classes.index(name)
