"""What `accelerate` did, as data and as a table."""

import textwrap
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest

from torch import nn

from .swap import Route, unswap

NO_ROUTING = "takes no softmax, so it does not route by a known rule"
NOT_CALLED = "was not called on the example input"
_WIDTHS = 24, 40, 10, 58


@dataclass(frozen=True)
class Replacement:
    """What one layer turned out to be."""

    recognised: str
    difference: float  # the largest in any output or gradient, relative to its largest entry
    call: str  # the direct call that does the same; x, x1, ... are the arguments, N the batch size
    quirks: tuple[str, ...]

    @classmethod
    def of(cls, routes: tuple[Route, ...]) -> "Replacement":
        quirks = [quirk for route in routes for quirk in route.plan.quirks()]
        for fewest, most in (route.rows for route in routes):
            if most is not None:
                quirks.append(f"it only takes batches of {most}")
            elif fewest > 1:
                quirks.append("it treats a batch of one differently, which keeps the original code")
        return cls(
            "; ".join(dict.fromkeys(route.plan.summary() for route in routes)),
            max(route.difference for route in routes),
            "; ".join(dict.fromkeys(route.plan.call() for route in routes)),
            tuple(dict.fromkeys(quirks)),
        )

    def __str__(self) -> str:
        return "; ".join([self.recognised, *self.quirks])


@dataclass(repr=False)
class Report:
    """`replaced` maps module names to what was found, and `skipped` to why nothing was."""

    replaced: dict[str, Replacement] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    _layers: list[nn.Module] = field(default_factory=list, compare=False)

    def undo(self) -> None:
        """Gives the replaced layers their original code back."""
        for layer in self._layers:
            unswap(layer)

    def __repr__(self) -> str:
        rows = [("layer", "recognised", "difference", "direct call")]
        for name, found in self.replaced.items():
            rows.append((_shown(name), found.recognised, f"{found.difference:.0e}", found.call))
        lines = _table(rows) if self.replaced else ["No layer was replaced."]
        for name, found in self.replaced.items():
            lines += [f"Note on {_shown(name)}: {quirk}." for quirk in found.quirks]
        for name, reason in self.skipped.items():
            if reason not in (NO_ROUTING, NOT_CALLED) or not self.replaced:
                lines.append(f"Kept {_shown(name)}: {reason}.")
        return "\n".join(lines)


def _shown(name: str) -> str:
    return name or "(the model)"


def _wrap(text: str, width: int) -> list[str]:
    """Breaks a call between its arguments, never inside one."""
    depths = accumulate((c in "([") - (c in ")]") for c in text)
    tied = "".join(
        "\0" if c == " " and depth > 1 else c for c, depth in zip(text, depths, strict=True)
    )
    lines = textwrap.wrap(tied, width, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _table(rows: list[tuple[str, str, str, str]]) -> list[str]:
    cells = [[_wrap(text, width) for text, width in zip(row, _WIDTHS, strict=True)] for row in rows]
    lines = [line for row in cells for line in zip_longest(*row, fillvalue="")]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
