"""The options of `pytest bench`, and the report at its end."""

from datetime import datetime
from pathlib import Path
from typing import Any

import pytest
import torch
from pytest_benchmark.plugin import get_cpu_info

from capsule_ops.kernels import backends

from . import machine, report
from .case import MODES
from .plan import CONTENDERS, Entry, plan

ENTRIES = pytest.StashKey[list[Entry]]()
ROWS = pytest.StashKey[list[report.Row]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("capsule benchmarks").addoption
    device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--workloads", help="names, 'default', 'all', 'random', 'random-SEED'; with commas")
    add("--sweep", action="store_true", help="every workload, with one thing varied at a time")
    add("--modes", help=f"some of {','.join(MODES)}; by default each workload's own")
    add("--contenders", default=",".join(CONTENDERS), help="some of %(default)s")
    add("--forms", help="baselines such as 'bmm,einsum/16', or 'all'; by default the known winners")
    add("--device", choices=["cpu", "cuda"], default=device)
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--batch", type=int, help="in place of each workload's own")
    add("--seconds", type=float, default=1.0, help="time for each form, in at least 2 rounds")
    add("--plain-only", action="store_true", help="no second run with kept pages or CUDA graphs")
    add("--results", type=Path, default=Path(__file__).with_name("results"), help="output folder")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU, and torch finds none")
    try:
        config.stash[ENTRIES] = plan(config.option)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from error
    config.stash[ROWS] = []


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "entry" in metafunc.fixturenames:
        metafunc.parametrize("entry", metafunc.config.stash[ENTRIES], ids=str)


@pytest.fixture
def rows(pytestconfig: pytest.Config) -> list[report.Row]:
    """The report's rows, for a benchmark to add to."""
    return pytestconfig.stash[ROWS]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    options, rows = config.option, config.stash[ROWS]
    if not any("seconds" in row for row in rows):
        return
    if options.device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        name, threads = get_cpu_info().get("brand_raw", "CPU"), torch.get_num_threads()
        hardware = f"{name}, {threads} thread(s), {backends.cpu.target}"
    run = {
        "format": 2,
        "hardware": hardware,
        "torch": torch.__version__,
        "multiply_add_peak": machine.multiply_add_peak(options.device),
        "copy_bandwidth": machine.copy_bandwidth(options.device),
        "rows": rows,
    }
    path = options.results / f"{options.device}-{datetime.now():%Y%m%d-%H%M%S}"
    report.save(run, path)
    terminalreporter.section("capsule benchmarks")
    terminalreporter.write_line(f"{report.markdown(run)}\nSaved {path}.json, .md and .png")
