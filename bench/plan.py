"""From the command line's options to the list of things to time."""

import platform
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .case import MODES
from .catalogue import HEADLINE, select
from .workloads import Workload

KEEP_PAGES, CUDA_GRAPH = "pages kept", "CUDA graph"
CONTENDERS = {
    "ours": "capsule_ops",
    "layer": "as a layer",
    "accelerate": "accelerate",
    "typical": "typical eager",
    "eager": "best eager",
    "compiled": "torch.compile",
}


OURS = ("ours", "layer", "accelerate")
# A gradient penalty in plain PyTorch holds some 40 tensors of the votes' size.
MOST_PENALTY_VOTES = {"cpu": 2**25, "cuda": 2**28}


@dataclass(frozen=True)
class Entry:
    workload: Workload
    batch: int
    mode: str
    setting: str  # "", KEEP_PAGES or CUDA_GRAPH; it applies to every contender alike
    contender: str
    form: str
    dtype: str = "float32"
    varied: str = ""  # how a sweep's case differs from the workload's usual one

    def __str__(self) -> str:
        parts = (
            self.workload.name,
            self.varied or self.mode,
            self.setting,
            self.contender,
            self.form,
        )
        return " ".join(filter(None, parts))


def _listed(option: str, text: str, known: dict[str, str]) -> list[str]:
    if unknown := set(text.split(",")) - set(known):
        raise ValueError(f"{option} takes {', '.join(known)}; got {', '.join(sorted(unknown))}")
    return text.split(",")


def _forms(case: Entry, contender: str, options: Namespace) -> list[str]:
    workload, usual = case.workload, not (case.varied or case.setting)
    if contender in OURS:  # the other interfaces add to a call, whatever its mode
        wanted = usual and case.mode == workload.usual_mode and contender in workload.interfaces()
        return [""] * (contender == "ours" or wanted)
    if contender == "typical":  # a broadcast never wins, and would take most of a sweep's time
        shown = workload.typical != "broadcast" or (workload.name in HEADLINE and not case.varied)
        return [workload.typical] * (shown or not options.sweep)
    if contender == "compiled" and case.mode == "penalty":  # torch.compile has no double backward
        return []
    known = workload.forms()
    if options.forms == "all" or (options.forms is None and options.device == "cuda"):
        return [name for name in known if name != "broadcast"]
    if options.forms:
        return [form for form in options.forms.split(",") if form.partition("/")[0] in known]
    listed = (
        f.partition("/") for f in (workload.eager if contender == "eager" else workload.compiled)
    )
    # A slice that holds the whole batch is no slice.
    forms = (
        f"{name}/{size}" if size and int(size) < case.batch else name for name, _, size in listed
    )
    return list(dict.fromkeys(forms))


def _cases(workload: Workload, setting: str, options: Namespace) -> Iterator[Entry]:
    batch = options.batch or (options.device == "cpu" and workload.cpu_batch) or workload.batch
    usual = Entry(workload, batch, workload.usual_mode, setting, "", "", options.dtype)
    if setting == KEEP_PAGES and workload.name not in HEADLINE:
        return
    if not options.sweep:
        for mode in _listed("--modes", options.modes, MODES) if options.modes else workload.modes:
            if setting != KEEP_PAGES or mode == "train":
                yield replace(usual, mode=mode)
        return
    yield usual
    if setting == KEEP_PAGES or workload.name.startswith("random"):
        return
    yield replace(usual, dtype="bfloat16", varied="bfloat16")
    yield replace(usual, batch=1, varied="batch 1")
    if usual.mode == "train":
        yield replace(usual, mode="forward", varied="inference")
        fits = max(MOST_PENALTY_VOTES[options.device] // workload.votes(), 1)
        yield replace(usual, mode="penalty", batch=min(batch, fits), varied="penalty")


def _entries(workload: Workload, setting: str, options: Namespace) -> Iterator[Entry]:
    for case in _cases(workload, setting, options):
        for contender in _listed("--contenders", options.contenders, CONTENDERS):
            for form in _forms(case, contender, options):
                yield replace(case, contender=contender, form=form)


def plan(options: Namespace) -> list[Entry]:
    """Everything to time, in order. Kept pages come last, as the allocator cannot change back."""
    if options.batch is not None and options.batch < 1:
        raise ValueError(f"--batch must be at least 1, got {options.batch}")
    if options.sweep and options.modes:
        raise ValueError("--sweep varies the mode itself, so it takes no --modes")
    workloads = select(options.workloads or ("all,random" if options.sweep else "default"))
    known = {name for workload in workloads for name in workload.forms()} | {"all"}
    for form in options.forms.split(",") if options.forms else ():
        _listed("--forms", form.partition("/")[0], dict.fromkeys(sorted(known), ""))
    settings = [""]
    if options.device == "cuda" and not options.plain_only:
        settings.append(CUDA_GRAPH)
    elif platform.libc_ver()[0] == "glibc" and not options.plain_only:
        settings.append(KEEP_PAGES)
    return [e for setting in settings for w in workloads for e in _entries(w, setting, options)]
