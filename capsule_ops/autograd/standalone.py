"""The stand-alone squash and votes."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._precision import no_autocast
from ..kernels import standalone
from ..kernels.backends import needs_dispatcher, uses_triton
from .library import register


class Squash(torch.autograd.Function):
    """`dim` is not negative."""

    @staticmethod
    def forward(x: Tensor, dim: int, offset: float, eps: float) -> Tensor:
        return squash(x, dim, offset, eps)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.options = inputs[1:]

    @staticmethod
    def backward(ctx: Any, *grad: Tensor) -> tuple:
        return squash_backward(*ctx.saved_tensors, *ctx.options, *grad), None, None, None


class SquashBackward(torch.autograd.Function):
    """Its own derivative can be the reference's, so squash has derivatives of every order."""

    @staticmethod
    def forward(x: Tensor, dim: int, offset: float, eps: float, grad: Tensor) -> Tensor:
        return squash_backward(x, dim, offset, eps, grad)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], inputs[4])
        ctx.options = inputs[1:4]

    @staticmethod
    def backward(ctx: Any, *tangent: Tensor) -> tuple:
        dim, offset, eps = ctx.options
        x, grad = ctx.saved_tensors
        last_order = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if last_order and not uses_triton(x) and not needs_dispatcher([x, grad, *tangent]):
            d_x, d_grad = standalone.squash_tangents(x, dim, offset, eps, grad, *tangent)
            return d_x, None, None, None, d_grad

        def gradient(x: Tensor, grad: Tensor) -> Tensor:
            pull = torch.func.vjp(lambda x: reference.squash(x, dim, offset=offset, eps=eps), x)[1]
            return pull(grad)[0]

        d_x, d_grad = torch.func.vjp(gradient, x, grad)[1](*tangent)
        return d_x, None, None, None, d_grad


class Votes(torch.autograd.Function):
    """pose [N, I, P, K] and weight [T, J, K, D] -> [N, I, J, P, D]."""

    @staticmethod
    def forward(pose: Tensor, weight: Tensor) -> Tensor:
        return votes(pose, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        pose, weight = ctx.saved_tensors
        (N, I, P, K), (T, J, _, D) = pose.shape, weight.shape
        rows, d_pose, d_weight = N * (I // T), None, None
        # One product for each weight type. `is_grads_batched` has no rule for einsum or unflatten.
        grad = grads[0].reshape(rows, T, J, P, D).permute(1, 0, 3, 2, 4).reshape(T, rows * P, J * D)
        with no_autocast(grad):
            if ctx.needs_input_grad[0]:
                d_pose = grad.bmm(weight.mT.reshape(T, J * D, K)).reshape(T, rows, P, K)
                d_pose = d_pose.transpose(0, 1).reshape(N, I, P, K)
            if ctx.needs_input_grad[1]:
                children = pose.reshape(rows, T, P, K).permute(1, 3, 0, 2).reshape(T, K, rows * P)
                d_weight = children.bmm(grad).reshape(T, K, J, D).transpose(1, 2)
        return d_pose, d_weight


def _like_x(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _fake_votes(pose: Tensor, weight: Tensor) -> Tensor:
    return pose.new_empty(*pose.shape[:2], weight.shape[1], pose.shape[2], weight.shape[3])


_SQUASH = "Tensor x, int dim, float offset, float eps"
squash = register(f"squash({_SQUASH}) -> Tensor", Squash, standalone.squash, _like_x)
squash_backward = register(
    f"squash_backward({_SQUASH}, Tensor grad) -> Tensor", SquashBackward, standalone.squash, _like_x
)
votes = register(
    "votes(Tensor pose, Tensor weight) -> Tensor", Votes, standalone.votes, _fake_votes
)
