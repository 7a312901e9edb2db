"""The measurements as JSON, Markdown tables and a chart.

`python -m bench.report FILE.json` makes the tables and the chart again from a saved run. A second
file, from the same machine on another instruction set, becomes a column of `FILE+ISA.json`.
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .case import MODES
from .plan import CONTENDERS, OURS

Row = dict[str, Any]
COLOURS = dict(
    zip(CONTENDERS, ["#0072b2", "#009e73", "#56b4e9", "#bbbbbb", "#e69f00", "#d55e00"], strict=True)
)


def _cases(run: Row) -> dict[str, list[Row]]:
    cases: dict[str, list[Row]] = {}
    for row in run["rows"]:
        parts: tuple[str, ...] = (
            row["workload"],
            f"batch {row['batch']}",
            MODES[row["mode"]],
            row["setting"],
        )
        parts += (row["dtype"] * (row["dtype"] != "float32"), row.get("isa", ""))
        cases.setdefault(", ".join(filter(None, parts)), []).append(row)
    return cases


def _fastest(rows: list[Row]) -> dict[str, Row]:
    """Each contender's fastest form. Typical code is an eager form too."""
    best = {}
    for row in sorted((row for row in rows if "seconds" in row), key=lambda row: -row["seconds"]):
        best[row["contender"]] = row
        if row["contender"] == "typical":
            best["eager"] = row
    return best


def _number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def _share_of_peak(run: Row, row: Row) -> float:
    return row["multiply_adds"] / row["seconds"] / run["multiply_add_peak"]


