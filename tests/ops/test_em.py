import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from .contract import check, conv_inputs, em_inputs

COMPETE = pytest.mark.parametrize("compete", ["all", "window"])
OPTIONS = [
    {},
    {"iterations": 1},
    {"iterations": 2, "inverse_temperature": [0.1, 0.3]},
    {"iterations": 5},
    {"inverse_temperature": None, "variance_floor": 5e-4},
    {"momentum": 0.2, "eps": 0.1},
    {"eps": 0.0},
    {"initial_coupling": 1.0},
    {"return_couplings": True},
    {"return_couplings": True, "iterations": 1},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(backend, options):
    check(backend, "em_routing", em_inputs() | options)


@COMPETE
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_conv_options(backend, compete, options):
    check(backend, "em_routing_conv2d", conv_inputs(N=1) | options | {"compete": compete})


@pytest.mark.parametrize(
    "sizes",
    [
        {"rows": (11,), "I": 39, "J": 9, "P": 4, "K": 4, "D": 4},  # tuned, split and threaded
        {"rows": (3,), "I": 40, "J": 5, "P": 4, "K": 4, "D": 4, "T": 5},
        {"rows": (2,), "I": 5, "J": 35, "P": 4, "K": 4, "D": 4, "T": 1},
        {"rows": (10,), "I": 37, "J": 4, "P": 3, "K": 5, "D": 7},
        {"P": 1, "K": 8, "D": 9},
        {"given": True, "P": 3, "D": 3},
        {"rows": ()},
        {"rows": (2, 1, 2, 2)},
        {"I": 1},
        {"J": 1, "P": 1, "K": 1, "D": 1},
    ],
    ids=str,
)
def test_sizes(backend, sizes):
    check(backend, "em_routing", em_inputs(**sizes))


@COMPETE
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"H": 5, "T": 5, "J": 6, "P": 4, "K": 4, "D": 4, "kernel": (3, 3)}, {"stride": 2}),
        ({}, {"padding": 1, "return_couplings": True}),
        ({}, {"stride": (1, 2), "padding": (2, 0)}),
        ({"kernel": (1, 1)}, {"stride": 2, "padding": 1}),
        ({"kernel": (2, 2), "H": 7}, {"stride": (3, 1)}),
        ({"kernel": (4, 5)}, {}),
    ],
    ids=str,
)
def test_windows(backend, compete, sizes, options):
    check(backend, "em_routing_conv2d", conv_inputs(**sizes) | options | {"compete": compete})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(backend, dtype):
    check(backend, "em_routing", em_inputs() | {"beta_u": torch.randn(3, 4)}, dtype)
    check(backend, "em_routing_conv2d", conv_inputs(N=1), dtype)


@pytest.mark.parametrize("given_votes", [False, True])
@pytest.mark.parametrize("learned", [False, True])
def test_coordinates(backend, given_votes, learned):
    inputs = em_inputs(P=4, K=4, D=4, T=2, given=given_votes)
    inputs["coordinates"] = torch.randn(6, 4, 4) * 0.3
    check(backend, "em_routing", inputs, constant=() if learned else ["coordinates"])


@settings(max_examples=15)
@given(
    seed=st.integers(0, 999),
    sizes=st.fixed_dictionaries(
        dict.fromkeys("NTJPKD", st.integers(1, 3))
        | dict.fromkeys("HW", st.integers(3, 5))
        | {"kernel": st.tuples(st.integers(1, 3), st.integers(1, 3))}
    ),
    options=st.fixed_dictionaries(
        {
            "iterations": st.integers(1, 4),
            "stride": st.tuples(st.integers(1, 3), st.integers(1, 3)),
            "padding": st.tuples(st.integers(0, 1), st.integers(0, 1)),
            "compete": st.sampled_from(["all", "window"]),
            "momentum": st.sampled_from([0.0, 0.1]),
            "initial_coupling": st.sampled_from([None, 0.5]),
            "return_couplings": st.booleans(),
        }
    ),
)
def test_any_mixture(backend, seed, sizes, options):
    torch.manual_seed(seed)
    check(backend, "em_routing_conv2d", conv_inputs(**sizes) | options, torch.float64)
