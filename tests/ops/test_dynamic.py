import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import capsule_ops
from capsule_ops.functional import algebra
from capsule_ops.kernels.settings import DYNAMIC, Settings

from .contract import EVERY_PASS, check, dynamic_inputs

AXES = pytest.mark.parametrize("over", ["parents", "children"])
EXTRAS = "bias", "logits", "activation", "mask"
OPTIONS = [
    {},
    {"iterations": 1},
    {"iterations": 2},
    {"iterations": 5},
    {"detach_votes": True},
    {"leaky": True},
    {"agreement": "cosine"},
    {"accumulate": False},
    {"squash_offset": 0.0, "squash_eps": 1e-3},
    {"squash_offset": 0.5, "squash_output": False},
    {"return_couplings": True},
    {"return_couplings": True, "detach_votes": True, "agreement": "cosine", "leaky": True},
]


@pytest.fixture(autouse=True)
def kernels_only(request, monkeypatch):
    """The kernels must be right where a shortcut would stand in for them too."""
    if "_take_" not in request.node.name:
        monkeypatch.setattr(algebra, "shortcut", lambda *_: None)


@AXES
@pytest.mark.parametrize("extras", [(), EXTRAS], ids=["bare", "extras"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(backend, over, extras, options):
    check(
        backend, "dynamic_routing", dynamic_inputs(extras=extras) | options | {"softmax_over": over}
    )


@AXES
@pytest.mark.parametrize(
    "sizes",
    [
        {"rows": (19,), "I": 37, "J": 10, "K": 8, "D": 16},  # the tuned shape, split and threaded
        {"rows": (70,), "I": 18, "J": 3, "K": 8, "D": 16, "T": 6},
        {"rows": (2,), "I": 3, "J": 37, "K": 8, "D": 16},  # more parents than a block has seats
        {"rows": (9,), "I": 41, "J": 7, "K": 17, "D": 19},
        {"rows": (17,), "I": 23, "J": 5, "D": 17, "given": True},
        {"rows": ()},
        {"rows": (2, 3, 1, 2, 2)},
        {"I": 1},
        {"J": 1},
        {"K": 1, "D": 1},
    ],
    ids=str,
)
def test_sizes(backend, over, sizes):
    check(backend, "dynamic_routing", dynamic_inputs(**sizes) | {"softmax_over": over})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("given_votes", [False, True])
def test_dtypes(backend, dtype, given_votes):
    check(backend, "dynamic_routing", dynamic_inputs(given=given_votes, extras=EXTRAS), dtype)


@AXES
def test_broadcast_arguments(backend, over):
    inputs = dynamic_inputs(J=1) | {
        "logits": torch.randn(6, 4),  # gives J
        "activation": torch.rand(6),
        "mask": torch.tensor([True, False, True, True, True, False]),
    }
    check(backend, "dynamic_routing", inputs | {"softmax_over": over})


@AXES
def test_mask_alone(backend, over):
    inputs = dynamic_inputs(extras=["mask", "activation"]) | {"softmax_over": over, "leaky": True}
    check(backend, "dynamic_routing", inputs)


@AXES
@pytest.mark.parametrize("accumulate", [True, False])
def test_removed_pairs(backend, over, accumulate):
    inputs = dynamic_inputs(extras=["logits"])
    inputs["logits"][:, 1] = inputs["logits"][:, :, 2] = inputs["logits"][0, 0, 0] = -math.inf
    options = {"softmax_over": over, "accumulate": accumulate, "return_couplings": True}
    check(backend, "dynamic_routing", inputs | options)


@pytest.mark.parametrize("name", ["u", "weight", "bias", "logits", "activation"])
@pytest.mark.parametrize("detach", [False, True])
def test_one_gradient_alone(backend, name, detach):
    inputs = backend.move(dynamic_inputs(extras=EXTRAS), torch.float64)
    inputs = {key: x if key == name else x.detach() for key, x in inputs.items()}

    def penalty_gradient(ops):
        total = ops.dynamic_routing(**inputs, detach_votes=detach).sum()
        (first,) = torch.autograd.grad(total, inputs[name], create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), inputs[name])

    torch.testing.assert_close(
        penalty_gradient(capsule_ops), penalty_gradient(capsule_ops.reference)
    )
    assert set(backend.ran) == EVERY_PASS


@AXES
@pytest.mark.parametrize("options", OPTIONS[:6] + OPTIONS[7:11], ids=str)
@pytest.mark.parametrize("backend", ["baseline"], indirect=True)
def test_shared_weights_take_no_kernel(backend, monkeypatch, over, options):
    monkeypatch.setattr(algebra, "_cpu_kernel_wins", lambda *_: False)  # as on a GPU
    monkeypatch.setattr(algebra, "_FEW_VOTES", 0)
    for inputs in dynamic_inputs(I=53, T=1), dynamic_inputs(I=53, T=1, extras=EXTRAS):
        check(backend, "dynamic_routing", inputs | options | {"softmax_over": over}, passes=())
        assert not EVERY_PASS & set(backend.ran)
    shared = dynamic_inputs(I=53, T=1, J=1) | {"logits": torch.randn(53, 4), "softmax_over": over}
    check(backend, "dynamic_routing", shared | options, passes=())


@pytest.mark.parametrize("extras", [(), ("bias", "activation", "mask")], ids=["bare", "extras"])
@pytest.mark.parametrize("types", [6, 2])
@pytest.mark.parametrize("backend", ["baseline", "cuda"], indirect=True)
def test_single_sums_take_no_kernel(backend, extras, types):
    for J, options in (3, {"iterations": 1}), (1, {"detach_votes": True, "squash_output": False}):
        inputs = dynamic_inputs(J=J, T=types, extras=extras)
        check(backend, "dynamic_routing", inputs | options, passes=())
        assert not EVERY_PASS & set(backend.ran)


@AXES
@pytest.mark.parametrize("squash_over", ["vector", "element", "parents"])
@pytest.mark.parametrize("types", [6, 3, 1])
@pytest.mark.parametrize("backend", ["baseline", "cuda"], indirect=True)
def test_batch_mean(backend, over, squash_over, types):
    options = {"softmax_over": over, "squash_over": squash_over}
    check(backend, "batch_mean_routing", dynamic_inputs(T=types) | options, passes=())
    options |= {"detach_votes": True, "squash_eps": 0.1, "squash_output": types == 6}
    inputs = dynamic_inputs(T=types, extras=["bias"])
    check(backend, "batch_mean_routing", inputs | options, passes=())


@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    sizes=st.fixed_dictionaries(
        {
            "rows": st.lists(st.integers(1, 5), max_size=2).map(tuple),
            "I": st.integers(1, 11),
            "J": st.integers(1, 6),
            "K": st.integers(1, 10),
            "D": st.integers(2, 18),
            "given": st.booleans(),
            "extras": st.sets(st.sampled_from(EXTRAS)).map(sorted),
        }
    ),
    options=st.fixed_dictionaries(
        {
            "iterations": st.integers(1, 4),
            "softmax_over": st.sampled_from(["parents", "children"]),
            "agreement": st.sampled_from(["dot", "cosine"]),
        }
        | dict.fromkeys(
            ["detach_votes", "leaky", "accumulate", "squash_output", "return_couplings"],
            st.booleans(),
        )
    ),
)
def test_any_mixture(backend, seed, sizes, options):
    torch.manual_seed(seed)
    check(backend, "dynamic_routing", dynamic_inputs(**sizes) | options)


