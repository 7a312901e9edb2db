"""EM-routing layers in the styles of two public families, in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import nn

LN_2PI = math.log(2 * math.pi)


def em(V, a, beta_a, beta_u, first, temperatures, eps, ln_2pi=LN_2PI, under_log=0.0):
    """V [..., I, J, H] and a [..., I] -> the means [..., J, H] and activations [..., J]."""
    R = torch.full(V.shape[:-1], first)
    for t, temperature in enumerate(temperatures):
        w = (R * a[..., None])[..., None]
        mass = w.sum(-3, keepdim=True)
        mean = (w / (mass + eps) * V).sum(-3, keepdim=True)
        var = (w / (mass + eps) * (V - mean) ** 2).sum(-3, keepdim=True) + eps
        cost = (mass * (beta_u.view(-1, 1) + var.sqrt().log())).sum(-1)
        out = torch.sigmoid(temperature * (beta_a.flatten() - cost))
        if t + 1 < len(temperatures):
            density = -((V - mean) ** 2 / (2 * var) + (ln_2pi + var.log()) / 2).sum(-1)
            R = (density + (out + under_log).log()).softmax(-1)
    return mean.squeeze(-3), out.squeeze(-2)


class Packed(nn.Module):
    """[N, H, W, 17 T] in and out. With `classes`, it returns the activations [N, J] alone."""

    mixes_windows, under_log = False, 0.0

    def __init__(self, T=4, J=5, kernel=3, stride=2, classes=False, rounds=3, temperature=1e-3):
        super().__init__()
        self.T, self.J, self.kernel, self.stride, self.classes = T, J, kernel, stride, classes
        self.rounds, self.temperature, self.eps = rounds, temperature, 1e-8
        self.ln_2pi = torch.tensor([LN_2PI])
        self.beta_u, self.beta_a = nn.Parameter(torch.zeros(J)), nn.Parameter(torch.zeros(J))
        self.weights = nn.Parameter(torch.randn(1, kernel * kernel * T, J, 4, 4))

    def forward(self, x):
        _, H, W, _ = x.shape
        if not self.classes:
            x = x.unfold(1, self.kernel, self.stride).unfold(2, self.kernel, self.stride)
            x = x.movedim(3, -1)  # [N, H', W', kh, kw, 17 T]
            if self.mixes_windows:
                x = x.permute(0, 3, 4, 1, 2, 5).reshape(x.shape)
        pose, a = x[..., : 16 * self.T], x[..., 16 * self.T :]
        pose, a = pose.reshape(*x.shape[:3], -1, 1, 4, 4), a.reshape(*x.shape[:3], -1)
        V = (pose @ self.weights).flatten(-2)
        if self.classes:
            place = torch.zeros(H, W, 1, 1, 16)
            place[:, :, 0, 0, 0] = (torch.arange(H) / H)[:, None]
            place[:, :, 0, 0, 1] = torch.arange(W) / W
            V, a = (V + place).flatten(1, 3), a.flatten(1)
        temperatures = [self.temperature] * self.rounds
        a = a / (a + self.eps)
        constants = self.eps, self.ln_2pi, self.under_log
        mean, a = em(V, a, self.beta_a, self.beta_u, 1 / self.J, temperatures, *constants)
        return a if self.classes else torch.cat([mean.flatten(3), a], 3)


class Planes(nn.Module):
    """(a [N, T, H, W], pose [N, 16 T, H, W]) in and out."""

    def __init__(self, T=4, J=5, kernel=3, stride=1, padding=0):
        super().__init__()
        self.T, self.window = T, (kernel, 1, padding, stride)
        self.W = nn.Parameter(0.3 * torch.randn(kernel * kernel * T, J, 4, 4))
        self.beta_u = nn.Parameter(torch.zeros(1, 1, J, 1))
        self.beta_a = nn.Parameter(torch.zeros(1, 1, J))

    def children_of(self, x, size):
        patches = F.unfold(x, *self.window)
        patches = patches.view(len(x), self.T, size, -1, patches.shape[-1])
        return patches.permute(0, 4, 3, 1, 2).flatten(2, 3)  # [N, L, I, size]

    def forward(self, a, pose):
        V = (self.children_of(pose, 16).unflatten(-1, (1, 4, 4)) @ self.W).flatten(-2)
        temperatures = [0.01 * (1 - 0.95**t) for t in (1, 2, 3)]
        self.lambda_ = temperatures[-1]
        a = self.children_of(a, 1)[..., 0]
        results = em(V, a, self.beta_a, self.beta_u, 1.0, temperatures, 1e-12)
        side = math.isqrt(V.shape[1])
        pose, a = (x.flatten(2).mT.unflatten(2, (side, side)) for x in results)
        return a.contiguous(), pose
