"""Dynamic-routing layers in the styles of public code, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

SQUASHES = {
    "exact": lambda s, q: q / (1 + q) * s / q.sqrt(),
    "eps in root": lambda s, q: q / (1 + q) * s / (q + 1e-8).sqrt(),
    "large eps in root": lambda s, q: q / (1 + q) * s / (q + 1e-4).sqrt(),
    "eps as a tensor": lambda s, q: q / (1 + q) * s / (q + torch.tensor(1e-7)).sqrt(),
    "eps on norm": lambda s, q: q / (1 + q) * s / (q.sqrt() + 1e-8),
    "larger eps on norm": lambda s, q: q / (1 + q) * s / (q.sqrt() + 1e-6),
    "eps on square": lambda s, q: (q + 1e-7).sqrt() / (1 + q + 1e-7) * s,
    "eps on divisor": lambda s, q: q * s / ((1 + q) * q.sqrt() + 1e-6),
    "eps on every norm": lambda s, q: (q.sqrt() + 1e-6) / (1 + (q.sqrt() + 1e-6) ** 2) * s,
    "eps on offset": lambda s, q: q.sqrt() * s / (1 + 1e-4 + q),
    "floored norm": lambda s, q: q / (1 + q) * s / q.sqrt().clamp(min=1e-8),
    "norm at least": lambda s, q: q / (1 + q) * s / torch.max(q.sqrt(), torch.tensor(1e-8)),
    "guard that never acts": lambda s, q: (q.sqrt() * s).masked_fill(q == torch.nan, 0) / (1 + q),
    "half": lambda s, q: q / (0.5 + q) * s / q.sqrt(),
    "unit": lambda s, q: s / (q + 1e-7).sqrt(),
}


def squash(s, dim=-1, form="exact"):
    return SQUASHES[form](s, (s**2).sum(dim, keepdim=True))


def parameter(*shape):
    return nn.Parameter(0.01 * torch.randn(shape))


class Dense(nn.Module):
    """The paper's layer. Its weight has the axes `axes`, and is stored with `shape`."""

    def __init__(self, sizes=(12, 5, 4, 6), axes="ijkd", shape=None, rounds=3, **habits):
        super().__init__()
        self.size = dict(zip("ijkd", sizes, strict=True))
        self.axes, self.rounds = axes, rounds
        self.over = habits.pop("over", 2)
        self.form = habits.pop("form", "exact")
        self.detach = habits.pop("detach", False)
        self.replace = habits.pop("replace", False)
        assert not habits
        self.W = parameter(*(shape or [self.size[c] for c in axes]))

    def votes(self, x):
        W = self.W.view([self.size[c] for c in self.axes])
        return torch.einsum(f"nik,{self.axes}->nijd", x, W)

    def start(self, votes):
        return torch.zeros(votes.shape[:3], dtype=torch.float32)

    def share(self, b):
        return F.softmax(b, self.over)

    def agree(self, votes, v):
        return (votes * v[:, None]).sum(-1)

    def activate(self, s, last):
        return squash(s, form=self.form)

    def route(self, votes, keep=1):
        b = self.start(votes)
        for t in range(self.rounds):
            last = t == self.rounds - 1
            used = votes.detach() if self.detach and not last else votes
            c = self.share(b) * keep
            v = self.activate((c[..., None] * used).sum(1), last)
            if not last:
                b = self.agree(used, v) + (0 if self.replace else b)
        return v, c

    def forward(self, x):
        return self.route(self.votes(x))[0]


class ParentsFirst(nn.Module):
    """Keeps a logit for every number of a vote, and returns [J, N, 1, 1, D]."""

    def __init__(self, I=12, J=5, K=4, D=6, num_iterations=3):
        super().__init__()
        self.num_iterations = num_iterations
        self.route_weights = parameter(J, I, K, D)

    def forward(self, x):
        votes = x.unsqueeze(0).unsqueeze(3) @ self.route_weights.unsqueeze(1)
        b = torch.zeros(votes.shape)
        for t in range(self.num_iterations):
            v = squash((b.softmax(2) * votes).sum(2, keepdim=True))
            if t + 1 < self.num_iterations:
                b = b + (votes * v).sum(-1, keepdim=True)
        return v


class Agreement(nn.Module):
    """Routes given votes from learned logits. It counts updates, so it makes one more sum."""

    def __init__(self, I=12, J=5, updates=3):
        super().__init__()
        self.updates, self.b, self.softmax = updates, parameter(I, J), nn.Softmax(-1)

    def forward(self, votes):
        b = self.b
        for _ in range(self.updates + 1):
            v = squash((self.softmax(b)[..., None] * votes).sum(1))
            b = b + torch.einsum("nijd,njd->nij", votes, v)
        return v


class Delegating(nn.Module):
    def __init__(self, I=12, J=5, K=4, D=6):
        super().__init__()
        self.J, self.weights, self.routing_module = J, parameter(I, K, J * D), Agreement(I, J)

    def forward(self, x):
        votes = x[:, :, None] @ self.weights
        return self.routing_module(votes.view(*x.shape[:2], self.J, -1))


class Biased(Dense):
    def __init__(self, sizes=(12, 5, 4, 6)):
        I, J, K, D = sizes
        super().__init__(sizes, "ijdk", (1, I, J, D, K))
        self.bias = parameter(1, 1, J, D)

    def activate(self, s, last):
        return squash(s + self.bias[0])

    def forward(self, x):
        return super().forward(x)[..., None]


