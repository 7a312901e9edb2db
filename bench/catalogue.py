"""Every workload. The shapes come from public capsule code."""

import math
import random
from dataclasses import replace

import torch

from .baselines.dynamic import squash
from .workloads import Dense, GivenVotes, Matrix, Primitive, Workload

OVER_CHILDREN = {"softmax_over": "children"}

_capsnet = Dense(
    name="capsnet", batch=128, sizes=(1152, 10, 8, 16), modes=("forward", "train", "penalty"),
    eager=("bmm/16", "no_votes/32"), compiled=("einsum", "bmm/32", "no_votes/32"),
)  # fmt: skip
_conv1 = Matrix(
    name="em-conv1", batch=64, cpu_batch=8, side=14, types=32, parents=32, kernel=3,
    options={"stride": 2, "compete": "all"}, compiled=("parents_last", "parents_last/1"),
)  # fmt: skip
_critic = Dense(
    name="critic", batch=64, sizes=(1152, 1, 8, 16), modes=("train", "penalty"),
    options={"leaky": True, "squash_output": False}, compiled=("bmm", "no_votes", "einsum"),
)  # fmt: skip

DEFAULT: list[Workload] = [
    _capsnet,
    replace(_capsnet, name="capsnet-children", options=OVER_CHILDREN),
    _conv1,
    replace(_conv1, name="em-conv1-window", options={"stride": 2, "compete": "window"}),
    replace(
        _conv1, name="em-conv2", side=6, options={"stride": 1, "compete": "all"},
        eager=("parents_last/2",), compiled=("parents_last/2",),
    ),
    Matrix(
        name="em-class", batch=64, cpu_batch=8, side=4, types=32, parents=5,
        eager=("parents_last",), compiled=("products_children_last",),
    ),
    replace(
        _conv1, name="em-small", cpu_batch=None, types=8, parents=16,
        eager=("parents_last/8",), compiled=("parents_last/8",),
    ),
]  # fmt: skip

OTHERS: list[Workload] = [
    _critic,
    replace(_critic, name="critic-children", options=OVER_CHILDREN | {"squash_output": False}),
    Dense(
        name="forensics", batch=32, sizes=(10, 2, 8, 4), eager=("einsum", "bmm"),
        compiled=("einsum",),
    ),
    Dense(
        name="eeg", batch=100, sizes=(1024, 2, 8, 16), options={"detach_votes": True},
        compiled=("bmm", "no_votes", "einsum"),
    ),
    Dense(
        name="comirec", batch=256, sizes=(50, 4, 64, 64), options=OVER_CHILDREN, masked=True,
        eager=("bmm", "einsum"), compiled=("bmm", "einsum"),
    ),
    Dense(
        name="mind", batch=2048, sizes=(50, 8, 64, 64), options=OVER_CHILDREN, masked=True,
        one_matrix=True, eager=("child_space", "child_space/256"), compiled=("child_space/256",),
    ),
    Dense(name="points", batch=8, sizes=(1024, 64, 16, 64)),
    GivenVotes(name="segcaps", batch=4, sizes=(4, 2, 16, 256**2)),
    GivenVotes(
        name="ucaps", batch=64, cpu_batch=4, sizes=(16, 16, 8, 16**3), bias=True,
        options={"agreement": "cosine"}, compiled=("channels_first/1",),
    ),
    Dense(name="many-classes", batch=128, cpu_batch=8, sizes=(3872, 196, 8, 16)),
    Dense(name="labels", batch=256, cpu_batch=8, sizes=(128, 3954, 16, 16)),
    Primitive(name="squash", batch=8192, cpu_batch=1024, shapes={"x": (1152, 8)}, plain=squash),
    Primitive(
        name="vector-votes", batch=1024, cpu_batch=128,
        shapes={"u": (1152, 8), "weight": (1152, 10, 8, 16)},
        plain=lambda u, weight: torch.einsum("nik,ijkd->nijd", u, weight),
    ),
    Primitive(
        name="matrix-votes", batch=2304, cpu_batch=288,
        shapes={"pose": (288, 4, 4), "weight": (288, 32, 4, 4)},
        plain=lambda pose, weight: torch.einsum("nipk,ijkd->nijpd", pose, weight),
    ),
]  # fmt: skip

CATALOGUE = {workload.name: workload for workload in DEFAULT + OTHERS}
HEADLINE = ("capsnet", "em-conv1", "em-conv1-window")  # also timed with a page-keeping allocator
RANDOM_SEEDS = range(100, 112)  # the kernels were tuned on others


def random_workload(seed: int) -> Workload:
    """A shape that nobody tuned to, with about 1 to 30 million numbers in its votes."""
    draw = random.Random(seed)

    def size(low: float, high: float) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    workload: Workload
    if seed % 3 == 2:
        side, types, parents, kernel = size(5, 14), size(3, 32), size(3, 32), size(1, 3)
        options = {"stride": size(1, 2), "compete": draw.choice(["all", "window"])}
        workload = Matrix(
            name=f"random-{seed} map {side}×{side}×{types}→{parents} k{kernel}", batch=1,
            side=side, types=types, parents=parents, kernel=kernel, options=options,
            eager=("parents_last", "products_children_last"),
            compiled=("parents_last" if parents >= 8 else "products_children_last",),
        )  # fmt: skip
    else:
        I, J, K, D = size(16, 2000), size(2, 64), size(3, 32), size(3, 32)
        workload = Dense(
            name=f"random-{seed} {I}×{J} {K}→{D}", batch=1, sizes=(I, J, K, D),
            options=draw.choice([{}, OVER_CHILDREN]),
            eager=("bmm", "no_votes", "rows_last"), compiled=("bmm", "no_votes", "rows_last"),
        )  # fmt: skip
    batch = max(1, size(1e6, 3e7) // workload.votes())
    # Baselines are fastest on slices of the batch whose votes take about 16 MB.
    slices = math.ceil(batch / max(1, 2**22 // workload.votes()))
    each = batch // slices
    eager, compiled = (
        tuple(f"{form}/{each}" if slices > 1 else form for form in forms)
        for forms in (workload.eager, workload.compiled)
    )
    return replace(workload, batch=slices * each, eager=eager, compiled=compiled)


def select(names: str) -> list[Workload]:
    """From a comma-separated list of names, "default", "all", "random" and "random-SEED"."""
    chosen: list[Workload] = []
    for name in names.split(","):
        if name in ("default", "all"):
            chosen += DEFAULT + OTHERS * (name == "all")
        elif name == "random":
            chosen += map(random_workload, RANDOM_SEEDS)
        elif name.startswith("random-") and name[7:].isdigit():
            chosen.append(random_workload(int(name[7:])))
        elif name in CATALOGUE:
            chosen.append(CATALOGUE[name])
        else:
            raise ValueError(
                f"no workload is named {name!r}; "
                f"choose from default, all, random, random-SEED, {', '.join(CATALOGUE)}"
            )
    return chosen
