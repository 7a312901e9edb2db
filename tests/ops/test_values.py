"""Inputs that broke other capsule code, with their right results."""

import math

import pytest
import torch
from torch.testing import assert_close

import capsule_ops
from capsule_ops import dynamic_routing

from .contract import check, conv_inputs, derivatives, dynamic_inputs, em_inputs

U = [[[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [2, 0]]]]
V3 = [[[0.691410, 0.060286], [0.751359, 0]]]


@pytest.fixture(params=["fused", "reference"])
def ops(request, backend):
    if request.param == "fused":
        return capsule_ops
    if backend.name != "baseline":
        pytest.skip("the reference needs one back end only")
    return capsule_ops.reference


def near(got, want, atol=2e-6):
    assert_close(got.detach().cpu().double(), torch.tensor(want).double(), atol=atol, rtol=0)


def all_finite(found):
    assert [name for name, x in found.items() if not x.isfinite().all()] == []


def test_axes(backend, ops):
    u = backend.tensor(U)
    near(ops.dynamic_routing(u), V3)
    near(ops.dynamic_routing(u, softmax_over="children"), [[[0.359439, 0.126180], [0.666829, 0]]])


def test_no_state_and_no_batch_mates(backend, ops):
    u, logits = backend.tensor(U), backend.tensor(torch.zeros(3, 2))
    for _ in range(2):
        near(ops.dynamic_routing(u, logits=logits), V3)
        near(ops.dynamic_routing(torch.cat([u.flip(1) * 9, u, -u]))[1:2], V3)
    assert u.tolist() == U
    assert not logits.any()


@pytest.mark.parametrize("over", ["parents", "children"])
def test_padding(backend, ops, over):
    u = backend.tensor(U)
    padded = torch.cat([u, torch.full_like(u[:, :2], math.nan)], 1).requires_grad_()
    mask = backend.tensor([[1, 1, 1, 0, 0]], torch.bool)
    got = ops.dynamic_routing(padded, mask=mask, softmax_over=over)
    assert_close(got, ops.dynamic_routing(u, softmax_over=over))
    got.sum().backward()
    assert padded.grad.isfinite().all() and not padded.grad[:, 3:].any()
    bias, nothing = backend.tensor([[3, 4], [0, 0]]), torch.zeros_like(mask)
    near(ops.dynamic_routing(padded, mask=nothing, softmax_over=over), [[[0, 0], [0, 0]]])
    got = ops.dynamic_routing(padded, mask=nothing, softmax_over=over, bias=bias)
    near(got, [[[15 / 26, 20 / 26], [0, 0]]])


@pytest.mark.parametrize("types", [53, 1])
def test_masked_nan_never_reaches_the_weights(backend, ops, types):
    inputs = dynamic_inputs(I=53, T=types, extras=["mask", "activation", "logits"])
    for name in "u", "activation", "logits":
        inputs[name][~inputs["mask"]] = math.nan
    all_finite(derivatives(ops.dynamic_routing, backend.move(inputs)))


@pytest.mark.parametrize("held", [1e6, -3e38, math.inf])
@pytest.mark.parametrize("types", [53, 1])
def test_what_a_masked_child_holds_changes_nothing(backend, held, types):
    """Children of ordinary sizes are not cleared, but only given couplings of 0."""
    inputs = dynamic_inputs(I=53, T=types, extras=["mask"]) | {"softmax_over": "children"}
    masked = ~inputs["mask"]
    inputs["u"][masked] = 0
    want = derivatives(dynamic_routing, backend.move(inputs))
    inputs["u"][masked] = held
    got = derivatives(dynamic_routing, backend.move(inputs))
    assert_close(got, want, atol=0, rtol=0)
    assert not got["d u"][masked].any()


@pytest.mark.parametrize("step", [0.1, 3.9, 4.1, 200, -200])
def test_scores_that_climb_along_the_children(backend, step):
    inputs = dynamic_inputs((9,), I=37) | {"softmax_over": "children", "return_couplings": True}
    inputs["logits"] = torch.arange(37.0)[:, None] * step * torch.tensor([1, 0.25, 0])
    check(backend, "dynamic_routing", inputs)


@pytest.mark.parametrize("scale", [1e5, 1e7, 1e14, 1e20, 1e30])
def test_cosine_agreement_ignores_scale(backend, ops, scale):
    def couplings_and_slope(factor):
        u = (votes * factor).requires_grad_()
        couplings = ops.dynamic_routing(u, agreement="cosine", return_couplings=True)[1]
        return couplings, torch.autograd.grad(couplings[..., 0].sum(), u)[0] * factor

    votes = backend.tensor(dynamic_inputs(given=True)["u"])
    assert_close(couplings_and_slope(scale), couplings_and_slope(1), atol=1e-4, rtol=1e-3)


