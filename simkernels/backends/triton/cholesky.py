"""Log-determinants and inverses of many small matrices, each held in one program's registers."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from simkernels.backends import reference
from simkernels.backends.triton.launch import Kernel, upload_together


def largest_in_registers(like: Tensor) -> int:
    """A larger matrix goes to torch.linalg."""
    return 128 if like.dtype == torch.float32 else 64


@triton.jit
def invert_in_registers(
    matrix: tl.tensor, side: tl.tensor, min_pivot: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Gauss-Jordan elimination in place. Its pivots are the squares of Cholesky's diagonal."""
    index = tl.arange(0, TILE)
    i, j = index[:, None], index[None, :]
    size = tl.load(side).to(tl.int32)
    a = tl.load(matrix + i * size + j, (i < size) & (j < size), 0.0)
    # Each entry of the diagonal gives way to its pivot, since two vectors would spill registers.
    pivots = tl.where(index < size, tl.sum(tl.where(i == j, a, 0.0), 0), 1.0)
    for k in range(size):
        row, column = tl.sum(tl.where(i == k, a, 0.0), 0), tl.sum(tl.where(j == k, a, 0.0), 1)
        pivot = tl.sum(tl.where(index == k, row, 0.0), 0)
        sound = pivot > tl.maximum(min_pivot * pivots, 0.0)
        pivots = tl.where(index == k, tl.where(sound, pivot, float("nan")), pivots)
        row = (tl.where(index == k, 1.0, row) / pivot)[None, :]
        a = tl.where(i == k, row, tl.fma(-column[:, None], row, tl.where(j == k, 0.0, a)))
    # Read again, or every entry's address would be kept in registers through the loop.
    size = tl.load(side, volatile=True).to(tl.int32)
    tl.store(matrix + i * size + j, a, (i < size) & (j < size))
    return tl.sum(tl.log(pivots), 0)


@Kernel
def _factor(
    blocks: tl.tensor,
    starts: tl.tensor,  # [K]
    sizes: tl.tensor,  # [K]
    logdets: tl.tensor,  # [K]
    min_pivot: tl.float64,
    LARGEST: tl.constexpr,
) -> None:
    c = tl.program_id(0)
    matrix, size = blocks + tl.load(starts + c), tl.load(sizes + c)
    share = tl.full([], min_pivot, blocks.dtype.element_ty)
    # The tile is chosen here and not on the host, so that new class sizes compile nothing.
    if size <= LARGEST:
        if size <= LARGEST // 4:
            logdet = invert_in_registers(matrix, sizes + c, share, LARGEST // 4)
        elif size <= LARGEST // 2:
            logdet = invert_in_registers(matrix, sizes + c, share, LARGEST // 2)
        else:
            logdet = invert_in_registers(matrix, sizes + c, share, LARGEST)
        tl.store(logdets + c, logdet)


def invert_small(
    blocks: Tensor, starts: Tensor, sizes: Tensor, count: int, min_pivot: float
) -> Tensor:
    """Inverts the blocks that fit in registers, and leaves the results of the others unset."""
    logdets = blocks.new_empty(count)
    _factor.launch(
        count,
        blocks,
        blocks=blocks,
        starts=starts,
        sizes=sizes,
        logdets=logdets,
        min_pivot=min_pivot,
        LARGEST=largest_in_registers(blocks),
        num_warps=8,
    )
    return logdets


def cholesky_logdet(matrices: Tensor, min_pivot: float, inverses: Tensor | None) -> Tensor:
    count, size, _ = matrices.shape
    if size > largest_in_registers(matrices) or not matrices.numel():
        return reference.cholesky_logdet(matrices, min_pivot, inverses)
    symmetric = torch.mul(matrices, 0.5, out=inverses).add_(matrices.mT, alpha=0.5)
    starts, sizes = upload_together(matrices, size * size * np.arange(count), np.full(count, size))
    return invert_small(symmetric, starts, sizes, count, min_pivot)
