"""Rows into class order and unit length, and their gradient back: one kernel each."""

import torch
import triton.language as tl
from torch import Tensor

from simkernels.backends.contract import Gathered
from simkernels.backends.triton.device import ceil_div
from simkernels.backends.triton.launch import Kernel
from simkernels.batch import Integers, upload

_ROWS, _CHUNK = 16, 128


@Kernel
def _gather(
    source: tl.tensor,  # [size, width]
    order: tl.tensor,  # [count] or None
    rows: tl.tensor,  # [count, width]
    inverse_lengths: tl.tensor,  # [count] or None
    guard: tl.tensor,
    count: tl.int32,
    width: tl.int32,
    TINY: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    dtype: tl.constexpr = rows.dtype.element_ty
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, CHUNK)[None, :]
    real = i < count
    place = i if order is None else tl.load(order + i, real, 0)
    source += place[:, None] * width + k
    rows += i[:, None] * width + k

    peak = tl.full([ROWS], 0, dtype)
    for at in range(0, width, CHUNK):
        inside = real[:, None] & (at + k < width)
        entries = tl.load(source + at, inside, 0.0).to(dtype)
        sizes = tl.where(entries == entries, tl.abs(entries), float("inf"))
        peak = tl.maximum(peak, tl.max(sizes, 1))
        if inverse_lengths is None:
            tl.store(rows + at, entries, inside)
    if tl.max(peak, 0) == float("inf"):
        tl.store(guard, tl.max(peak, 0) * 0)

    if inverse_lengths is not None:
        # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
        nonzero = peak >= tl.full([], TINY, dtype)
        peak = tl.where(nonzero, peak, 1.0)
        squares = tl.full([ROWS], 0, dtype)
        for at in range(0, width, CHUNK):
            inside = real[:, None] & (at + k < width)
            entries = tl.load(source + at, inside, 0.0).to(dtype) / peak[:, None]
            squares += tl.sum(entries * entries, 1)
        scale = tl.where(nonzero, 1 / tl.sqrt(squares), 0.0)
        tl.store(inverse_lengths + i, scale / peak, real)
        for at in range(0, width, CHUNK):
            inside = real[:, None] & (at + k < width)
            entries = tl.load(source + at, inside, 0.0).to(dtype) / peak[:, None]
            tl.store(rows + at, entries * scale[:, None], inside)


@Kernel
def _scatter(
    grad: tl.tensor,  # [count, width]
    scale: tl.tensor,
    order: tl.tensor,  # [count] or None
    rows: tl.tensor,  # [count, width]
    inverse_lengths: tl.tensor,  # [count] or None
    out: tl.tensor,  # [size, width]
    count: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, CHUNK)[None, :]
    real = i < count
    place = i if order is None else tl.load(order + i, real, 0)
    grad += i[:, None] * width + k
    rows += i[:, None] * width + k
    out += place[:, None] * width + k

    factor = tl.load(scale)
    if inverse_lengths is not None:
        factor *= tl.load(inverse_lengths + i, real, 0.0)[:, None]
        along = tl.full([ROWS], 0, grad.dtype.element_ty)
        for at in range(0, width, CHUNK):
            inside = real[:, None] & (at + k < width)
            along += tl.sum(tl.load(grad + at, inside, 0.0) * tl.load(rows + at, inside, 0.0), 1)
    for at in range(0, width, CHUNK):
        inside = real[:, None] & (at + k < width)
        entries = tl.load(grad + at, inside, 0.0)
        if inverse_lengths is not None:
            entries -= along[:, None] * tl.load(rows + at, inside, 0.0)
        tl.store(out + at, entries * factor, inside)


def gather(
    z: Tensor, order: Integers | None, unit_length: bool, with_grad: bool = False
) -> Gathered:
    count, width = z.shape[0] if order is None else len(order), z.shape[1]
    rows = z.new_empty(count, width, dtype=torch.promote_types(z.dtype, torch.float32))
    inverse_lengths = rows.new_empty(count) if unit_length else None
    grad = torch.zeros_like(rows) if with_grad else None
    gathered = Gathered(rows, inverse_lengths, rows.new_ones(()), grad)
    _gather.launch(
        ceil_div(count, _ROWS),
        rows,
        source=z.contiguous(),
        order=None if order is None else upload(order, rows),
        rows=rows,
        inverse_lengths=gathered.inverse_lengths,
        guard=gathered.guard,
        count=count,
        width=width,
        TINY=torch.finfo(rows.dtype).tiny,
        ROWS=_ROWS,
        CHUNK=_CHUNK,
    )
    return gathered


def scatter(
    grad: Tensor, scale: Tensor, gathered: Gathered, order: Integers | None, size: int
) -> Tensor:
    count, width = grad.shape
    out = grad.new_empty(size, width) if count == size else grad.new_zeros(size, width)
    _scatter.launch(
        ceil_div(count, _ROWS),
        grad,
        grad=grad,
        scale=scale,
        order=None if order is None else upload(order, grad),
        rows=gathered.rows,
        inverse_lengths=gathered.inverse_lengths,
        out=out,
        count=count,
        width=width,
        ROWS=_ROWS,
        CHUNK=_CHUNK,
    )
    return out
