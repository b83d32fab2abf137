"""The product of a panel of weights with packed rows, added to the rows' weighted sums.

torch can add a product of float16 matrices to a float32 one only in its newest releases, and
would need three products and no long sum for split operands.
"""

import triton
import triton.language as tl

from simkernels.backends.triton.launch import Kernel
from simkernels.backends.triton.losses import layout
from simkernels.backends.triton.losses.logits import load_parts
from simkernels.backends.triton.tile import own_columns


@triton.jit
def add_weighted(
    weights: tl.tuple, y: tl.tuple, total: tl.tensor, SPLIT: tl.constexpr
) -> tl.tensor:
    """total + weights @ y, from the high and low parts of each."""
    if SPLIT:
        small = tl.dot(weights[0], y[1], tl.dot(weights[1], y[0]) * (1 / layout.LOW_UNIT))
        return total + tl.dot(weights[0], y[0], small)
    else:
        return tl.dot(weights[0], y[0], total)


@Kernel
def add_panel(
    packed: tl.tensor,
    panel: tl.tensor,  # [parts, height, length]
    grad: tl.tensor,
    padded: tl.int32,
    stride: tl.int32,
    height: tl.int32,
    length: tl.int32,
    panel_row: tl.int32,  # the row and the column of the panel's first weight
    panel_column: tl.int32,
    row_begin: tl.int32,  # of the sums
    column_begin: tl.int32,  # of their terms
    column_end: tl.int32,
    chunks: tl.int32,
    splits: tl.int32,
    TURNED: tl.constexpr,  # whether the sums are those of the panel's columns
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    block = tl.program_id(0) // splits
    row_start, at = (row_begin // ROWS + block // chunks) * ROWS, block % chunks * DEPTH
    begin, end = own_columns(column_begin, column_end, splits, COLUMNS)
    length, panel_column = length // 16 * 16, panel_column // 16 * 16  # tells of the alignment
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    within = j * length + i if TURNED else i * length + j
    rows, low_part = (packed, packed, padded, stride, 0.0), height.to(tl.int64) * length

    total = tl.zeros([ROWS, DEPTH], tl.float32)
    weight_sums = tl.zeros([ROWS, layout.EXTRA_COLUMNS], tl.float32)
    ones = tl.full([COLUMNS, layout.EXTRA_COLUMNS], 1.0, tl.float16)
    for step in range(begin // COLUMNS, end // COLUMNS):
        start = step * COLUMNS
        down, across = (start, row_start) if TURNED else (row_start, start)
        corner = panel + (tl.cast(down - panel_row, tl.int64) * length + (across - panel_column))
        high = tl.load(corner + within)
        low = tl.load(corner + low_part + within) if SPLIT else high
        y = load_parts(rows, start, at, COLUMNS, DEPTH, SPLIT)
        total = add_weighted((high, low), y, total, SPLIT)
        if SPLIT:
            weight_sums += tl.dot(high, ones, tl.dot(low, ones) * (1 / layout.LOW_UNIT))

    grad += (row_start + i).to(tl.int64) * stride
    tl.atomic_add(grad + at + tl.arange(0, DEPTH)[None, :], total, sem="relaxed")
    if SPLIT:
        extra = tl.arange(0, layout.EXTRA_COLUMNS)[None, :]
        is_first = extra + at == 0
        tl.atomic_add(
            grad + stride - layout.EXTRA_COLUMNS + extra, weight_sums, is_first, sem="relaxed"
        )
