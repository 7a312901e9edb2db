"""Each layer computes what its function does, with every option passed on."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from capsule_ops import nn, reference

from .layers import randomised

F64 = {"dtype": torch.float64}
DYNAMIC = [
    {"iterations": 2}, {"softmax_over": "children"}, {"detach_votes": True}, {"leaky": True},
    {"agreement": "cosine"}, {"accumulate": False}, {"squash_offset": 0.5}, {"squash_eps": 0.1},
    {"squash_output": False},
]  # fmt: skip
EM = [
    {"iterations": 2}, {"inverse_temperature": (0.1, 0.2, 0.3)}, {"variance_floor": 0.1},
    {"eps": 0.1}, {"momentum": 0.3}, {"initial_coupling": 1.0},
]  # fmt: skip


def matrix_map(rows=4, size=4):
    return torch.randn(2, 5, 4, 2, rows, size, **F64), torch.rand(2, 5, 4, 2, **F64)


def assert_same_value_and_gradient(got, want, x):
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (got, want)))


@pytest.mark.parametrize("options", DYNAMIC, ids=str)
def test_dense_options(options):
    layer = randomised(nn.DenseCapsules(6, 4, 3, 5, **options, **F64))
    u = torch.randn(2, 7, 6, 4, **F64, requires_grad=True)
    want = reference.dynamic_routing(u, layer.weight, **options)
    assert_same_value_and_gradient(layer(u), want, u)


@pytest.mark.parametrize("options", DYNAMIC, ids=str)
def test_conv_options(options):
    layer = randomised(nn.ConvCapsules2d(2, 4, 3, 5, 2, **options, **F64))
    u = torch.randn(2, 2, 4, 3, 3, **F64, requires_grad=True)
    want = reference.dynamic_routing(layer.votes(u), **options).permute(0, 3, 4, 1, 2)
    assert_same_value_and_gradient(layer(u), want, u)


def test_call_options_and_learned_terms():
    dense = randomised(nn.DenseCapsules(6, 4, 3, 5, bias=True, learn_logits=True, **F64))
    conv = nn.ConvCapsules2d(6, 4, 3, 5, 1, bias=True, learn_logits=True, **F64)
    conv.load_state_dict(dense.state_dict() | {"weight": dense.weight[None, None]})
    u, logits = torch.randn(2, 6, 4, **F64), torch.randn(6, 3, **F64)
    call = {"mask": torch.arange(6) < 4, "activation": torch.rand(6, **F64)}
    call["return_couplings"] = True
    v, c = reference.dynamic_routing(
        u, dense.weight, bias=dense.bias, logits=dense.logits + logits, **call
    )
    assert_close(dense(u, logits=logits, **call), (v, c))
    on_map = conv(u[..., None, None], logits=logits, **call)
    assert_close(on_map, (v[..., None, None], c[:, None, None]))


def test_shared_weights_take_any_number_of_children():
    layer = randomised(nn.DenseCapsules(6, 4, 3, 5, in_types=2, **F64))
    u = torch.randn(2, 10, 4, **F64)
    assert_close(layer(u), reference.dynamic_routing(u, layer.weight.repeat(5, 1, 1, 1)))


def test_parents_that_share_a_matrix_are_told_apart_by_logits():
    layer, u = nn.DenseCapsules(6, 4, 3, 5, in_types=1, share_parents=True), torch.randn(2, 6, 4)
    assert layer.weight.shape == (1, 1, 4, 5)
    assert layer(u, logits=torch.randn(2, 6, 3)).shape == (2, 3, 5)
    with pytest.raises(ValueError, match="pass logits"):
        layer(u)
    with pytest.raises(ValueError, match=r"logits must have shape \[\.\.\., 3\]"):
        layer(u, logits=torch.randn(6, 4))
    v = nn.DenseCapsules(6, 4, 3, 5, share_parents=True, learn_logits=True)(u)
    assert not torch.allclose(v[:, 0], v[:, 1])


def test_batch_mean_options():
    options = {"iterations": 2, "softmax_over": "children", "squash_over": "element"}
    options |= {"detach_votes": True, "squash_eps": 0.1, "squash_output": False}
    layer = randomised(nn.BatchMeanCapsules(6, 4, 3, 5, bias=True, **options, **F64))
    u = torch.randn(2, 6, 4, **F64, requires_grad=True)
    want = reference.batch_mean_routing(u, layer.weight, bias=layer.bias, **options)
    assert_same_value_and_gradient(layer(u), want, u)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.data(), st.sampled_from([2, 3]), st.booleans(), st.booleans())
def test_conv_votes_are_one_convolution_for_each_pair(data, axes, transposed, share):
    I, K, J, D = data.draw(st.tuples(*[st.integers(1, 3)] * 4))
    kernel, stride, dilation = (data.draw(st.tuples(*[st.integers(1, 2)] * axes)) for _ in "ksd")
    window = {"stride": stride, "padding": data.draw(st.integers(0, 1)), "dilation": dilation}
    if transposed:
        window["output_padding"] = tuple(s - 1 for s in stride)
    build = getattr(nn, f"Conv{'Transpose' * transposed}Capsules{axes}d")
    convolve = getattr(F, f"conv{'_transpose' * transposed}{axes}d")
    layer = build(I, K, J, D, kernel, share_types=share, **window, **F64)
    u = torch.randn(2, I, K, *(4, 3, 5)[:axes], **F64)
    votes = layer.votes(u)
    for i, j in itertools.product(range(I), range(J)):
        weight = layer.weight[..., 0 if share else i, j, :, :]
        weight = weight.movedim((-2, -1), (0, 1) if transposed else (1, 0))
        assert_close(votes[..., i, j, :], convolve(u[:, i], weight, **window).movedim(1, -1))


@pytest.mark.parametrize("grid", [(7,), (5, 4), (3, 4, 5)])
def test_primary_capsules_order_children_by_position_then_type(grid):
    layer = nn.PrimaryCapsules(3, 2, 4, (2,) * len(grid), squash_offset=0.5, squash_eps=0.1)
    x = torch.randn(2, 3, *grid)
    flat, channels = layer(x), layer.conv(x).flatten(2)
    want = reference.squash(channels[:, 4:, 3], offset=0.5, eps=0.1)
    assert_close(flat[:, 3 * 2 + 1], want)  # position 3, type 1
    layer.flatten = False
    assert layer(x).shape == (2, 2, 4, *(n - 1 for n in grid))
    assert_close(nn.FlattenCapsules()(layer(x)), flat)


def test_primary_matrix_capsules():
    layer, x = nn.PrimaryMatrixCapsules(3, 2, 3, 2, 1, pose_shape=(2, 3)), torch.randn(2, 3, 5, 7)
    pose, activation = layer(x)
    assert pose.shape == (2, 3, 4, 2, 2, 3)
    assert_close(pose[:, 2, 1].flatten(1), layer.pose(x)[:, :, 2, 1])
    assert_close(activation[:, 2, 1], layer.activation(x)[:, :, 2, 1].sigmoid())


@pytest.mark.parametrize(
    "options", [*EM, {"stride": (2, 1)}, {"padding": (0, 1)}, {"compete": "window"}], ids=str
)
def test_conv_matrix_options(options):
    layer, x = randomised(nn.ConvMatrixCapsules(2, 3, 3, **options, **F64)), matrix_map()
    want = reference.em_routing_conv2d(*x, *layer.parameters(), **options, return_couplings=True)
    assert_close(layer(*x, return_couplings=True), want)
    assert_close(layer(x), want[:2])


@pytest.mark.parametrize("options", EM, ids=str)
def test_class_matrix_options(options):
    layer = randomised(nn.ClassMatrixCapsules(2, 3, coordinate_addition=False, **options, **F64))
    pose, activation = matrix_map()
    children = pose.flatten(1, 3), activation.flatten(1)
    want = reference.em_routing(*children, *layer.parameters(), **options, return_couplings=True)
    assert_close(layer(pose, activation, return_couplings=True), want)


@pytest.mark.parametrize("rows, columns, entries", [(4, 4, [3, 7]), (2, 3, [2, 5]), (1, 4, [0, 1])])
def test_coordinate_addition_places_the_only_active_child(rows, columns, entries):
    layer = nn.ClassMatrixCapsules(2, 1, pose_shape=(rows, 4), out_columns=columns, **F64)
    pose, activation = (torch.zeros_like(x) for x in matrix_map(rows))
    activation[:, 3, 1, 1] = 1
    want = torch.zeros(2, rows * columns, **F64)
    want[:, entries] = torch.tensor([3.5 / 5, 1.5 / 4], **F64)
    assert_close(layer(pose, activation)[0].flatten(1), want, rtol=0, atol=1e-6)
    own = torch.randn(5, 4, rows, columns, **F64)
    assert_close(layer(pose, activation, coordinates=own)[0][0, 0], own[3, 1], rtol=0, atol=1e-6)


def test_matrix_layers_refuse_what_is_not_a_capsule_map():
    layer, (pose, activation) = nn.ClassMatrixCapsules(2, 3, **F64), matrix_map()
    with pytest.raises(TypeError, match="a pose and an activation"):
        layer(pose)  # a batch of two would unpack like a pair
    with pytest.raises(ValueError, match=r"activation must have shape \[N, 5, 4, 2\]"):
        layer(pose, activation.transpose(1, 2))


def test_losses_squash_and_length():
    x, target = torch.rand(4, 3), torch.tensor([0, 2, 1, 1])
    options = {"positive": 0.8, "negative": 0.2, "down_weight": 0.3, "reduction": "none"}
    assert_close(nn.MarginLoss(**options)(x, target), reference.margin_loss(x, target, **options))
    spread = nn.SpreadLoss(0.4, reduction="sum")
    assert_close(spread(x, target), reference.spread_loss(x, target, 0.4, reduction="sum"))
    assert_close(spread(x, target, 0.0), reference.spread_loss(x, target, 0.0, reduction="sum"))
    assert_close(nn.Squash(0, offset=2, eps=0.1)(x), reference.squash(x, 0, offset=2, eps=0.1))
    assert nn.CapsuleLength()(torch.tensor([[3.0, 4.0]])).tolist() == [5.0]
