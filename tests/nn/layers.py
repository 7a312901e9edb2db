"""One small example of every layer, for the tests that all of them must pass."""

from dataclasses import dataclass

import torch

from capsule_ops import nn


@dataclass
class Example:
    layer: type
    args: tuple
    options: dict
    input_shapes: list
    state: dict  # a stored format: users' checkpoints hold these keys and shapes

    def build(self, **overrides):
        return self.layer(*self.args, **self.options | overrides)

    def inputs(self, batch=2, dtype=torch.float32):
        return [torch.rand(batch, *shape, dtype=dtype) for shape in self.input_shapes]


LEARNED = {"bias": True, "learn_logits": True}
MAP = [(5, 4, 2, 4, 4), (5, 4, 2)]
EXAMPLES = [
    Example(nn.PrimaryCapsules, (3, 2, 4, 3), {}, [(3, 5, 4)],
            {"conv.weight": (8, 3, 3, 3), "conv.bias": (8,)}),
    Example(nn.PrimaryMatrixCapsules, (3, 2), {}, [(3, 5, 4)],
            {"pose.weight": (32, 3, 1, 1), "pose.bias": (32,),
             "activation.weight": (2, 3, 1, 1), "activation.bias": (2,)}),
    Example(nn.DenseCapsules, (6, 4, 3, 5), LEARNED, [(6, 4)],
            {"weight": (6, 3, 4, 5), "bias": (3, 5), "logits": (6, 3)}),
    Example(nn.BatchMeanCapsules, (6, 4, 3, 5), {"bias": True}, [(6, 4)],
            {"weight": (6, 3, 4, 5), "bias": (3, 5)}),
    Example(nn.ConvCapsules2d, (2, 4, 3, 5, (3, 2)), LEARNED, [(2, 4, 5, 4)],
            {"weight": (3, 2, 2, 3, 4, 5), "bias": (3, 5), "logits": (2, 3)}),
    Example(nn.ConvCapsules3d, (2, 4, 3, 5, 2), {"share_types": True}, [(2, 4, 3, 2, 4)],
            {"weight": (2, 2, 2, 1, 3, 4, 5)}),
    Example(nn.ConvTransposeCapsules2d, (2, 4, 3, 5, 2, 2), {}, [(2, 4, 3, 2)],
            {"weight": (2, 2, 2, 3, 4, 5)}),
    Example(nn.ConvTransposeCapsules3d, (2, 4, 3, 5, 2), {}, [(2, 4, 1, 2, 2)],
            {"weight": (2, 2, 2, 2, 3, 4, 5)}),
    Example(nn.ConvMatrixCapsules, (2, 3, (3, 2)), {}, MAP,
            {"weight": (3, 2, 2, 3, 4, 4), "beta_a": (3,), "beta_u": (3,)}),
    Example(nn.ClassMatrixCapsules, (2, 3), {"beta_u_per_entry": True}, MAP,
            {"weight": (2, 3, 4, 4), "beta_a": (3,), "beta_u": (3, 16)}),
]  # fmt: skip


def results(output):
    return output if isinstance(output, tuple) else (output,)


def randomised(layer):
    """Parameters large enough to route, so that options change the result."""
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer
