"""Votes: out[n, i, j] = pose[n, i] @ weight[i % T, j].

A *row* is a pair (n, i // T), so pose is [rows, T, P, K]. A program takes one type t and computes
a tile of [rows P, K] @ [K, J D]. Neighbouring programs write neighbouring parts of the output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import block, blocks, launch

# A tile's side. Triton loads a tensor with fewer entries than the 128 threads straight into the
# layout of its user. At 128 it passes the tile through shared memory, and spills registers.
SIDE = 64
MATMUL_FROM = 16  # the least K that `tl.dot` takes


@triton.jit
def _take(program: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """Split one axis off the program's number: the rest of the number, and 64-bit indices."""
    across = (size + BLOCK - 1) // BLOCK
    return program // across, (program % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _small_kernel(
    out: tl.tensor, pose: tl.tensor, weight: tl.tensor, rows: tl.tensor, T: tl.tensor, J: tl.tensor,
    P: tl.constexpr, K: tl.constexpr, D: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_J: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
    UNROLL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """K outer products on a tile [rows, J, P, D]. Writing the votes is the whole cost."""
    program, d = _take(tl.program_id(0), D, BLOCK_D)
    program, p = _take(program, P, BLOCK_P)
    program, j = _take(program, J, BLOCK_J)
    t = (program % T).to(tl.int64)
    row = (program // T).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row, j = row[:, None, None, None], j[None, :, None, None]
    p, d = p[None, None, :, None], d[None, None, None, :]
    pose += ((row * T + t) * P + p) * K
    weight += (t * J + j) * K * D + d
    in_pose, in_weight = (row < rows) & (p < P), (j < J) & (d < D)
    votes = tl.zeros([BLOCK_ROWS, BLOCK_J, BLOCK_P, BLOCK_D], WIDE)
    for k in tl.range(K, loop_unroll_factor=UNROLL):
        right = tl.load(weight + tl.cast(k, tl.int64) * D, in_weight)
        votes += tl.load(pose + k, in_pose).to(WIDE) * right.to(WIDE)
    tl.store(out + (((row * T + t) * J + j) * P + p) * D + d, votes, in_pose & in_weight)


@triton.jit
def _matmul_kernel(
    out: tl.tensor, pose: tl.tensor, weight: tl.tensor, rows: tl.tensor, T: tl.tensor, J: tl.tensor,
    P: tl.constexpr, K: tl.constexpr, D: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """For children so long that arithmetic is the cost."""
    program, column = _take(tl.program_id(0), J * D, BLOCK)
    t = (program % T).to(tl.int64)
    line = (program // T).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, p, j, d = line[:, None] // P, line[:, None] % P, column[None, :] // D, column[None, :] % D
    pose += ((row * T + t) * P + p) * K
    weight += (t * J + j) * K * D + d
    votes = tl.zeros([BLOCK, BLOCK], WIDE)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K).to(tl.int64)
        left = tl.load(pose + k[None, :], (row < rows) & (k[None, :] < K), other=0.0)
        right = tl.load(weight + k[:, None] * D, (j < J) & (k[:, None] < K), other=0.0)
        votes = tl.dot(left.to(WIDE), right.to(WIDE), votes, input_precision=PRECISION)
    tl.store(out + (((row * T + t) * J + j) * P + p) * D + d, votes, (row < rows) & (j < J))


def votes_forward(pose: Tensor, weight: Tensor) -> Tensor:
    """pose [N, I, P, K] and weight [T, J, K, D] -> contiguous [N, I, J, P, D]."""
    (N, I, P, K), (T, J, _, D) = pose.shape, weight.shape
    out = pose.new_empty(N, I, J, P, D)
    if out.numel() == 0 or K == 0:
        return out.zero_()
    rows = N * (I // T)
    # Every entry of the inputs is read many times, so a strided one is worth copying once.
    args = out, pose.contiguous(), weight.contiguous(), rows, T, J, P, K, D
    if K >= MATMUL_FROM and pose.dtype != torch.float64:
        # Half-precision numbers pass through the tensor cores' TF32 inputs with no rounding.
        precision = "ieee" if torch.float32 in (pose.dtype, weight.dtype) else "tf32"
        programs = blocks(rows * P, SIDE) * T * blocks(J * D, SIDE)
        launch(_matmul_kernel, programs, *args, BLOCK=SIDE, BLOCK_K=16, PRECISION=precision)
        return out
    block_d, block_p = block(D, SIDE), block(P, SIDE)
    block_j, block_rows = block(J, SIDE // block_d), SIDE // block_p
    tiles = blocks(J, block_j) * blocks(P, block_p) * blocks(D, block_d)
    launch(
        _small_kernel, blocks(rows, block_rows) * T * tiles, *args,
        BLOCK_ROWS=block_rows, BLOCK_J=block_j, BLOCK_P=block_p, BLOCK_D=block_d,
        UNROLL=1 if pose.dtype == torch.float64 else K,
    )  # fmt: skip
    return out
