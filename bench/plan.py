"""From the command line's options to the list of things to time."""

import platform
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

from .case import MODES
from .catalogue import DROP_IN, HEADLINE, select
from .workloads import Workload

KEEP_PAGES, CUDA_GRAPH = "pages kept", "CUDA graph"
CONTENDERS = {
    "ours": "capsule_ops",
    "accelerate": "accelerate",
    "typical": "typical eager",
    "eager": "best eager",
    "compiled": "torch.compile",
}


@dataclass(frozen=True)
class Entry:
    workload: Workload
    batch: int
    mode: str
    setting: str  # "", KEEP_PAGES or CUDA_GRAPH; it applies to every contender alike
    contender: str
    form: str

    def __str__(self) -> str:
        parts = self.workload.name, self.mode, self.setting, self.contender, self.form
        return " ".join(filter(None, parts))


def _listed(option: str, text: str, known: dict[str, str]) -> list[str]:
    if unknown := set(text.split(",")) - set(known):
        raise ValueError(f"{option} takes {', '.join(known)}; got {', '.join(sorted(unknown))}")
    return text.split(",")


def _forms(workload: Workload, mode: str, contender: str, options: Namespace) -> list[str]:
    if contender in ("ours", "accelerate"):
        wanted = contender == "ours" or (workload.name in DROP_IN and mode == "train")
        return [""] * wanted
    if contender == "typical":
        return [workload.typical]
    if contender == "compiled" and mode == "penalty":  # torch.compile has no double backward
        return []
    known = workload.forms()
    if options.forms == "all" or (options.forms is None and options.device == "cuda"):
        return [name for name in known if name != "broadcast"]
    if options.forms:
        return [form for form in options.forms.split(",") if form.partition("/")[0] in known]
    return list(workload.eager if contender == "eager" else workload.compiled)


def _entries(workload: Workload, setting: str, options: Namespace) -> Iterator[Entry]:
    batch = options.batch or (options.device == "cpu" and workload.cpu_batch) or workload.batch
    for mode in _listed("--modes", options.modes, MODES) if options.modes else workload.modes:
        if setting == KEEP_PAGES and (mode != "train" or workload.name not in HEADLINE):
            continue
        for contender in _listed("--contenders", options.contenders, CONTENDERS):
            for form in _forms(workload, mode, contender, options):
                yield Entry(workload, batch, mode, setting, contender, form)


def plan(options: Namespace) -> list[Entry]:
    """Everything to time, in order. Kept pages come last, as the allocator cannot change back."""
    if options.batch is not None and options.batch < 1:
        raise ValueError(f"--batch must be at least 1, got {options.batch}")
    workloads = select(options.workloads)
    known = {name for workload in workloads for name in workload.forms()} | {"all"}
    for form in options.forms.split(",") if options.forms else ():
        _listed("--forms", form.partition("/")[0], dict.fromkeys(sorted(known), ""))
    settings = [""]
    if options.device == "cuda" and not options.plain_only:
        settings.append(CUDA_GRAPH)
    elif platform.libc_ver()[0] == "glibc" and not options.plain_only:
        settings.append(KEEP_PAGES)
    return [e for setting in settings for w in workloads for e in _entries(w, setting, options)]