def _table(header: list[str], lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    cells = [header, ["-" * width for width in widths], *lines]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _summary(case: str, rows: list[Row]) -> list[str]:
    best = _fastest(rows)
    whole_batch = _fastest([row for row in rows if "/" not in row["form"]]).get("compiled")
    line, ours = [case], best.get("ours")
    for row in (*map(best.get, CONTENDERS), whole_batch):
        line.append(_number(row["seconds"] * 1e3) if row else "")
        if row and ours and row is not ours:
            line[-1] += f" ({_number(row['seconds'] / ours['seconds'])}×)"
    return line


def _detail(run: Row, case: str, row: Row) -> list[str]:
    line = [case, f"{row['contender']} {row['form']}".strip()]
    if "seconds" not in row:
        return [*line, row["skipped"], *[""] * 5]
    return [
        *line,
        _number(row["seconds"] * 1e3),
        _number(row["memory"] / 1e6),
        f"{row['memory'] / row['votes_bytes']:.1%}",
        f"{_share_of_peak(run, row):.1%}",
        f"{row['least_traffic'] / row['seconds'] / run['copy_bandwidth']:.1%}",
        f"{row['error']:.0e}",
    ]


def _against_the_best(run: Row) -> str:
    """A line for each workload: how many times faster we are than the fastest baseline."""
    lines: dict[str, dict[str, str]] = {}
    for rows in _cases(run).values():
        best, first = _fastest(rows), rows[0]
        rivals = [row["seconds"] for name, row in best.items() if name not in OURS]
        if "ours" not in best or not rivals:
            continue
        line = lines.setdefault(", ".join(filter(None, (first["workload"], first["setting"]))), {})
        ours, usual = best["ours"], not line
        if usual:
            floor = max(
                ours["multiply_adds"] / run["multiply_add_peak"],
                ours["least_traffic"] / run["copy_bandwidth"],
            )
            line |= {"batch": str(first["batch"]), "ms": _number(ours["seconds"] * 1e3)}
            line["over the floor"] = f"{ours['seconds'] / floor:.1f}×"
        title = "function" if usual else first["varied"] or first["mode"]
        for column, name in (title, "ours"), ("layer", "layer"), ("accelerate", "accelerate"):
            if name in best:
                line[column] = f"{min(rivals) / best[name]['seconds']:.1f}×"
        if str(first["batch"]) != line["batch"] and title != "batch 1":
            line[title] += f" at {first['batch']}"
    columns = list(dict.fromkeys(column for line in lines.values() for column in line))
    cells = [[name, *(line.get(c, "") for c in columns)] for name, line in lines.items()]
    return _table(["workload", *columns], cells)


def _hardware(run: Row) -> str:
    return (
        f"{run['hardware']}; torch {run['torch']}. Measured limits: "
        f"{run['multiply_add_peak'] * 2e-9:,.0f} GFLOP/s of float32 multiply-adds, "
        f"{run['copy_bandwidth'] / 1e9:,.0f} GB/s of copying."
    )


def markdown(run: Row) -> str:
    cases = _cases(run)
    columns = ["case", "contender", "ms", "peak MB", "of votes", "of peak"]
    details = [_detail(run, case, row) for case, rows in cases.items() for row in rows]
    sections = [
        _hardware(run),
        "Every form that was timed. Memory is the peak beyond inputs and gradients. `of peak` "
        "counts the multiply-adds of an algorithm that stores its votes. `of copy` counts each "
        "input, output and gradient once. "
        "`error` is against the float64 reference. A form `name/8` takes 8 samples at a time.",
        _table([*columns, "of copy", "error"], details),
        "Best time in ms of each contender's fastest form, and its ratio to that of capsule_ops.",
        _table(
            ["case", *CONTENDERS.values(), "compiled, no slices"],
            [_summary(*case) for case in cases.items()],
        ),
        "How many times faster capsule_ops is than the fastest baseline. The floor is the longer "
        "of the times that the multiply-adds and the memory traffic take at the limits above.",
        _against_the_best(run),
    ]
    return "\n\n".join(sections) + "\n"


def chart(run: Row) -> Figure:
    cases = {
        case: _fastest([row for row in rows if row["contender"] not in OURS[1:]])
        for case, rows in _cases(run).items()
        if not (rows[0]["varied"] or rows[0]["workload"].startswith("random"))
    } or {case: _fastest(rows) for case, rows in _cases(run).items()}
    panels = {
        "time, ms": lambda row: row["seconds"] * 1e3,
        "peak memory beyond inputs and gradients, MB": lambda row: row["memory"] / 1e6,
        "share of the multiply-add peak, %": lambda row: 100 * _share_of_peak(run, row),
    }
    figure = Figure(figsize=(14, 1.6 + 0.62 * len(cases)), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True)
    bars = {}
    for plot, (title, value) in zip(axes, panels.items(), strict=True):
        for y, best in enumerate(cases.values()):
            present = [contender for contender in CONTENDERS if contender in best]
            for n, contender in enumerate(present):
                at, x = y + 0.17 * (n - (len(present) - 1) / 2), value(best[contender])
                bar = bars[CONTENDERS[contender]] = plot.barh(at, x, 0.16, color=COLOURS[contender])
                plot.bar_label(bar, [_number(x)], fontsize=7, padding=2)
        plot.set(xlabel=title, xscale="linear" if plot is axes[-1] else "log")
        plot.margins(x=0.1, y=0.01)
        plot.tick_params(which="minor", labelbottom=False)
        plot.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(range(len(cases)), [case.replace(", ", "\n", 1) for case in cases], size=9)
    axes[0].invert_yaxis()
    figure.legend(list(bars.values()), list(bars), loc="outside lower center", ncols=len(bars))
    figure.suptitle(_hardware(run), size=10)
    return figure


def save(run: Row, path: Path) -> None:
    """Write `path` with the suffixes .json, .md and .png."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").write_text(json.dumps(run, indent=1))
    path.with_suffix(".md").write_text(markdown(run), encoding="utf-8")
    chart(run).savefig(path.with_suffix(".png"), dpi=110)


def load(path: Path) -> Row:
    run = json.loads(path.read_text())
    if run["format"] == 1:  # it had one dtype, and no sweep
        run["rows"] = [{"dtype": run["dtype"], "varied": ""} | row for row in run["rows"]]
    return run


def _isa(run: Row) -> str:
    return run["hardware"].rpartition(", ")[2]


def joined(run: Row, other: Row) -> Row:
    """`run`, with its usual cases once more as `other` measured them."""

    def case(row: Row) -> tuple:
        return tuple(row[key] for key in ("workload", "batch", "mode", "setting", "dtype"))

    usual = {case(row) for row in run["rows"] if not row["varied"]}
    label = {"varied": _isa(other), "isa": _isa(other)}
    more = [
        row | label
        for row in other["rows"]
        if case(row) in usual and row["contender"] not in OURS[1:]
    ]
    return run | {"rows": run["rows"] + more}


if __name__ == "__main__":
    path = Path(sys.argv[1])
    saved = load(path)
    for other in map(load, map(Path, sys.argv[2:])):
        saved, path = joined(saved, other), path.with_stem(f"{path.stem}+{_isa(other)}")
    save(saved, path)
