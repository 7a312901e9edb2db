"""The GPU's twin of peak.cpp."""

import torch
import triton
import triton.language as tl

STEPS, BLOCK, PROGRAMS = 4096, 1024, 2**14  # 8 independent chains a thread


@triton.jit
def _kernel(values: tl.tensor, STEPS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    values += tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(values)
    for _ in tl.range(STEPS, loop_unroll_factor=32):
        x = tl.fma(x, x, x)
    tl.store(values, x)


def multiply_add(device: str) -> int:
    """Launch many multiply-adds, and return their number."""
    _kernel[(PROGRAMS,)](torch.empty(PROGRAMS * BLOCK, device=device), STEPS, BLOCK)
    return STEPS * BLOCK * PROGRAMS
