"""Each way in which a CPU shares out its work, on sizes that leave something over."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import capsule_ops
from capsule_ops.functional import algebra
from capsule_ops.kernels import backends

from .contract import check, conv_inputs, dynamic_inputs, em_inputs

cpus = pytest.mark.parametrize("backend", ["baseline", "avx2", "avx512"], indirect=True)
# From no stored votes, through a few groups' at a time, to all.
machines = st.fixed_dictionaries(
    {
        "workers": st.integers(1, 4) | st.integers(5, 24),
        "room": st.sampled_from([0, *(1 << n for n in range(16, 24)), 24 << 20]),
    }
)


def layouts(names):
    """Stores one input with its axes in another order."""

    def reorder(name, random):
        def prepare(arguments):
            x = arguments.get(name)
            if x is None:
                return arguments
            order = random.sample(range(x.dim()), x.dim())
            moved = x.detach().permute(order).contiguous().movedim(tuple(range(x.dim())), order)
            return arguments | {name: moved.requires_grad_()}

        return prepare

    return st.builds(reorder, st.sampled_from(names), st.randoms(use_true_random=True))


def check_on(machine, backend, name, arguments, prepare=None, constant=()):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "cpu", dataclasses.replace(backend.kernels, **machine))
        patch.setattr(algebra, "shortcut", lambda *_: None)
        check(backend, name, arguments, prepare=prepare, constant=constant)


@st.composite
def dynamic_cases(draw, rows, children):
    I = draw(children)
    T = draw(st.sampled_from([T for T in range(1, I + 1) if I % T == 0] + [I] * 3))
    K, D = draw(st.just((8, 16)) | st.tuples(st.integers(1, 19), st.integers(2, 27)))
    extras = draw(st.sets(st.sampled_from(["bias", "logits", "activation", "mask"])))
    given = draw(st.sampled_from([False, False, True]))
    inputs = dynamic_inputs(draw(rows), I, draw(st.integers(2, 5)), K, D, T, given, sorted(extras))
    if "logits" in extras and not given and draw(st.booleans()):
        inputs["weight"] = inputs["weight"][:, :1]
    flags = ["leaky", "detach_votes", "return_couplings"]
    return inputs | {
        "softmax_over": draw(st.sampled_from(["parents", "children"])),
        "iterations": draw(st.integers(2, 5)),
        "agreement": draw(st.sampled_from(["dot", "dot", "cosine"])),
        **dict.fromkeys(draw(st.sets(st.sampled_from(flags))), True),
    }


FEW_ROWS = st.sampled_from([(), (1,), (2,), (3,), (2, 2), (1, 4, 1)])
MANY_ROWS = st.tuples(st.integers(17, 300)) | st.tuples(st.integers(2, 5), st.integers(16, 70))


@cpus
@settings(max_examples=40)
@given(machine=machines, data=st.data(), prepare=layouts(["u", "weight", "logits"]))
def test_few_rows_fold_their_children_across_the_lanes(backend, machine, data, prepare):
    children = st.integers(4, 150) | st.sampled_from([32, 48, 64, 192])
    check_on(
        machine, backend, "dynamic_routing", data.draw(dynamic_cases(FEW_ROWS, children)), prepare
    )


@cpus
@settings(max_examples=30)
@given(machine=machines, data=st.data(), prepare=layouts(["u", "weight", "logits"]))
def test_many_rows_go_in_shares(backend, machine, data, prepare):
    case = data.draw(dynamic_cases(MANY_ROWS, st.integers(2, 40)))
    check_on(machine, backend, "dynamic_routing", case, prepare)


@cpus
@settings(max_examples=25)
@given(
    machine=machines,
    rows=FEW_ROWS | MANY_ROWS,
    children=st.sampled_from([(17, 17), (43, 43), (48, 16), (64, 32), (24, 12), (20, 5), (37, 1)]),
    sizes=st.sampled_from([(4, 4, 4), (2, 3, 2), (1, 9, 3)]),
    given=st.booleans(),
    prepare=layouts(["pose", "weight", "activation"]),
)
def test_em_folds_and_shares(backend, machine, rows, children, sizes, given, prepare):
    (I, T), (P, K, D) = children, sizes
    inputs = em_inputs(rows, I, 3, P, K, D, T, given) | {"coordinates": torch.randn(I, P, D) / 4}
    check_on(machine, backend, "em_routing", inputs, prepare, ["coordinates"])


@cpus
@settings(max_examples=20)
@given(
    machine=machines,
    images=st.integers(1, 40),
    size=st.tuples(st.integers(3, 6), st.integers(3, 6)),
    types=st.sampled_from([5, 9]),  # with 32 registers, a tile of 8 and tiles of 4
    pose=st.sampled_from([(4, 4, 4), (2, 3, 2), (1, 5, 3)]),
    options=st.fixed_dictionaries(
        {
            "stride": st.integers(1, 2),
            "padding": st.integers(0, 1),
            "compete": st.sampled_from(["all", "window"]),
        }
    ),
)
def test_shares_of_windows_hold_whole_images(backend, machine, images, size, types, pose, options):
    inputs = conv_inputs(images, *size, types, 3, *pose, kernel=(3, 2))
    check_on(machine, backend, "em_routing_conv2d", inputs | options)


@cpus
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("name", ["dynamic_routing", "em_routing_conv2d"])
def test_a_memo_with_no_stored_votes(backend, workers, name):
    """The room is too small for two groups' votes, but not for their memo."""
    if name == "dynamic_routing":
        inputs, room = dynamic_inputs((150,), 21, 7, 5, 40, extras=["activation"]), 1 << 19
    else:
        inputs, room = conv_inputs(40, 4, 3, 5, 9, 4, 4, 4, kernel=(3, 2)), 400_000
    check_on({"workers": workers, "room": room}, backend, name, inputs)