@pytest.mark.parametrize("way", ["stored votes", "child space", "child space in slices"])
@pytest.mark.parametrize("over", ["parents", "children"])
@pytest.mark.parametrize("one_matrix", [False, True])
@pytest.mark.parametrize("options", [{}, {"leaky": True}, {"accumulate": False}], ids=str)
@pytest.mark.parametrize("backend", ["avx2", "cuda"], indirect=True)
def test_shared_weights_take_each_way(backend, monkeypatch, way, over, one_matrix, options):
    inputs = dynamic_inputs((7, 2), 9, 3, 12, 11, T=1, extras=EXTRAS)
    inputs["mask"][3] = False
    inputs["logits"] = inputs["logits"][0]
    inputs["weight"] = inputs["weight"][:, : 1 if one_matrix else 3]
    monkeypatch.setattr(algebra, "_cpu_kernel_wins", lambda *_: False)  # as on a GPU
    if way != "stored votes":
        monkeypatch.setattr(algebra, "_FEW_VOTES", 0)
    if "slices" in way:
        monkeypatch.setattr(algebra, "_SLICE", 3 * inputs["u"][0].numel())
    inputs |= options | {"softmax_over": over, "return_couplings": True}
    check(backend, "dynamic_routing", inputs, passes=EVERY_PASS if way == "stored votes" else ())
    assert ("forward" in backend.ran) == (way == "stored votes")


@AXES
@pytest.mark.parametrize("types", [1, 3, 9])
@pytest.mark.parametrize("options", OPTIONS[:6], ids=str)
def test_one_vote_for_every_parent(backend, over, types, options):
    inputs = dynamic_inputs((11,), 9, 4, 3, 5, T=types, extras=EXTRAS)
    inputs["weight"] = inputs["weight"][:, :1]
    check(backend, "dynamic_routing", inputs | options | {"softmax_over": over})


@pytest.mark.parametrize(
    ("rows", "weight", "way"),
    [
        (512, (1, 8, 64, 64), algebra.route_in_child_space),
        (4, (1, 8, 64, 64), algebra.route_stored_votes),
        (1, (1, 8, 64, 64), None),
        (8, (1, 8, 64, 64), None),
        (10**6, (1, 8, 8, 8), None),
        (512, (1, 1, 64, 64), None),
    ],
)
def test_shared_weights_take_a_way_that_suits_their_size(rows, weight, way):
    options = Settings(DYNAMIC, [0, 0, 0])
    assert algebra.shortcut(torch.empty(weight), (rows, 50, 8), False, options) is way
