"""The stand-alone squash, votes and losses."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import capsule_ops
from capsule_ops import margin_loss, spread_loss

from .contract import check

DTYPES = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str
)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op.name())
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((7,), 0), ((19, 8), -1), ((3, 37), 1), ((2, 5, 33), 1), ((2, 3, 4, 2, 3), 2), ((0, 3), 1)],
)
@pytest.mark.parametrize("options", [{}, {"offset": 0.0}, {"offset": 0.5, "eps": 0.1}], ids=str)
def test_squash(backend, shape, dim, options):
    check(backend, "squash", {"x": torch.randn(shape), "dim": dim} | options, passes=())


@DTYPES
def test_squash_runs_its_kernels(backend, dtype):
    check(backend, "squash", {"x": torch.randn(600, 64)}, dtype, passes=())
    assert ("squash" in backend.ran) == (backend.name not in ("emulated", "cuda"))
    with Ops() as ops:
        capsule_ops.squash(backend.tensor([3, 4], dtype).requires_grad_()).sum().backward()
    assert ops.seen >= {"capsule_ops::squash", "capsule_ops::squash_backward"}


def test_squash_is_its_formula():
    x = torch.randn(5, 7, dtype=torch.float64)
    q = x.square().sum(0)
    want = x * q / (0.5 + q) / (q + 0.1).sqrt()
    torch.testing.assert_close(capsule_ops.reference.squash(x, 0, offset=0.5, eps=0.1), want)


@DTYPES
@pytest.mark.parametrize("types", [6, 2, 1])
def test_votes(backend, dtype, types):
    weight = {"weight": torch.randn(types, 3, 4, 5)}
    check(backend, "vector_votes", {"u": torch.randn(2, 3, 6, 4)} | weight, dtype, passes=())
    check(backend, "matrix_votes", {"pose": torch.randn(6, 3, 4)} | weight, dtype, passes=())


@settings(max_examples=25)
@given(sizes=st.tuples(*(st.integers(1, most) for most in (70, 3, 2, 9, 3, 9, 40))))
@pytest.mark.parametrize("backend", ["baseline", "avx2", "avx512"], indirect=True)
def test_the_vote_kernel_on_any_sizes(backend, sizes):
    N, T, repeats, J, P, K, D = sizes
    inputs = {"pose": torch.randn(N, T * repeats, P, K), "weight": torch.randn(T, J, K, D)}
    check(backend, "matrix_votes", inputs, passes={"votes"})


@pytest.mark.parametrize("shape", [(50, 8), (3, 5, 21), (2, 300)], ids=str)
@pytest.mark.parametrize("backend", ["baseline", "avx2", "avx512"], indirect=True)
def test_squash_has_a_second_derivative_kernel_and_a_third_derivative(backend, shape):
    x, grad, tangent = torch.randn(3, *shape, dtype=torch.float64).unbind()

    def derivative(ops, dtype, order):
        leaves = [y.to(dtype, copy=True).requires_grad_() for y in (x, grad)]
        found = ops.squash(leaves[0], 1, offset=0.5)
        for n, upstream in enumerate([leaves[1], tangent.to(dtype), tangent.to(dtype)][:order], 1):
            found, *rest = torch.autograd.grad(
                found, leaves[: 1 + (n > 1)], upstream, create_graph=n < order
            )
        return [y.double() for y in (found, *rest)]

    for order, kernels in (2, 3), (3, 2):
        backend.ran.clear()
        found = derivative(capsule_ops, torch.float32, order)
        assert backend.ran == ["squash"] * kernels
        want = derivative(capsule_ops.reference, torch.float64, order)
        torch.testing.assert_close(found, want, atol=1e-4, rtol=1e-4)


def test_votes_by_hand(backend):
    u, weight = backend.tensor(torch.randn(2, 6, 4)), backend.tensor(torch.randn(2, 3, 4, 5))
    with Ops() as ops:
        votes = capsule_ops.vector_votes(u, weight)
    assert "capsule_ops::votes" in ops.seen
    assert votes.is_contiguous()
    torch.testing.assert_close(votes[1, 5, 2], u[1, 5] @ weight[5 % 2, 2])
    assert capsule_ops.vector_votes(u[:0], weight).shape == (0, 6, 3, 5)


def test_margin_loss():
    lengths = torch.tensor([[0.5, 0.3], [0.95, 0.05]])
    each = torch.tensor([0.4**2 + 0.5 * 0.2**2, 0.5 * 0.85**2 + 0.85**2])
    target = torch.tensor([0, 1])
    torch.testing.assert_close(margin_loss(lengths, target, reduction="none"), each)
    torch.testing.assert_close(margin_loss(lengths, target), each.mean())
    torch.testing.assert_close(margin_loss(lengths, torch.eye(2), reduction="sum"), each.sum())
    both = margin_loss(lengths[0], torch.tensor([True, True]), positive=0.6)
    torch.testing.assert_close(both, torch.tensor(0.1**2 + 0.3**2))


def test_spread_loss():
    activation = torch.tensor([[0.6, 0.5, 0.1], [0.2, 0.9, 0.4]])
    each = torch.tensor([0.2**2, 0.1**2 + 0.8**2])
    target = torch.tensor([0, 2])
    torch.testing.assert_close(spread_loss(activation, target, 0.3, reduction="none"), each)
    torch.testing.assert_close(spread_loss(activation, target, torch.tensor(0.3)), each.mean())