class BatchMean(nn.Module):
    """One set of logits for the whole batch. `norm` is the axis of [N, 1, J, D, 1] squashed."""

    def __init__(self, I=12, J=5, K=4, D=6, over=1, norm=4, children_last=False, form="exact"):
        super().__init__()
        self.over, self.norm, self.children_last, self.form = over, norm, children_last, form
        self.W = parameter(1, I, J, D, K)

    def forward(self, x):
        x = x.transpose(1, 2) if self.children_last else x
        votes = torch.cat([self.W] * len(x)) @ x[:, :, None, :, None]
        b = torch.zeros(1, *self.W.shape[1:3], 1)
        for _ in range(3):
            s = (b.softmax(self.over)[..., None] * votes).sum(1, keepdim=True)
            v = squash(s, self.norm, self.form)
            b = b + (votes.mT @ v).squeeze(4).mean(0, keepdim=True)
        return v.squeeze(1)


class WithCouplings(Dense):
    squash_last = True

    def activate(self, s, last):
        return s if last and not self.squash_last else squash(s)

    def forward(self, x):
        v, c = self.route(self.votes(x))
        return v, c.transpose(1, 2)


class UnsquashedWithCouplings(WithCouplings):
    squash_last = False


class Interests(Dense):
    """A recommender's layer: a mask after the softmax, and a submodule that it never calls."""

    def __init__(self, sizes=(12, 5, 6, 6), axes="ijdk", shape=None):
        super().__init__(sizes, axes, shape, over=1, detach=True, form="eps in root")
        self.unused = nn.Sequential(nn.Linear(sizes[3], sizes[3], bias=False), nn.ReLU())

    def share(self, b):
        return b.softmax(1)

    def forward(self, x, mask):
        return self.route(self.votes(x), torch.where(mask[..., None] == 0, 0.0, 1.0))[0]


class Leaky(Dense):
    def share(self, b):
        return torch.cat([torch.zeros_like(b[..., :1]), b], 2).softmax(2)[..., 1:]


class Linears(Dense):
    """A Linear for each parent, or for each child."""

    def __init__(self, each="parent", bias=False):
        super().__init__()
        del self.W
        self.each = each
        count, width = (5, 6) if each == "parent" else (12, 30)
        self.maps = nn.ModuleList(nn.Linear(4, width, bias=bias) for _ in range(count))

    def votes(self, x):
        if self.each == "parent":
            return torch.stack([f(x) for f in self.maps], 2)
        return torch.stack([f(x[:, i]) for i, f in enumerate(self.maps)], 1).unflatten(2, (5, 6))


class Listed(Dense):
    def __init__(self):
        super().__init__()
        self.W = None
        self.matrices = nn.ParameterList(parameter(12, 6, 4) for _ in range(5))

    def votes(self, x):
        return torch.stack([(W @ x[..., None])[..., 0] for W in self.matrices], 2)


class FromMap(Dense):
    """Takes [N, T * K, H, W], and orders the children as `order` says."""

    def __init__(self, order, shared=False):
        super().__init__((3 if shared else 18, 5, 4, 6))
        self.order, self.shared = order, shared

    def votes(self, x):
        u = x.view(len(x), 3, 4, 6).permute(self.order).reshape(len(x), 18, 4)
        W = self.W.repeat_interleave(6, 0) if self.shared else self.W
        return torch.einsum("nik,ijkd->nijd", u, W)


class Windows(Dense):
    """Routes each 3x3 window of [N, T * K, H, W] apart."""

    def __init__(self):
        super().__init__((18, 5, 4, 6), "ijdk")

    def forward(self, x):
        patches = F.unfold(x, 3, stride=2, padding=1).view(len(x), 2, 4, 9, -1)
        u = patches.permute(0, 4, 3, 1, 2).reshape(-1, 18, 4)
        v = super().forward(u).view(len(x), 3, 3, 30)
        return v.permute(0, 3, 1, 2).contiguous()


class ConvolvedVotes(nn.Module):
    """[N, I, K, H, W] to [N, J, D, H, W], with cosine agreement and a bias."""

    def __init__(self, J=5, K=4, D=6, stride=1):
        super().__init__()
        self.conv, self.biases = nn.Conv2d(K, J * D, 3, stride, 1), parameter(J, D, 1, 1)

    def forward(self, x):
        votes = self.conv(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        votes = votes.unflatten(2, self.biases.shape[:2])
        b = torch.zeros_like(votes[:, :, :, :1])
        for t in range(3):
            s = (b.softmax(2) * votes).sum(1) + self.biases
            if t < 2:
                b = b + F.cosine_similarity(s[:, None], votes, 3)[:, :, :, None]
        return squash(s, 2)


class NormalisedVotes(ConvolvedVotes):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(4, 30, 3, bias=False), nn.BatchNorm2d(30))


class AcrossPositions(ConvolvedVotes):
    """One softmax over the types and the positions of the parents."""

    def forward(self, x):
        votes = self.conv(x.flatten(0, 1)).view(*x.shape[:2], 5, 6, -1)
        b = torch.zeros_like(votes[:, :, :, 0])
        for _ in range(3):
            c = b.flatten(2).softmax(2).view_as(b)
            v = squash(torch.einsum("nijg,nijdg->njdg", c, votes) + self.biases[..., 0], 2)
            b = b + torch.einsum("njdg,nijdg->nijg", v, votes)
        return v.unflatten(3, x.shape[3:])


class WithPrimary(Dense):
    """Makes its own children, from a sequence [N, 3, 6]."""

    def __init__(self):
        super().__init__()
        self.primary = nn.Sequential(nn.Conv1d(3, 12, 3), nn.Tanh())

    def forward(self, x):
        return super().forward(squash(self.primary(x).view(len(x), 12, 4)))


def variant(base=Dense, **members):
    """A subclass with some methods replaced."""
    return type("Variant", (base,), members)
