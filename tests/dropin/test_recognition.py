"""Layers that must be recognised, and must then give the original's outputs and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import capsule_ops

from . import layers
from .em_layers import Packed, Planes
from .layers import BatchMean, Dense, variant
from .support import assert_same, enliven, swapped

U = (12, 4)


def plain(self, x):
    return Dense.forward(self, x)


def wrapped(before=lambda x: x, after=lambda v: v, **options):
    return variant(forward=lambda self, x: after(plain(self, before(x))))(**options)


def with_bias(shape, **members):
    layer = variant(**members)()
    layer.bias = layers.parameter(*shape)
    return layer


def with_logits(self):
    Dense.__init__(self, axes="kd", over=1)
    self.register_buffer("b", torch.randn(1, 5, 12))


def by_hand(self, b):
    odds = (b - b.max(2, keepdim=True)[0]).exp()
    return odds / odds.sum(2, keepdim=True)


def in_place(self, votes):
    b = torch.FloatTensor(*votes.shape[:3]).zero_()
    for _ in range(2):
        v = layers.squash((b.softmax(2)[..., None] * votes).sum(1))
        b.data.add_(self.agree(votes, v).data.float())
    return layers.squash((b.softmax(2)[..., None] * votes).sum(1)), None


def per_parent(self, x):
    votes = self.votes(x)
    return torch.cat([self.route(votes[:, :, j : j + 1])[0] for j in range(5)], 1)


# name: (the layer, the shape of one sample, what its direct call must hold)
CASES = {
    "paper": (Dense, U, "dynamic_routing(x, self.W, iterations=3)"),
    "parents first": (layers.ParentsFirst, U, "softmax_over='children'"),
    "detached": (lambda: Dense(axes="jidk", detach=True, form="eps on norm"), U, "detach_votes"),
    "singleton axes": (lambda: Dense(axes="jidk", shape=(1, 5, 12, 6, 4, 1)), U, "self.W"),
    "flat weight": (lambda: Dense(axes="kijd", shape=(4, 360)), U, "self.W"),
    "square": (lambda: Dense((12, 5, 6, 6), "ijdk"), (12, 6), "permute(0, 1, 3, 2)"),
    "all sizes equal": (lambda: Dense((4, 4, 4, 4), "jidk"), (4, 4), "permute(1, 0, 3, 2)"),
    "learned logits": (layers.Delegating, U, "logits=self.routing_module.b, iterations=4"),
    "given votes": (layers.Agreement, (12, 5, 6), "(x, None, logits=self.b"),
    "bias": (layers.Biased, U, "bias=self.bias"),
    "a bias a parent": (
        lambda: with_bias((5, 1), activate=lambda self, s, last: layers.squash(s + self.bias)),
        U,
        "bias=self.bias.reshape(5, 1).expand(5, 6)",
    ),
    "bias on the votes": (
        lambda: with_bias((5, 6), votes=lambda self, x: Dense.votes(self, x) + self.bias),
        U,
        "self.bias",
    ),
    "couplings": (layers.WithCouplings, U, "self.W"),
    "unsquashed": (lambda: layers.UnsquashedWithCouplings(axes="jdk"), U, "squash_output=False"),
    "text": (
        lambda: Dense(axes="kjd", shape=(1, 4, 30), rounds=5, form="unit", replace=True),
        U,
        "squash_eps=1e-07",
    ),
    "leaky": (lambda: layers.Leaky(form="half"), U, "leaky=True"),
    "one iteration": (lambda: Dense(rounds=1), U, "iterations=1"),
    "nine iterations": (lambda: Dense(rounds=9), U, "iterations=9"),
    "one parent": (lambda: Dense((12, 1, 4, 6), over=1), U, "softmax_over='children'"),
    "mean, element": (BatchMean, U, "squash_over='element'"),
    "mean, vector": (lambda: BatchMean(over=2, norm=3, children_last=True), (4, 12), "batch_mean"),
    "mean, parents": (lambda: BatchMean(norm=2, children_last=True), (4, 12), "over='parents'"),
    "mean, eps": (lambda: BatchMean(form="eps in root"), U, "squash_eps=1e-08"),
    "mean, eps on square": (lambda: BatchMean(norm=3, form="eps on square"), U, "batch_mean"),
    "linear a parent": (layers.Linears, U, "torch.stack"),
    "linear a child": (lambda: layers.Linears("child"), U, "torch.stack"),
    "linears with biases": (lambda: layers.Linears(bias=True), U, "F.pad"),
    "parameter list": (layers.Listed, U, "torch.stack"),
    "map, types first": (lambda: layers.FromMap((0, 1, 3, 2)), (12, 2, 3), "self.W"),
    "map, positions first": (lambda: layers.FromMap((0, 3, 1, 2)), (12, 2, 3), "self.W"),
    "map, shared": (lambda: layers.FromMap((0, 1, 3, 2), shared=True), (12, 2, 3), "self.W"),
    "map, merely viewed": (lambda: wrapped(lambda x: x.view(-1, *U)), (8, 2, 3), "self.W"),
    "windows": (layers.Windows, (8, 5, 5), "F.unfold"),
    "convolved votes": (layers.ConvolvedVotes, (3, 4, 4, 4), "agreement='cosine'"),
    "normalised votes": (layers.NormalisedVotes, (3, 4, 4, 4), "self.conv("),
    "softmax across positions": (layers.AcrossPositions, (3, 4, 2, 2), ".repeat(4, 1)"),
    "makes its children": (layers.WithPrimary, (3, 6), "squash(self.primary(x)"),
    "returns its votes": (
        variant(forward=lambda self, x: (plain(self, x), self.votes(x).transpose(1, 2))),
        U,
        "self.W",
    ),
    "votes by conv1d": (
        lambda: variant(votes=lambda self, x: F.conv1d(x.mT, self.W).mT.unflatten(2, (5, 6)))(
            axes="jdk", shape=(30, 4, 1)
        ),
        U,
        "self.W",
    ),
    "every step": (
        lambda: variant(
            forward=lambda self, x: plain(self, x.flatten(0, 1)).unflatten(0, x.shape[:2])
        )(),
        (7, *U),
        "self.W",
    ),
    "squashed input": (lambda: wrapped(layers.squash), U, "squash(x)"),
    "lengths": (lambda: wrapped(after=lambda v: v.norm(dim=-1)), U, "self.W"),
    "safe lengths": (lambda: wrapped(after=lambda v: ((v * v).sum(2) + 1e-7).sqrt()), U, "self.W"),
    "flat output": (lambda: wrapped(after=lambda v: v.mT.flatten(1)), U, "self.W"),
    "dict output": (
        lambda: wrapped(after=lambda v: {"p": v.norm(dim=2), "v": [v, None]}),
        U,
        "self.W",
    ),
    "one matrix, stored logits": (
        variant(
            __init__=with_logits,
            votes=lambda self, x: (x @ self.W)[:, :, None],
            start=lambda self, votes: self.b.mT,
        ),
        U,
        "logits=self.b",
    ),
    "softmax by hand": (variant(share=by_hand), U, "iterations=3"),
    "logits updated in place": (variant(route=in_place), U, "detach_votes=True"),
    "a loop over parents": (lambda: variant(forward=per_parent)(over=1), U, "iterations=3"),
}


@pytest.mark.parametrize("name", CASES)
def test_dynamic_layer(name):
    make, shape, expected = CASES[name]
    model = nn.Sequential(make())
    original, report = swapped(model, torch.randn(4, *shape))
    assert list(report.replaced) == ["0"] and not report.skipped
    assert expected in report.replaced["0"].call
    original.load_state_dict(enliven(model).state_dict())
    assert_same(model, original, torch.randn(7, *shape))
    torch.testing.assert_close(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("form", layers.SQUASHES)
def test_epsilons_are_kept_where_an_untrained_layer_shows_them(form):
    layer, x = Dense(form=form), 0.03 * torch.randn(4, *U)
    original, _ = swapped(layer, x)
    assert_same(layer, original, x, tolerance=1e-4)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    sizes=st.tuples(st.integers(2, 9), st.integers(2, 5), st.integers(1, 5), st.integers(2, 5)),
    axes=st.permutations("ijkd").map("".join),
    returned=st.permutations(range(3)),
    rounds=st.integers(2, 5),
    over=st.sampled_from([1, 2]),
    detach=st.booleans(),
)
def test_any_layout(sizes, axes, returned, **options):
    torch.manual_seed(0)
    layer = enliven(wrapped(after=lambda v: v.permute(returned), sizes=sizes, axes=axes, **options))
    original, _ = swapped(layer, torch.randn(3, sizes[0], sizes[2]))
    assert_same(layer, original, torch.randn(5, sizes[0], sizes[2]))


class Attending(Dense):
    def forward(self, x, mask):
        votes, b = self.votes(x), torch.zeros(len(x), 12, 5)
        for _ in range(3):
            c = b.masked_fill(mask[..., None] == 0, -math.inf).softmax(1)
            v = layers.squash((c[..., None] * votes).sum(1))
            b = b + self.agree(votes, v)
        return v


class Guarded(Dense):
    """A padded child has no parent left, so its softmax gives NaN."""

    def forward(self, x, mask):
        votes, b = self.votes(x), torch.zeros(len(x), 12, 5)
        for _ in range(3):
            c = b.masked_fill(mask[..., None] == 0, -math.inf).softmax(2).nan_to_num()
            v = layers.squash((c[..., None] * votes).sum(1), form="eps in root")
            b = b + self.agree(votes, v)
        return v


MASKED = {
    "NaN replaced": lambda: Guarded((12, 5, 6, 6)),
    "after the softmax": layers.Interests,
    "shared matrix": lambda: layers.Interests(axes="jdk", shape=(30, 6)),
    "a factor": lambda: variant(
        forward=lambda self, x, m: self.route(self.votes(x), m[..., None])[0]
    )((12, 5, 6, 6)),
    "on the input": lambda: variant(forward=lambda self, x, m: plain(self, x * m[..., None]))(
        (12, 5, 6, 6), over=1
    ),
    "marks padding": lambda: variant(
        forward=lambda self, x, m: self.route(self.votes(x), ~m.bool()[..., None])[0]
    )((12, 5, 6, 6)),
    "before the softmax": lambda: Attending((12, 5, 6, 6)),
}


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32])
@pytest.mark.parametrize("name", MASKED)
def test_masks(name, dtype):
    layer = enliven(MASKED[name]())
    original, _ = swapped(layer, torch.randn(4, 12, 6), torch.ones(4, 12, dtype=dtype))
    assert_same(layer, original, torch.randn(6, 12, 6), (torch.rand(6, 12) < 0.6).to(dtype))


def test_logits_given_by_the_caller():
    class Given(nn.Module):
        def forward(self, votes, b):
            for _ in range(3):
                v = layers.squash((b.softmax(2) * votes).sum(1))
                b = b + (votes * v[:, None]).sum(-1, keepdim=True)
            return v

    layer = Given()
    original, _ = swapped(layer, torch.randn(4, 12, 5, 6), torch.zeros(4, 12, 5, 1))
    assert_same(layer, original, torch.randn(3, 12, 5, 6), torch.randn(3, 12, 5, 1))


def test_a_submodule_that_routes_is_swapped_itself():
    layer = variant(forward=lambda self, x: plain(self, self.below(x)))((5, 3, 6, 2))
    layer.below = Dense()
    assert list(swapped(layer, torch.randn(4, *U))[1].replaced) == ["below"]


def test_batch_on_the_second_axis():
    layer = enliven(wrapped(lambda x: x.transpose(0, 1), axes="jkd"))
    original, _ = swapped(layer, torch.randn(12, 4, 4))
    assert_same(layer, original, torch.randn(12, 7, 4))


def packed(rows, side):
    return [torch.cat([torch.randn(rows, side, side, 64), torch.rand(rows, side, side, 4)], 3)]


def planes(rows, side):
    return [torch.rand(rows, 4, side, side), torch.randn(rows, 64, side, side)]


EM_CASES = {
    "packed": (Packed, packed, 5),
    "packed, other settings": (lambda: Packed(stride=1, rounds=2, temperature=0.05), packed, 4),
    "packed, windows mixed up": (variant(Packed, mixes_windows=True), packed, 5),
    "packed classes": (lambda: Packed(kernel=1, classes=True), packed, 4),
    "planes": (Planes, planes, 4),
    "planes, padded": (lambda: Planes(stride=2, padding=1), planes, 5),
    "planes classes": (lambda: Planes(kernel=4), planes, 4),
}


@pytest.mark.parametrize("name", EM_CASES)
def test_em_layer(name):
    make, inputs, side = EM_CASES[name]
    layer = enliven(make()).double()
    original, report = swapped(layer, *(x.double() for x in inputs(2, side)))
    assert "em_routing" in report.replaced[""].call
    assert_same(layer, original, *(x.double() for x in inputs(3, side)), tolerance=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        *("learned logits", "bias on the votes", "text", "mean, parents", "windows"),
        *("convolved votes", "softmax across positions", "makes its children"),
    ],
)
def test_the_reported_call_runs_and_gives_the_same_numbers(name):
    make, shape, _ = CASES[name]
    layer, x = enliven(make()), torch.randn(3, *shape)
    original, report = swapped(layer, x)
    scope = {"capsule_ops": capsule_ops, "torch": torch, "F": F, "self": layer, "x": x, "N": 3}
    direct = eval(report.replaced[""].call, scope)
    expected = original(x).flatten().sort().values
    torch.testing.assert_close(direct.flatten().sort().values, expected, rtol=0, atol=1e-4)