def test_removed_parent(backend, ops):
    got = ops.dynamic_routing(backend.tensor(U), logits=backend.tensor([0, -math.inf]))
    near(got, [[[0.745356, 0.372678], [0, 0]]])


@pytest.mark.parametrize(
    ("detach", "gradient", "penalty", "penalty_gradient"),
    [
        (False, [0.212392, 0.316089], 0.008281, [0.076083, 0.028714]),
        (True, [0.200951, 0.333083], 0.080769, [0.100149, 0.068090]),
    ],
)
def test_gradient_penalty(backend, ops, detach, gradient, penalty, penalty_gradient):
    u = backend.tensor(U).requires_grad_()
    total = ops.dynamic_routing(u, detach_votes=detach).sum()
    (first,) = torch.autograd.grad(total, u, create_graph=True)
    near(first[0, 0, 0], gradient)
    near(loss := (first.norm() - 1) ** 2, penalty)
    near(torch.autograd.grad(loss, u)[0][0, 0, 0], penalty_gradient)


def test_second_derivative_of_squash(backend, ops):
    w, x = backend.tensor(1).requires_grad_(), backend.tensor([3, 4]).requires_grad_()
    (first,) = torch.autograd.grad(ops.squash(w * x).sum(), x, create_graph=True)
    near(torch.autograd.grad((first.norm() - 1) ** 2, w)[0], 0.029687)


@pytest.mark.parametrize(
    ("options", "slope"),
    [({}, 0), ({"offset": 0}, 0), ({"eps": 0.25}, 0), ({"offset": 0, "eps": 0.25}, 2)],
)
def test_squash_of_zero(backend, ops, options, slope):
    x = backend.tensor([0, 0]).requires_grad_()
    near(y := ops.squash(x, **options), [0, 0])
    near(first := torch.autograd.grad(y.sum(), x, create_graph=True)[0], [slope, slope])
    near(torch.autograd.grad(first.sum(), x)[0], [0, 0])


@pytest.mark.parametrize("agreement", ["dot", "cosine"])
@pytest.mark.parametrize("scale", [0, 1e-30])
def test_routing_of_zeros(backend, ops, agreement, scale):
    inputs = dynamic_inputs() | {"agreement": agreement}
    inputs["u"] *= scale
    found = derivatives(ops.dynamic_routing, backend.move(inputs))
    all_finite(found)
    assert not found["output 0"].any()


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float16, 100), (torch.float32, 1e19), (torch.float32, 3e37)]
)
def test_range(backend, ops, dtype, scale):
    x = backend.tensor([3 * scale, 4 * scale], dtype)
    near(ops.squash(x), [0.6, 0.8], 1e-3)
    near(ops.dynamic_routing(x.view(1, 1, 2)), [[0.6, 0.8]], 1e-3)


def test_accumulation(backend, ops):
    votes = backend.tensor(torch.full((1152, 1, 1), 0.1), torch.bfloat16)
    near(ops.dynamic_routing(votes, squash_output=False), [[115.3]], 0.5)


def em(backend, ops, votes, activation=None, **options):
    """votes [I, J], each of one entry"""
    votes = backend.tensor(votes)[..., None, None]
    zeros = votes.new_zeros(votes.shape[1])
    activation = torch.ones_like(votes[:, 0, 0, 0]) if activation is None else activation
    return ops.em_routing(votes, activation, None, zeros, zeros, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["em_routing", "em_routing_conv2d"])
def test_em_with_dead_children(backend, ops, dtype, name):
    inputs = em_inputs() if name == "em_routing" else conv_inputs(N=1)
    inputs |= {"activation": inputs["activation"] * 0, "variance_floor": 5e-4}
    all_finite(derivatives(getattr(ops, name), backend.move(inputs, dtype)))


def test_em_derivatives_at_dead_children_are_right(backend):
    inputs = em_inputs(I=9) | {"eps": 0.1}
    inputs["activation"][0] = inputs["activation"][1, :5] = 0
    check(backend, "em_routing", inputs)


@pytest.mark.parametrize("beta_a", [-1e6, 1e6])
def test_em_with_a_parent_that_nothing_chooses(backend, ops, beta_a):
    inputs = em_inputs()
    inputs["beta_a"][0] = beta_a
    all_finite(derivatives(ops.em_routing, backend.move(inputs)))


