"""Near misses: each must keep its own code, with a reason that names the cause."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from capsule_ops import accelerate

from .em_layers import Packed
from .layers import ConvolvedVotes, Dense, squash, variant

OUTSIDE = torch.zeros(5)
UNKNOWN = "no known routing rule"


def small(**members):
    return variant(**members)((6, 3, 2, 4))


def sharing(rule):
    return small(share=lambda self, b: rule(b))


def voting(change):
    return small(votes=lambda self, x: change(self, Dense.votes(self, x)))


def around(act):
    """`act(self, x, v)` makes the result from the plain layer's."""
    return small(forward=lambda self, x: act(self, x, Dense.forward(self, x)))


def learning(self, x, v):
    self.W.data.mul_(0.999)
    return v


def counting(self, x, v):
    self.calls = getattr(self, "calls", 0) + 1
    return v


def logging(self, x, v):
    self.history.append(1)
    return v


def caching(self, x, v):
    self._cache["last"] = v
    return v


def keeping_a_sum(self, votes):
    self.total = votes.sum(1)
    return votes


def overwriting(self, x, v):
    x.data.zero_()
    return v


def watching(self, votes):
    if votes.requires_grad:
        votes.register_hook(lambda g: g.clamp(-1e6, 1e6))
    return votes


def warm_start(self, x):
    votes = self.votes(x)
    self.start = lambda _: self.b.expand(len(x), -1, -1)
    v, c = self.route(votes)
    self.b = c.detach().mean(0)
    return v


def with_attributes(layer, **attributes):
    vars(layer).update(attributes)
    return layer


def capped(b):
    return -torch.stack([-b, torch.full_like(b, -1e3)]).max(0).values


CASES = {
    "temperature": (lambda: sharing(lambda b: (b * 1.02).softmax(2)), UNKNOWN),
    "temperature, barely": (lambda: sharing(lambda b: (b * 1.001).softmax(2)), "an output differs"),
    "softmax over the batch": (lambda: sharing(lambda b: b.softmax(0)), UNKNOWN),
    "sigmoid": (lambda: sharing(torch.sigmoid), "no softmax"),
    "scaled output": (lambda: around(lambda s, x, v: v * 1.002), "an output differs"),
    "another gradient": (lambda: around(lambda s, x, v: 2 * v - v.detach()), "gradient"),
    "no gradient to the input": (
        lambda: small(votes=lambda s, x: Dense.votes(s, x.detach())),
        "gives x a gradient",
    ),
    "second output": (lambda: around(lambda s, x, v: (v, v.sum(1))), "an output differs"),
    "tanh": (lambda: small(activate=lambda s, x, last: squash(x).tanh()), "applies tanh"),
    "dropout": (lambda: voting(lambda s, V: F.dropout(V, 1e-9, s.training)), "random"),
    "noise": (lambda: voting(lambda s, V: V + 1e-12 * torch.randn_like(V)), "random"),
    "python noise": (lambda: voting(lambda s, V: V * (random.random() > 1e-9)), "random"),
    "numpy noise": (lambda: voting(lambda s, V: V * float(np.random.rand() > 1e-9)), "random"),
    "far clamp": (lambda: sharing(lambda b: b.clamp(-1e4, 1e4).softmax(2)), "applies clamp"),
    "shifted floor": (lambda: sharing(lambda b: (b + 1e4).clamp(min=0).softmax(2)), "clamp"),
    "clamp by maximum": (lambda: sharing(lambda b: capped(b).softmax(2)), "applies max"),
    "rounding": (lambda: voting(lambda s, V: V - (V / 1e6).long()), "rounds"),
    "far threshold": (lambda: voting(lambda s, V: V.masked_fill(V > 1e6, 0)), "applies gt"),
    "branch": (lambda: voting(lambda s, V: V / 2 if V.sum().item() > 1e9 else V), "in Python"),
    "branch in numpy": (
        lambda: voting(lambda s, V: V / 2 if V.detach().numpy().max() > 1e9 else V),
        "in Python",
    ),
    "large batches": (lambda: voting(lambda s, V: V / 2 if len(V) > 500 else V), "batch size"),
    "far clamp in large batches": (
        lambda: voting(lambda s, V: V.clamp(max=1e6) if len(V) > 4 else V),
        "it applies clamp",
    ),
    "cleans its votes": (lambda: voting(lambda s, V: V.nan_to_num()), "applies nan_to_num"),
    "large floor": (
        lambda: sharing(lambda b: torch.max(b.softmax(2), torch.tensor(1e-5))),
        "applies maximum",
    ),
    "the example's batch": (lambda: voting(lambda s, V: V / 2 if len(V) == 8 else V), "size 8"),
    "training mode": (lambda: voting(lambda s, V: V * (1 + s.training)), "training mode"),
    "no_grad": (lambda: voting(lambda s, V: V * (1 + torch.is_grad_enabled())), "known rule"),
    "outside tensor": (lambda: sharing(lambda b: (b + OUTSIDE[:3]).softmax(2)), "no argument"),
    "array": (
        lambda: with_attributes(
            small(share=lambda s, b: (b + torch.from_numpy(s.prior)).softmax(2)),
            prior=np.zeros(3, np.float32),
        ),
        "array prior",
    ),
    "updates its weights": (lambda: around(learning), "changes self.W"),
    "overwrites its input": (lambda: around(overwriting), "changes x"),
    "counts calls": (lambda: around(counting), "calls"),
    "keeps a log": (lambda: with_attributes(around(logging), history=[]), "changes history"),
    "fills a cache": (lambda: with_attributes(around(caching), _cache={}), "changes _cache"),
    "keeps a sum": (lambda: voting(keeping_a_sum), "total"),
    "gradient hook": (lambda: voting(watching), "watches the gradient"),
    "warm start": (
        lambda: with_attributes(small(forward=warm_start), b=torch.zeros(6, 3)),
        "changes self.b",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_near_miss(name):
    make, reason = CASES[name]
    model = nn.Sequential(make())
    kind = type(model[0])
    report = accelerate(model, torch.randn(8, 6, 2))
    assert not report.replaced and type(model[0]) is kind
    assert reason in report.skipped["0"]
    assert report.skipped["0"] in str(report)


def test_a_mask_that_differs_only_for_an_empty_sample():
    class Uniform(Dense):
        def forward(self, x, mask):
            votes, b = self.votes(x), torch.zeros(len(x), 12, 5)
            for _ in range(3):
                c = b.masked_fill(~mask[..., None], -1e9).softmax(1)
                v = squash((c[..., None] * votes).sum(1))
                b = b + self.agree(votes, v)
            return v

    report = accelerate(Uniform(), torch.randn(4, 12, 4), torch.ones(4, 12, dtype=torch.bool))
    assert "mask is all 0" in report.skipped[""]


def test_em_with_another_rule():
    class Shifted(Packed):
        def forward(self, x):
            return super().forward(x) + 0.01 * self.beta_a.mean()

    report = accelerate(Shifted(kernel=1, classes=True), torch.rand(2, 3, 3, 68))
    assert UNKNOWN in report.skipped[""]


def test_an_epsilon_under_the_log_of_an_activation():
    layer = variant(Packed, under_log=1e-8)(T=2, J=2, kernel=1, classes=True)
    assert "activations are tiny" in accelerate(layer, torch.rand(2, 10, 10, 34)).skipped[""]


def test_the_submodule_that_makes_the_votes_is_not_blamed():
    doubled = variant(ConvolvedVotes, forward=lambda s, x: 2 * ConvolvedVotes.forward(s, x))
    reason = accelerate(doubled(), torch.randn(2, 3, 4, 2, 2)).skipped[""]
    assert reason == f"{UNKNOWN} gives its output from what conv returns"


def test_attention_is_no_routing():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.query = nn.Linear(4, 4), nn.Parameter(torch.randn(3, 4))

        def forward(self, x):
            return (self.query @ x.mT).softmax(-1) @ self.project(x)

    assert not accelerate(Attention(), torch.randn(2, 6, 4)).replaced


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got function"):
        accelerate(squash, torch.randn(2, 3))
    with pytest.raises(TypeError, match="example input"):
        accelerate(Dense())
    with pytest.raises(RuntimeError, match="einsum"):  # the model's own error
        accelerate(Dense(), torch.randn(2, 3, 3))
