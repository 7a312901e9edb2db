"""The benchmark's harness, on tiny shapes and with no torch.compile."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bench import machine, report
from bench.case import Case
from bench.catalogue import CATALOGUE, random_workload, select
from bench.plan import Entry
from bench.test_speed import Unfit, measure
from bench.workloads import Dense, GivenVotes, Matrix


def tiny(workload):
    if isinstance(workload, Dense):
        return replace(workload, sizes=(7, min(workload.sizes[1], 3), 4, 5))
    if isinstance(workload, GivenVotes):
        return replace(workload, sizes=(3, 2, 4, 5))
    if isinstance(workload, Matrix):
        return replace(workload, side=5, types=2, parents=3)
    return replace(workload, shapes={name: (4,) * len(s) for name, s in workload.shapes.items()})


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_baseline_computes_its_workload(name, monkeypatch):
    workload = tiny(CATALOGUE[name])
    monkeypatch.setattr("bench.case.REFERENCE_VOTES", 2 * workload.votes())  # slices of 2 and 1
    forms = {*workload.forms(), *workload.eager, *workload.compiled, f"{workload.typical}/2"}
    for mode in workload.modes:
        case = Case(workload, mode, batch=3)
        for form in forms:
            errors = case.errors(case.step(case.call("eager", form))())
            assert max(errors.values()) < 1e-3, (mode, form, errors)


@pytest.mark.parametrize(
    ("name", "interface"), [(n, i) for n, w in CATALOGUE.items() for i in w.interfaces()]
)
def test_each_interface_computes_its_workload(name, interface):
    case = Case(tiny(CATALOGUE[name]), "train", batch=3)
    assert max(case.errors(case.step(case.call(interface))()).values()) < 1e-3


@pytest.mark.parametrize("contender, error", [("ours", AssertionError), ("eager", Unfit)])
def test_right_outputs_with_a_wrong_gradient_are_never_timed(contender, error):
    workload = tiny(CATALOGUE["capsnet"])
    case = Case(workload, "train", batch=3)
    detached = replace(workload, options={"detach_votes": True})
    case.call = lambda *_: detached.ours(case.inputs)
    with pytest.raises(error, match=r"(u|weight) is off by"):
        measure(None, case, Entry(workload, 3, "train", "", contender, ""), budget=0)


def test_peak_memory_counts_scratch_that_is_freed_again():
    def step():
        for size in (1000, 3000, 2000):
            torch.empty(size, dtype=torch.uint8)

    assert machine.peak_memory(step, "cpu") == (3000, None)


def test_choosing_workloads():
    assert select("all") == list(CATALOGUE.values())
    assert select("eeg,random-4") == [CATALOGUE["eeg"], random_workload(4)]
    with pytest.raises(ValueError, match=r"'capsnett'; choose from .*capsnet"):
        select("capsnett")


def test_another_instruction_set_is_a_column_with_its_own_baseline():
    def run(isa, **seconds):
        case = {"workload": "w", "batch": 8, "mode": "train", "setting": "", "dtype": "float32"}
        sizes = dict.fromkeys(["memory", "votes_bytes", "least_traffic", "multiply_adds"], 1)
        rows = [
            case | sizes | {"varied": "", "contender": name, "form": "", "seconds": s, "error": 0}
            for name, s in seconds.items()
        ]
        limits = {"multiply_add_peak": 1, "copy_bandwidth": 1}
        return {"hardware": f"CPU, {isa}", "torch": "2", "rows": rows, **limits}

    both = report.joined(run("avx512", ours=1, eager=6), run("avx2", ours=2, layer=1, eager=5))
    header, _, line = (x.replace("|", " ").split() for x in report.markdown(both).splitlines()[-3:])
    assert (header[-2:], line[-2:]) == (["function", "avx2"], ["6.0×", "2.5×"])


def test_one_command_prints_and_saves_the_report(tmp_path):
    options = (
        "--sweep --workloads=forensics --device=cpu --contenders=ours,layer,eager --seconds=0.01"
    )
    printed = subprocess.check_output(
        [sys.executable, "-m", "pytest", "bench", *options.split(), f"--results={tmp_path}"],
        cwd=Path(__file__).parents[1],
        # pytest-benchmark times nothing where it sees the variables of an xdist worker.
        env={name: value for name, value in os.environ.items() if "XDIST" not in name},
        encoding="utf-8",
    )
    files = {path.suffix: path for path in tmp_path.iterdir()}
    assert files[".md"].read_text(encoding="utf-8") in printed
    assert files[".png"].read_bytes().startswith(b"\x89PNG")
    run = json.loads(files[".json"].read_text())
    assert {row["contender"] for row in run["rows"]} == {"ours", "layer", "eager"}
    cases = {(row["batch"], row["mode"], row["dtype"]) for row in run["rows"]}
    usual = 32, "train", "float32"
    assert len(cases) == 5
    assert all(sum(a != b for a, b in zip(case, usual, strict=True)) <= 1 for case in cases)
    for row in run["rows"]:
        assert 0 < row["multiply_adds"] / row["seconds"] < run["multiply_add_peak"]
