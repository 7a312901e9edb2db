"""Check one contender on one case, then measure its memory and its time."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch

from . import machine
from .case import TOLERANCE, Case
from .plan import CUDA_GRAPH, KEEP_PAGES, OURS, Entry
from .report import Row


class Unfit(Exception):
    """A baseline that is left out of the comparison. The report says why."""


@pytest.fixture(scope="session")
def case_of(pytestconfig: pytest.Config) -> Callable[[Entry], Case]:
    """Entries of one case are neighbours, so only the latest case's tensors are kept."""
    options, latest = pytestconfig.option, dict[tuple, Case]()

    def get(entry: Entry) -> Case:
        key = entry.workload.name, entry.mode, entry.varied
        if key not in latest:
            latest.clear()
            dtype = getattr(torch, entry.dtype)
            latest[key] = Case(entry.workload, entry.mode, entry.batch, options.device, dtype)
        return latest[key]

    return get


def check_that_it_fits(case: Case, entry: Entry) -> None:
    """A CPU has no out-of-memory error to catch, so estimate from measured peaks."""
    copies = 8
    if entry.form == "broadcast":  # it copies the weights for every row, and their gradient too
        copies += 2 * case.inputs["weight"].shape[-2]
    needed = copies * case.votes_bytes()
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2:
        raise Unfit(f"needs about {needed / 1e9:.0f} GB")


def measure(benchmark: Any, case: Case, entry: Entry, budget: float) -> Row:
    baseline = entry.contender not in OURS
    if baseline and case.device == "cpu":
        check_that_it_fits(case, entry)
    if entry.setting == KEEP_PAGES:
        machine.keep_pages()
    step = case.step(case.call(entry.contender, entry.form))
    if entry.contender == "compiled" or case.device == "cuda":
        step()  # compilation and cuBLAS allocate once
    peak, results = machine.peak_memory(step, case.device)
    if entry.setting == CUDA_GRAPH:
        step = machine.replayed(step)
        results = step()

    errors = case.errors(results)
    del results
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > TOLERANCE[case.dtype]:
        raise (Unfit if baseline else AssertionError)(f"{worst} is off by {errors[worst]:.0e}")
    if benchmark.disabled:
        pytest.skip("checked, but not timed")

    calls = 10 if case.device == "cuda" else 1  # one wait for the GPU would outweigh a short step
    timed = partial(machine.seconds, step, case.device, calls)
    first = timed()  # a round like the others, which also tells how many fit
    benchmark.pedantic(
        timed, rounds=max(1 if first > budget else 2, min(2000, int(budget / first / calls)))
    )
    return {
        "seconds": min(first, benchmark.stats["min"] / calls),
        "median_seconds": benchmark.stats["median"] / calls,
        "memory": max(0, peak - case.gradient_bytes()),
        "error": errors[worst],
        "votes_bytes": case.votes_bytes(),
        "least_traffic": case.least_traffic(),
        "multiply_adds": case.multiply_adds(),
    }


def test_speed(
    benchmark: Any,
    entry: Entry,
    case_of: Callable[[Entry], Case],
    rows: list[Row],
    pytestconfig: pytest.Config,
) -> None:
    row = vars(entry) | {"workload": entry.workload.name}
    benchmark.group = f"{entry.workload.name} {entry.varied or entry.mode} {entry.setting}"
    try:
        row |= measure(benchmark, case_of(entry), entry, pytestconfig.option.seconds)
    except (Unfit, torch.OutOfMemoryError) as reason:
        if entry.contender in OURS:
            raise
        why = str(reason) if isinstance(reason, Unfit) else "out of memory"
        rows.append(row | {"skipped": why})
        pytest.skip(why)
    benchmark.extra_info.update(row)
    rows.append(row)
