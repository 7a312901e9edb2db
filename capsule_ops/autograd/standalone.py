"""The stand-alone squash and votes."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._precision import no_autocast
from ..kernels import standalone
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
    """Its own derivative is the reference's, so squash has derivatives of every order."""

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

        def gradient(x: Tensor, grad: Tensor) -> Tensor:
            pull = torch.func.vjp(lambda x: reference.squash(x, dim, offset=offset, eps=eps), x)[1]
            return pull(grad)[0]

        d_x, d_grad = torch.func.vjp(gradient, *ctx.saved_tensors)[1](*tangent)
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
        repeats = pose.shape[1] // weight.shape[0], weight.shape[0]
        grad, d_pose, d_weight = grads[0].unflatten(1, repeats), None, None
        with no_autocast(grad):
            if ctx.needs_input_grad[0]:
                d_pose = torch.einsum("nrtjpd,tjkd->nrtpk", grad, weight).flatten(1, 2)
            if ctx.needs_input_grad[1]:
                d_weight = torch.einsum("nrtjpd,nrtpk->tjkd", grad, pose.unflatten(1, repeats))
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
