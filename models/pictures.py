"""Training curves, confusion matrices and parse trees, as matplotlib figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from capsule_models.files import atomic_write
from capsule_models.parse_tree import Level, ParseTree

_COLOUR = "#e8590c"
_LINKS = 12  # the strongest ones between two levels of a parse tree; all would hide the image
_NUMBERED = 20  # with more classes than this, a confusion matrix has no room for text


def save(figure: Figure, path: Path) -> Path:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110, bbox_inches="tight")
    return path


def curves(metrics: Sequence[Mapping[str, Any]]) -> Figure:
    """A classifier's loss and errors, from the lines of `metrics.jsonl`."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot([m["epoch"] for m in metrics], [m["loss"] for m in metrics], color="grey", lw=1)
    left.set(xlabel="epoch", title="training loss", ylim=(0, None))
    for name, label, style in (
        ("train_accuracy", "training, augmented", {"color": "grey", "lw": 1}),
        ("test_accuracy", "test", {"color": _COLOUR, "marker": "o", "ms": 4}),
    ):
        lines = [m for m in metrics if name in m]
        right.plot([m["epoch"] for m in lines], [1 - m[name] for m in lines], label=label, **style)
    right.set_yscale("symlog", linthresh=0.01, linscale=0.3)  # logarithmic, with room for 0
    right.set(xlabel="epoch", title="error", yticks=[0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
    right.yaxis.set_major_formatter(PercentFormatter(1, 0))
    right.legend(frameon=False)
    for axes in (left, right):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def gan_curves(metrics: Sequence[Mapping[str, Any]]) -> Figure:
    """What a GAN's critic measured, from the lines of `metrics.jsonl`."""
    titles = {
        "distance": "real − generated score",
        "penalty": "penalty",
        "class_loss": "class loss",
    }
    names = [name for name in titles if metrics and name in metrics[0]] or ["distance"]
    figure = Figure(figsize=(3.5 * len(names), 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.plot([m["epoch"] for m in metrics], [m[name] for m in metrics], color=_COLOUR, lw=1)
        axes.set(xlabel="epoch", title=titles[name])
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def confusion(counts: Tensor, classes: Sequence[str]) -> Figure:
    """`counts` is `[true class, predicted class]`; each row is shaded by its own total."""
    side = 3 + 0.35 * min(len(classes), _NUMBERED)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    shade = (counts / counts.sum(1, keepdim=True).clamp_min(1)).sqrt()  # so that rare errors show
    axes.imshow(shade.numpy(), cmap="Oranges", vmin=0, vmax=1)
    title = f"{1 - counts.trace() / counts.sum():.2%} error on {counts.sum():,} images"
    axes.set(xlabel="predicted", ylabel="true", title=title)
    if len(classes) <= _NUMBERED:
        ticks = range(len(classes))
        axes.set_xticks(ticks, classes, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(ticks, classes, parse_math=False)
        for y, x in counts.nonzero().tolist():
            colour = "white" if shade[y, x] > 0.6 else "black"
            axes.text(x, y, str(int(counts[y, x])), ha="center", va="center", color=colour, size=9)
    return figure


def parse_tree(tree: ParseTree, image: Tensor, classes: Sequence[str]) -> Figure:
    """One panel for each capsule layer, over `image` `[C, S, S]`, and the best classes' scores."""
    panels = len(tree.levels) + 1
    figure = Figure(figsize=(3 * panels, 3.8), layout="constrained")
    *maps, bars = figure.subplots(1, panels)
    shown = image.permute(1, 2, 0) if len(image) == 3 else image[0]  # of a pair, the left view
    shown = (shown - shown.min()) / (shown.max() - shown.min()).clamp_min(1e-6)
    for depth, (axes, level) in enumerate(zip(maps, tree.levels, strict=True)):
        axes.imshow(shown.numpy(), cmap="gray")
        y, x = torch.meshgrid(level.centres, level.centres, indexing="ij")
        share = level.share.sum(-1)
        spacing = float(level.centres.diff().mean()) if len(level.centres) > 1 else 4.0
        widest = 160 * spacing / image.shape[-1]  # in points; a panel is about 190 wide
        area = share / share.max().clamp_min(1e-30) * widest**2
        axes.scatter(x.numpy(), y.numpy(), area.numpy(), _COLOUR, alpha=0.6, linewidths=0)
        axes.set_title(f"capsule layer {depth}" if depth else "primary capsules")
        axes.set_axis_off()

    scores, best = tree.scores.topk(min(10, len(classes)))
    rows = range(len(best))
    bars.barh(rows, scores.tolist(), color=[_COLOUR] + ["grey"] * (len(best) - 1))
    bars.set_yticks(rows, [classes[i] for i in best.tolist()], parse_math=False)
    bars.yaxis.tick_right()
    bars.invert_yaxis()
    bars.set(xlim=(0, 1), title="class capsules", box_aspect=1)
    for depth, level in enumerate(tree.levels):
        above = tree.levels[depth + 1].centres if depth + 1 < len(maps) else torch.zeros(1)
        _link(figure, level, above, maps[depth], [*maps, bars][depth + 1])
    figure.supxlabel(
        "Discs: each position's share in the winning class. Lines: the strongest routes.",
        size=9,
    )
    return figure


def _link(figure: Figure, level: Level, above: Tensor, start: Axes, end: Axes) -> None:
    flows, where = level.links.flatten().topk(min(_LINKS, level.links.numel()))
    for flow, Y, X, y, x in zip(flows, *torch.unravel_index(where, level.links.shape), strict=True):
        ends = (
            (float(level.centres[x]), float(level.centres[y])),
            (float(above[X]), float(above[Y])),
        )
        width = 0.3 + 1.5 * float(flow / flows[0].clamp_min(1e-30))
        line = ConnectionPatch(*ends, start.transData, end.transData, lw=width)
        line.set(color="#1c7ed6", alpha=0.55, in_layout=False)
        figure.add_artist(line)