def test_em_with_identical_votes(backend, ops):
    inputs = em_inputs(given=True) | {"variance_floor": 1e-9}
    inputs["pose"] = torch.full_like(inputs["pose"], 0.7)
    all_finite(derivatives(ops.em_routing, backend.move(inputs)))


@pytest.mark.parametrize("name", ["em_routing", "em_routing_conv2d"])
@pytest.mark.parametrize("score", [88.3, 88.7, 89.1, 150, 266.2])
def test_em_scores_past_the_range_of_exp(backend, name, score):
    """Five children leave a tile with spare places, whose zero votes score as high as these."""
    sizes = {"J": 2, "P": 4, "K": 4, "D": 4}
    inputs = em_inputs(I=5, **sizes) if name == "em_routing" else conv_inputs(T=5, **sizes)
    inputs |= {"inverse_temperature": 0, "variance_floor": math.exp(-(score + math.log(2)) / 8)}
    inputs["pose"] *= 0
    inputs = backend.move(inputs)
    results = getattr(capsule_ops, name)(**inputs)
    gradients = torch.autograd.grad(sum(y.sum() for y in results), inputs["pose"])
    assert all(x.isfinite().all() for x in (*results, *gradients))


def test_em_with_a_distant_child(backend, ops):
    votes, activation = [[0, 0], [0, 0], [1e3, 1e3]], backend.tensor([1, 1, 0])
    *parents, couplings = em(
        backend, ops, votes, activation, variance_floor=1e-9, return_couplings=True
    )
    assert all(x.isfinite().all() for x in parents)
    near(couplings, [[0.5, 0.5]] * 3)


@pytest.mark.parametrize("copies", [1, 40])
def test_em_cancellation(backend, ops, copies):
    votes = [[1000], [1000.1], [999.9]] * copies
    _, activation = em(backend, ops, votes, inverse_temperature=0.1 / copies)
    near(activation, [1 / (1 + math.exp(0.15 * math.log(0.00666 + 5e-4)))], 1e-4)


def test_em_when_the_mass_arrives_late_and_far_away(backend):
    inputs = em_inputs(rows=(2,), I=48, J=1, given=True) | {"variance_floor": 1e-9, "iterations": 1}
    inputs["activation"][:, :9] = 1e-12
    inputs["pose"][:, 9:] = inputs["pose"][:, 9:] * 0.01 + 30
    check(backend, "em_routing", inputs)


def test_em_windows(backend, ops):
    inputs = backend.move(conv_inputs(N=1, H=5, W=5, T=1, J=2, kernel=(3, 3)))
    couplings = ops.em_routing_conv2d(**inputs, iterations=1, return_couplings=True)[2]
    near(couplings[0, 1, 1, 1, 1], [[1 / 18, 1 / 18]])
    near(couplings[0, 0, 0, 0, 0], [[1 / 2, 1 / 2]])
    sum(x.sum() for x in ops.em_routing_conv2d(**inputs, stride=3)).backward()
    for gradient in inputs["pose"].grad, inputs["activation"].grad:
        assert gradient[0, :3, :3].all()
        assert not gradient[0, 3:].any() and not gradient[0, :, 3:].any()


@pytest.mark.parametrize(
    ("name", "make", "children"),
    [
        ("dynamic_routing", dynamic_inputs, "u"),
        ("dynamic_routing", lambda: dynamic_inputs() | {"softmax_over": "children"}, "u"),
        ("em_routing", em_inputs, "pose"),
        ("em_routing", em_inputs, "activation"),
        ("em_routing_conv2d", lambda: conv_inputs(H=2, W=4), "pose"),
        ("squash", lambda: {"x": torch.randn(3, 4)}, "x"),
    ],
)
def test_nan_spreads_through_its_row_alone(backend, ops, name, make, children):
    inputs = backend.move(make())
    clean = derivatives(getattr(ops, name), inputs)
    inputs[children].detach()[1].view(-1)[1] = math.nan
    found = derivatives(getattr(ops, name), inputs)
    for key in [key for key in found if key.startswith("output")] + [f"d {children}"]:
        assert found[key][1].isnan().all(), key
        assert torch.equal(found[key][0], clean[key][0]), key


def test_nan_beside_zeros(backend):
    assert capsule_ops.squash(backend.tensor([math.nan, 0])).isnan().all()
    assert dynamic_routing(backend.tensor([[[0, math.nan]]])).isnan().all()
