"""The arguments of `capsule-models`; `commands.py` has what each command does."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from capsule_models.errors import ModelsError


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name.replace("-", "_"), json.loads(value)
    except ValueError:
        return name.replace("-", "_"), value


def _between(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most:,}, got {text}")
        return int(text)

    return integer


class _Setting(argparse.Action):
    """Collects in `settings` only what was given, so that a preset or a run supplies the rest."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        name, value = value if self.dest == "set" else (self.dest, value)
        namespace.settings = {**namespace.settings, name: self.const if self.nargs == 0 else value}


def _add_settings(parser: argparse.ArgumentParser) -> None:
    from capsule_models.config import CHOICES
    from capsule_models.recipes import PRESETS

    def add(flag: str, help: str, to: Any = None, **options: Any) -> None:
        choices = CHOICES.get(flag.removeprefix("--"))
        (to or parser).add_argument(
            flag, action=_Setting, help=help, **{"choices": choices, **options}
        )

    parser.set_defaults(settings={})
    add("--dataset", "default: digits, which needs no download; for experiments, smallnorb")
    add("--data-dir", "a root as in torchvision, or the images' own folder (default: data)")
    add("--preset", "the model's size (default: small)", choices=PRESETS)
    length = parser.add_mutually_exclusive_group()
    add("--epochs", "in all, so a resumed run may extend it (default: 10)", length, type=int)
    add("--steps", "in all, in place of --epochs", length, type=int)
    add("--seed", "default: 0", type=int)
    add("--batch-size", "over all processes together", type=int)
    add("--learning-rate", "at its peak", type=float)
    add("--precision", "bf16 trains under autocast (default: fp32)")
    add("--iterations", "of routing", type=int)
    add("--loss", "default: the one in the model's paper")
    add("--reconstruction", "give capsnet its decoder", nargs=0, const=True)
    add("--split", "of smallnorb or norb; holdout tests on five of the training toys")
    add("--set", "any other name in a run's config.json", type=_setting, metavar="NAME=VALUE")
    parser.add_argument("--resume", action="store_true", help="continue what is in --out, if any")


def make_parser() -> argparse.ArgumentParser:
    from capsule_models.data.pipeline import CROPS
    from capsule_models.recipes import RECIPES

    parser = argparse.ArgumentParser(prog="capsule-models", description="Train capsule networks.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, *, of_run: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=help, description=help)
        sub.add_argument("--device", default="auto", help="default: cuda where there is one")
        if of_run:
            sub.add_argument("run", type=Path, help="the folder that `train` wrote")
        return sub

    demo = command("demo", "accelerate a plain-PyTorch CapsNet, time it, and train it on digits")
    demo.add_argument("--epochs", type=int, default=10)

    train = command("train", "train a model")
    train.add_argument("model", choices=RECIPES)
    train.add_argument("--out", type=Path, help="the run's folder (default: runs/MODEL-DATASET)")
    _add_settings(train)

    sample = command("sample", "draw a grid of images from a GAN", of_run=True)
    sample.add_argument("--count", type=_between(1, 10_000), default=100, help="default: 100")
    sample.add_argument("--columns", type=_between(1, 10_000), help="default: one for each class")
    sample.add_argument("--class", dest="label", help="draw only this class")
    sample.add_argument("--out", type=Path, help="a PNG file (default: samples.png in the run)")

    evaluate = command("evaluate", "measure a classifier's accuracy, or score GANs side by side")
    evaluate.add_argument("runs", nargs="+", type=Path, metavar="run", help="what `train` wrote")
    gans = evaluate.add_argument_group("for GANs")
    gans.add_argument("--judge", type=Path, help="a capsnet run (default: runs/capsnet-DATASET)")
    gans.add_argument("--count", type=_between(1, 100_000), default=10_000, help="default: 10000")
    gans.add_argument("--class", dest="label", help="the class whose coverage is plotted")
    gans.add_argument("--out", type=Path, help="the figure's folder (default: the first run's)")
    for group in (sample, gans):
        group.add_argument("--seed", type=_between(0, 2**63), default=0, help="default: 0")
    predict = command("predict", "classify image files", of_run=True)
    predict.add_argument("images", nargs="+", type=Path, metavar="IMAGE")
    plot = command("plot", "draw training curves, a confusion matrix and a parse tree", of_run=True)
    plot.add_argument("--out", type=Path, help="the pictures' folder (default: the run's)")
    shown = plot.add_mutually_exclusive_group()
    shown.add_argument("--index", type=int, default=0, help="the test image to parse (default: 0)")
    shown.add_argument("--image", type=Path, help="an image file to parse instead")
    for sub in (evaluate, plot):
        sub.add_argument("--data-dir", help="where the data is, if it has moved")
    for sub in (predict, plot):
        sub.add_argument(
            "--right", nargs="+", type=Path, default=[], metavar="IMAGE",
            help="for a stereo model, each image's right-hand view",
        )  # fmt: skip
    for sub in (evaluate, predict):
        sub.add_argument("--crops", type=int, choices=CROPS, default=1, help="to average over")
        sub.add_argument("--json", action="store_true", help="print one JSON object a line")

    experiment = command("experiment", "repeat an experiment of the EM routing paper")
    experiment.add_argument("name", choices=("ablations", "azimuth", "elevation"))
    experiment.add_argument("--out", type=Path, help="the runs' folder (default: runs/NAME)")
    _add_settings(experiment)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        from capsule_models import commands
    except ModuleNotFoundError as error:
        print(f"capsule-models: {error}; install 'capsule-ops[models]'", file=sys.stderr)
        return 1
    args = make_parser().parse_args(argv)
    try:
        getattr(commands, args.command)(args)
    except (ModelsError, OSError) as error:
        print(f"capsule-models: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = "; --resume continues from the last checkpoint" if "resume" in args else ""
        print(f"capsule-models: interrupted{hint}", file=sys.stderr)
        return 130
    return 0