@cpus
@pytest.mark.parametrize("room", [1 << n for n in range(18, 24)])
def test_room_for_every_row_but_not_for_a_round_share(backend, room):
    """With 49 windows an image, a share of whole images and whole groups would be 49 groups."""
    inputs = conv_inputs(2, 8, 8, 3, 9, 4, 4, 4, kernel=(2, 2))
    check_on({"workers": 2, "room": room}, backend, "em_routing_conv2d", inputs)


@cpus
def test_more_threads_than_shares(backend):
    """Eight shares of nine groups, where each thread would have a weight gradient of its own."""
    images = 8 * {"baseline": 4, "avx2": 8, "avx512": 16}[backend.name]
    inputs = conv_inputs(images, 4, 4, 2, 3, 4, 4, 4, kernel=(2, 2))
    check_on({"workers": 9, "room": 0}, backend, "em_routing_conv2d", inputs)


@cpus
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    ("I", "T", "J", "K", "D"),
    [(50, 50, 5, 33, 64), (35, 35, 19, 17, 21), (64, 32, 40, 3, 8), (70, 1, 3, 9, 20)],
)
def test_few_rows_of_long_capsules(backend, rows, I, T, J, K, D):
    check_on({"workers": 2}, backend, "dynamic_routing", dynamic_inputs((rows,), I, J, K, D, T))


@pytest.mark.parametrize("backend", ["avx512"], indirect=True)
@pytest.mark.parametrize(
    ("rows", "types", "target"),
    [(4, 32, "avx512"), (4, 8, "avx2"), (5, 32, "avx2"), (8, 32, "avx2"), (9, 32, "avx512")],
)
def test_rows_that_would_leave_half_the_lanes_idle_take_fewer(backend, rows, types, target):
    inputs = dynamic_inputs((rows,), 32, T=types)
    check_on({"narrow": "avx2"}, backend, "dynamic_routing", inputs)
    assert backend.targets == {target}


@cpus
def test_stored_votes_stay_within_the_room(backend, monkeypatch):
    asked = []

    def route(target, fields, backward, allocate):
        backend.module.route(target, fields, backward, lambda n: asked.append(n) or allocate(n))

    monkeypatch.setattr(backend, "route", route)
    inputs = dynamic_inputs((600,), 64, 8, 16, 8)  # 10 MB of votes
    for room in 0, 1 << 20:
        monkeypatch.setattr(backends, "cpu", dataclasses.replace(backend.kernels, room=room))
        capsule_ops.dynamic_routing(**inputs)
    assert 1 << 17 < asked[1] < asked[0] + (1 << 20)
