"""Scorecards side by side: as tables, as JSON and as one figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from capsule_models.gan import samples
from capsule_models.gan.judge import Judge, Scorecard
from capsule_models.gan.scores import FEWEST
from capsule_models.tables import print_table

_POINTS = 500  # of each set in a coverage plot: equal numbers, or the larger would seem the wider


def as_json(card: Scorecard, judge: Judge) -> dict[str, Any]:
    names = "name images_seen inception_score modified_inception_score class_accuracy mean_fid"
    return {name: getattr(card, name) for name in (*names.split(), "fid", "counts", "history")} | {
        "classes": judge.classes,
        "temperature": judge.temperature,
    }


def print_tables(cards: Sequence[Scorecard], judge: Judge) -> None:
    def cell(value: float | None, form: str, otherwise: str = "-") -> str:
        return otherwise if value is None else format(value, form)

    rows = []
    for card in cards:
        few = f"too few in {card.fid.count(None)} of {len(card.fid)} classes"
        rows.append(
            (
                card.name,
                cell(card.images_seen, ","),
                cell(card.inception_score, ".2f"),
                cell(card.modified_inception_score, ".2f", "-" if judge.multi_label else "too few"),
                cell(card.class_accuracy, ".1%"),
                cell(card.mean_fid, ".4f", few),
            )
        )
    figures = "images seen", "Inception Score", "modified", "judged as asked", "mean FID"
    print_table(("", *figures), rows)
    by_class = [
        (name, *(cell(c.fid[n], ".4f", _too_few(c, judge, n)) for c in cards))
        for n, name in enumerate(judge.classes)
    ]
    print_table(("FID of class", *(card.name for card in cards)), by_class)
    fitted = f" (temperature {judge.temperature:.3f})" if judge.temperature else ""
    print(f"The judge is a CapsNet{fitted}, so these differ from an Inception network's figures.")


def _too_few(card: Scorecard, judge: Judge, label: int) -> str:
    real = len(judge.real.of_class(label))
    return f"too few real ({real})" if real < FEWEST else f"too few ({card.counts[label]})"


def figure(runs: Sequence[tuple[Scorecard, Tensor]], judge: Judge, label: int) -> Figure:
    """A column for each run, of its samples `[N, C, S, S]` and its coverage of one class.

    Below them all is the Inception Score against the images seen.
    """
    curves = any(card.history for card, _ in runs)
    whole = Figure(figsize=(max(3.2 * len(runs), 5), 6.6 + 3 * curves), layout="constrained")
    cells = whole.add_gridspec(2 + curves, len(runs))
    first = None
    for n, (card, pixels) in enumerate(runs):
        axes = whole.add_subplot(cells[0, n])
        axes.imshow(samples.grid(pixels, 10).numpy())
        axes.set_title(card.name, color=f"C{n}", parse_math=False, size=10)
        axes.set_axis_off()
        axes = whole.add_subplot(cells[1, n], sharex=first, sharey=first)
        first = first or axes
        _coverage(axes, judge.real.of_class(label), card.verdicts.of_class(label), f"C{n}")
        axes.set_title(f"class {judge.classes[label]}; real in grey", parse_math=False, size=10)
    if curves:
        _progress(whole.add_subplot(cells[2, :]), [card for card, _ in runs], judge)
    return whole


def _coverage(axes: Axes, real: Tensor, generated: Tensor, colour: str) -> None:
    """Both sets of capsules on the two principal axes of the real ones."""
    from sklearn.decomposition import PCA

    axes.set(xticks=[], yticks=[])
    if min(len(real), len(generated)) < FEWEST:
        text = f"too few: {len(generated)} generated, {len(real)} real"
        axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes)
        return
    plane = PCA(2).fit(real.numpy())
    shown = min(_POINTS, len(real), len(generated))
    for vectors, tint in ((real, "darkgrey"), (generated, colour)):
        x, y = plane.transform(vectors[:shown].numpy()).T
        axes.scatter(x, y, 7, tint, alpha=0.6, linewidths=0)


def _progress(axes: Axes, cards: Sequence[Scorecard], judge: Judge) -> None:
    for n, card in enumerate(cards):
        if card.history:
            axes.plot(*np.transpose(card.history), "o-", color=f"C{n}", ms=3)
    real = judge.card("", judge.test).inception_score
    axes.axhline(real or 1, color="grey", ls="--", label="real test images")
    axes.set(xscale="log", xlabel="real images seen", ylabel="Inception Score (CapsNet judge)")
    axes.tick_params(which="minor", labelbottom=False)
    axes.legend(frameon=False, loc="lower right")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
