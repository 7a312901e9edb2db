"""Which parts of an image were routed to the class that won."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from capsule_models.capsnet import CapsNet
from capsule_models.matrix_caps import MatrixCaps
from capsule_ops.nn import ConvMatrixCapsules


@dataclass(frozen=True)
class Level:
    """One layer's capsules, on a square map."""

    share: Tensor  # [H, W, T], summing to 1: each capsule's part in the winning class capsule
    centres: Tensor  # [H]: where the receptive fields' centres are, in pixels, along either axis
    # [H', W', H, W]: the share that goes from each position to each of the next level's
    # (H' = W' = 1 for the class)
    links: Tensor


@dataclass(frozen=True)
class ParseTree:
    scores: Tensor  # [classes]
    levels: list[Level]  # from the primary capsules up


@torch.no_grad()
def parse(network: nn.Module, image: Tensor) -> ParseTree | None:
    """The tree for `image` `[1, C, S, S]`; None for a network that does not route.

    A child's part in a parent is its coupling times its activation (for vector capsules, its
    length), over the sum of those. Shares are these parts, multiplied from the winner down.
    """
    if isinstance(network, CapsNet):
        parts = network.parts(image)
        capsules, couplings = network.classes(parts, return_couplings=True)
        types = network.primary.out_types
        side = round((parts.shape[1] / types) ** 0.5)
        centres = _centres(side, [network.conv, network.primary.conv])
        scores = capsules[0].norm(dim=-1)
        lengths = parts[0].norm(dim=-1).view(side, side, types)
        return ParseTree(scores.cpu(), [_top(couplings[0], lengths, scores, centres)])
    if not isinstance(network, MatrixCaps):
        return None

    pose, activation = network.parts(image)
    below: list[nn.Module] = [network.conv]
    routed = []
    for layer, norm in zip(network.hidden, network.norms[1:], strict=True):
        assert isinstance(layer, ConvMatrixCapsules)
        centres, children = _centres(pose.shape[1], below), activation[0].cpu()
        pose, activation, couplings = layer(pose, activation, return_couplings=True)
        activation = norm(activation)
        routed.append((layer.stride[0], couplings[0].cpu(), children, centres))
        below.append(layer)
    _, scores, couplings = network.classes(pose, activation, return_couplings=True)
    levels = [_top(couplings[0], activation[0], scores[0], _centres(pose.shape[1], below))]
    for window in reversed(routed):
        levels.insert(0, _descend(levels[0].share, *window))
    return ParseTree(scores[0].cpu(), levels)


def _top(couplings: Tensor, activation: Tensor, scores: Tensor, centres: Tensor) -> Level:
    """`couplings` `[H W T, classes]`, `activation` `[H, W, T]`."""
    weight = (couplings[:, scores.argmax()].view_as(activation) * activation).cpu()
    share = weight / weight.sum().clamp_min(1e-30)
    return Level(share, centres, share.sum(-1)[None, None])


def _descend(
    above: Tensor, stride: int, couplings: Tensor, activation: Tensor, centres: Tensor
) -> Level:
    """Hand the shares `[H', W', J]` down through `couplings` `[H', W', k, k, T, J]`."""
    share = torch.zeros_like(activation)
    links = torch.zeros(*above.shape[:2], *activation.shape[:2])
    size = couplings.shape[2]
    for y, x in torch.cartesian_prod(*map(torch.arange, above.shape[:2])).tolist():
        window = slice(y * stride, y * stride + size), slice(x * stride, x * stride + size)
        weight = couplings[y, x] * activation[window][..., None]  # [k, k, T, J]
        given = (weight / weight.sum((0, 1, 2)).clamp_min(1e-30) * above[y, x]).sum(-1)
        share[window] += given
        links[y, x][window] = given.sum(-1)
    return Level(share, centres, links)


def _centres(side: int, layers: list) -> Tensor:
    """Follow a map's positions back through the windows of `layers`, to the image's pixels."""
    centres = torch.arange(side, dtype=torch.float32)
    for layer in reversed(layers):
        centres = centres * layer.stride[0] + (layer.kernel_size[0] - 1) / 2 - layer.padding[0]
    return centres
