"""Bad arguments name themselves, and never reach a kernel."""

import inspect
import math

import pytest
import torch

import capsule_ops
from capsule_ops import reference

from .contract import conv_inputs, dynamic_inputs, em_inputs

Z = torch.zeros
GOOD = {
    "dynamic_routing": dynamic_inputs,
    "batch_mean_routing": dynamic_inputs,
    "vector_votes": dynamic_inputs,
    "em_routing": em_inputs,
    "em_routing_conv2d": conv_inputs,
    "squash": lambda: {"x": Z(2, 3)},
    "margin_loss": lambda: {"lengths": Z(2, 3), "target": Z(2).long()},
    "spread_loss": lambda: {"activation": Z(2, 3), "target": Z(2).long(), "margin": 0.2},
}
BAD = [
    ("dynamic_routing", "u", [1.0], "tensor, got list"),
    ("dynamic_routing", "u", Z(5, 6, 4).long(), "got torch.int64"),
    ("dynamic_routing", "u", Z(4), r"\[..., I, K\].*got \[4\]"),
    ("dynamic_routing", "u", Z(5, 0, 4), "no size 0"),
    ("dynamic_routing", "u", Z(5, 6, 4).to_sparse(), "dense"),
    ("dynamic_routing", "weight", Z(6, 3, 5, 5), r"K = 4.*got \[6, 3, 5, 5\]"),
    ("dynamic_routing", "weight", Z(4, 3, 4, 5), "T dividing I = 6"),
    ("dynamic_routing", "weight", Z(1, 6, 3, 4, 5), r"\[T, J, K, D\]"),
    ("dynamic_routing", "weight", Z(6, 3, 4, 5).double(), "float32 like u, got torch.float64"),
    ("dynamic_routing", "weight", Z(6, 3, 4, 5, device="meta"), "on cpu like u, got meta"),
    ("dynamic_routing", "iterations", 0, "at least 1, got 0"),
    ("dynamic_routing", "iterations", 2.5, "integer, got 2.5"),
    ("dynamic_routing", "softmax_over", "parent", "'parents' or 'children', got 'parent'"),
    ("dynamic_routing", "agreement", "cos", "'dot' or 'cosine'"),
    ("dynamic_routing", "bias", Z(5), r"\[3, 5\], got \[5\]"),
    ("dynamic_routing", "logits", Z(3, 6), r"\[5, 6, 3\], got \[3, 6\]"),
    ("dynamic_routing", "logits", Z(2, 5, 6, 3), "broadcast"),
    ("dynamic_routing", "activation", Z(5, 6, 1), "broadcast"),
    ("dynamic_routing", "mask", Z(5, 6), "bool tensor, got torch.float32"),
    ("dynamic_routing", "mask", Z(5, 7).bool(), "broadcast"),
    ("dynamic_routing", "squash_eps", -1.0, "got -1.0"),
    ("dynamic_routing", "squash_offset", math.nan, "finite"),
    ("batch_mean_routing", "u", Z(6, 4), r"\[N, I, K\]"),
    ("batch_mean_routing", "squash_over", "all", "'vector' or 'element' or 'parents'"),
    ("vector_votes", "weight", None, "tensor, got NoneType"),
    ("em_routing", "activation", Z(3, 6, 1), r"\[3, 6\], got \[3, 6, 1\]"),
    ("em_routing", "beta_a", Z(4), r"\[3\], got \[4\]"),
    ("em_routing", "beta_u", Z(3, 5), r"\[3\] or \[3, 4\]"),
    ("em_routing", "coordinates", Z(6, 2, 3), r"\[6, 2, 2\]"),
    ("em_routing", "variance_floor", -1e-3, "got -0.001"),
    ("em_routing", "momentum", 1.5, "got 1.5"),
    ("em_routing", "initial_coupling", -1.0, "got -1.0"),
    ("em_routing", "inverse_temperature", [1.0], "each of the 3 iterations, got 1"),
    ("em_routing", "inverse_temperature", Z(3), "number, got Tensor"),
    ("em_routing_conv2d", "pose", Z(4, 5, 2, 2, 3), r"\[N, H, W, T, P, K\]"),
    ("em_routing_conv2d", "weight", Z(2, 3, 1, 3, 3, 2), r"got \[2, 3, 1, 3, 3, 2\]"),
    ("em_routing_conv2d", "weight", Z(5, 3, 2, 3, 3, 2), "5x3 kernel must fit"),
    ("em_routing_conv2d", "stride", 0, "at least 1"),
    ("em_routing_conv2d", "padding", (1, 1, 1), "a number or a pair"),
    ("em_routing_conv2d", "compete", "windows", "'all' or 'window'"),
    ("squash", "dim", 2, "axis of x"),
    ("squash", "offset", -1, "got -1"),
    ("margin_loss", "target", torch.tensor([0, 3]), "from 0 to 2, got 0 to 3"),
    ("margin_loss", "target", Z(2), "integer"),
    ("margin_loss", "target", Z(2, 1), r"\[2, 3\], got \[2, 1\]"),
    ("margin_loss", "reduction", "average", "got 'average'"),
    ("spread_loss", "target", Z(3).long(), r"\[2\], got \[3\]"),
    ("spread_loss", "margin", -0.1, "got -0.1"),
]


@pytest.mark.parametrize("backend", ["baseline"], indirect=True)
@pytest.mark.parametrize(("name", "argument", "value", "message"), BAD)
def test_bad_argument(backend, name, argument, value, message):
    for ops in capsule_ops, reference:
        with pytest.raises((TypeError, ValueError), match=rf"\b{argument}\b.*{message}"):
            getattr(ops, name)(**GOOD[name]() | {argument: value})
    assert backend.ran == []


def test_sizes_past_the_limit_are_refused():
    with pytest.raises(ValueError, match="at most 1073741824"):
        capsule_ops.dynamic_routing(Z(1).expand(2**31, 2, 2))


@pytest.mark.parametrize("name", reference.__all__)
def test_twins_have_one_signature(name):
    assert inspect.signature(getattr(capsule_ops, name)) == inspect.signature(
        getattr(reference, name)
    )
