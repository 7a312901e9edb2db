"""What it means for a fused function to be right, and inputs to try it on."""

import dataclasses

import torch

import capsule_ops


class Backend:
    """One set of kernels, with a record of which of them ran."""

    def __init__(self, name, real):
        self.name, self.module = name, real.module
        self.device = "cuda" if name == "cuda" else "cpu"
        self.kernels = dataclasses.replace(real, module=self)
        self.ran, self.targets = [], set()

    def route(self, target, fields, backward, allocate):
        self.ran.append(
            "double backward" if fields["dual"] else "backward" if backward else "forward"
        )
        self.targets.add(target)
        self.module.route(target, fields, backward, allocate)

    def squash(self, *arguments):
        self.ran.append("squash")
        self.module.squash(*arguments)

    def votes(self, *arguments):
        self.ran.append("votes")
        self.module.votes(*arguments)

    def tensor(self, values, dtype=torch.float32):
        return torch.as_tensor(values, dtype=dtype, device=self.device).clone()

    def move(self, arguments, dtype=torch.float32):
        return convert(arguments, dtype, self.device)


EVERY_PASS = {"forward", "backward", "double backward"}


def convert(arguments, dtype, device, constant=()):
    """Fresh leaves for the floating tensors in a dict."""

    def one(name, x):
        if not torch.is_tensor(x):
            return x
        if not x.is_floating_point():
            return x.to(device)
        return x.detach().to(device, dtype, copy=True).requires_grad_(name not in constant)

    return {name: one(name, x) for name, x in arguments.items()}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def _pull_back(outputs, leaves, seed):
    generator = torch.Generator().manual_seed(seed)
    # Rounded so that every dtype is given the same numbers.
    upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    upstream = [g.requires_grad_() for g in upstream]
    total = sum((y * g).sum() for y, g in zip(outputs, upstream, strict=True))
    return torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True), upstream


def derivatives(function, arguments):
    """The outputs, and their first and second derivatives along random directions, by name."""
    leaves = {name: x for name, x in arguments.items() if getattr(x, "requires_grad", False)}
    outputs = as_tuple(function(**arguments))
    found = {f"output {n}": y for n, y in enumerate(outputs)}
    first, upstream = _pull_back(outputs, list(leaves.values()), 1)
    found |= {f"d {name}": g for name, g in zip(leaves, first, strict=True)}
    leaves |= {f"upstream {n}": g for n, g in enumerate(upstream)}
    second, _ = _pull_back(first, list(leaves.values()), 2)
    found |= {f"dd {name}": g for name, g in zip(leaves, second, strict=True)}
    return {name: x.detach() for name, x in found.items()}


def check(
    backend, name, arguments, dtype=torch.float32, *, passes=EVERY_PASS, constant=(), prepare=None
):
    """Holds a function against the float64 reference, allowing a few times the error that the
    reference itself makes in `dtype`. `prepare` may change the layout of the fused call's inputs.
    """
    arguments = convert(arguments, dtype, "cpu", constant)
    twin = getattr(capsule_ops.reference, name)
    exact = derivatives(twin, convert(arguments, torch.float64, "cpu", constant))
    plain = derivatives(twin, arguments)
    moved = convert(arguments, dtype, backend.device, constant)
    backend.ran.clear()
    fused = derivatives(getattr(capsule_ops, name), prepare(moved) if prepare else moved)
    assert set(backend.ran) >= set(passes)
    assert fused.keys() == exact.keys()
    with torch.no_grad():  # saves no state, and may share out the work another way
        for n, y in enumerate(as_tuple(getattr(capsule_ops, name)(**moved))):
            key = f"output {n} in inference"
            fused[key], exact[key], plain[key] = y, exact[f"output {n}"], plain[f"output {n}"]
    rounding = {torch.float64: 1e-9, torch.float32: 3e-5}.get(dtype, 2 * torch.finfo(dtype).eps)
    for key, want in exact.items():
        got = fused[key]
        assert (got.shape, got.dtype) == (want.shape, dtype), key
        if want.numel():
            allowed = 6 * (plain[key] - want).abs().max() + rounding * (want.abs().max() + 1e-2)
            error = (got.cpu() - want).abs().max()
            assert error <= allowed, f"{key}: off by {error:.2g}, allowed {allowed:.2g}"


def dynamic_inputs(rows=(5,), I=6, J=3, K=4, D=5, T=None, given=False, extras=()):
    """Large enough to route: the couplings end far from uniform."""
    if given:
        inputs = {"u": torch.randn(*rows, I, J, D) * 0.7}
    else:
        inputs = {
            "u": torch.randn(*rows, I, K),
            "weight": torch.randn(T or I, J, K, D) * 0.7 / K**0.5,
        }
    optional = {
        "bias": torch.randn(J, D) * 0.3,
        "logits": torch.randn(*rows, I, J),
        "activation": torch.rand(*rows, I),
        "mask": torch.rand(*rows, I) > 0.3,
    }
    return inputs | {name: optional[name] for name in extras}


# Soft couplings and an unsaturated activation, so that every path carries a gradient.
SOFT = {"inverse_temperature": 0.05, "variance_floor": 0.05}


def em_inputs(rows=(3,), I=6, J=3, P=2, K=3, D=2, T=None, given=False):
    return SOFT | {
        "pose": torch.randn(*rows, I, J, P, D) * 0.4
        if given
        else torch.randn(*rows, I, P, K) * 0.4,
        "activation": torch.rand(*rows, I),
        "weight": None if given else torch.randn(T or I, J, K, D) / K**0.5,
        "beta_a": torch.randn(J),
        "beta_u": torch.randn(J),
    }


def conv_inputs(N=2, H=4, W=5, T=2, J=3, P=2, K=3, D=2, kernel=(2, 3)):
    return em_inputs((N, H, W), T, J, P, K, D) | {
        "weight": torch.randn(*kernel, T, J, K, D) / K**0.5
    }
