"""The gradient of any weighted sum of phi, which every gradient twin comes down to.

A twin supplies weigh(layout, terms, i, j, values): the weight of each pair in a tile, with that of
its mirror image added where x is y. A program then needs to write only its own rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from simkernels.backends.triton.centre import as_multiplied
from simkernels.backends.triton.launch import Kernel
from simkernels.backends.triton.phi import DOT, make_phi, phi_slope, phi_value
from simkernels.backends.triton.tile import classmates, differences, own_columns, own_rows, raw_tile
from simkernels.backends.triton.walk import Pairs, Walk

_HEAVY: set[object] = set()


@triton.jit
def _pull(
    weights: tl.tensor, columns: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if PRECISION == "tf32":
        # Tensor cores round a running sum towards zero, so it is kept outside them, as tf32x3
        # keeps it. The compiler would fold a plain addition back into the product.
        total = tl.fma(tl.dot(weights, tl.load(columns), input_precision=PRECISION), 1.0, total)
    else:
        total = tl.dot(
            weights, tl.load(columns), total, input_precision=PRECISION, out_dtype=total.dtype
        )
    return total


@Kernel
def _gradient(
    sides: tl.tuple,
    width: tl.int32,
    stride: tl.int32,
    square: tl.int32,
    kind: tl.int32,
    gain: tl.float64,
    decay: tl.float64,
    row_begin: tl.int32,
    row_end: tl.int32,
    column_begin: tl.int32,
    column_end: tl.int32,
    splits: tl.int32,
    layout: tl.tuple,  # or None
    within_classes: tl.int32,
    terms: tl.tuple,
    grad: tl.tensor,  # [rows, width], or one such for each split; or None
    split_size: tl.int64,
    totals: tl.tensor,  # [programs] or None
    weigh: tl.constexpr,
    IN_REGISTERS: tl.constexpr,  # whether the rows' gradient, two chunks at most, is held there
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    dtype: tl.constexpr = sides[0].dtype.element_ty
    pairs = sides, width, stride, square
    phi = make_phi(kind, gain, decay, dtype)
    i, real = own_rows(row_begin, row_end, splits, ROWS)
    if layout is not None:  # noqa: SIM102 (only the outer test is made at compile time)
        if within_classes != 0:
            column_begin, column_end = classmates(layout, i)
    begin, end = own_columns(column_begin, column_end, splits, COLUMNS)

    k = tl.arange(0, CHUNK)[None, :]
    if grad is not None:
        grad += (tl.program_id(0) % splits).to(tl.int64) * split_size
        grad += (i - row_begin).to(tl.int64) * width
    no_gradient = tl.where(kind == DOT, float("nan"), 0.0)  # at a distance of 0
    nothing = tl.full([ROWS, CHUNK], 0, dtype)
    first, second = nothing, nothing
    row_sums, total = tl.full([ROWS], 0, dtype), tl.full([ROWS], 0, dtype)
    for start in tl.range(begin, end, COLUMNS, disable_licm=True):
        places = start + tl.arange(0, COLUMNS)
        j = tl.minimum(places, end - 1)
        raw, direct = raw_tile(pairs, phi, i, j, DEPTH, PRECISION)
        values = phi_value(phi, raw)
        weights = tl.where((places < end)[None, :], weigh(layout, terms, i, j, values), 0.0)
        if totals is not None:
            total += tl.sum(weights * values, 1)
        if grad is not None:
            weights *= phi_slope(phi, values)
            weights = tl.where(raw == no_gradient, 0.0, weights)
            if direct != 0:
                # The barriers fix the order in which different threads add to one entry.
                tl.debug_barrier()
                for at in range(width):
                    pull = tl.sum(weights * differences(pairs, i, j, at), 1)
                    tl.atomic_add(grad + at, pull, real, sem="relaxed")
                tl.debug_barrier()
            else:
                weights = as_multiplied(weights, PRECISION)
                row_sums += tl.sum(weights, 1)
                columns = sides[4] + j.to(tl.int64)[:, None] * stride + k
                if IN_REGISTERS:
                    first = _pull(weights, columns, first, PRECISION)
                    if width > CHUNK:
                        second = _pull(weights, columns + CHUNK, second, PRECISION)
                else:
                    for at in tl.range(0, width, CHUNK, disable_licm=True):
                        pulls = _pull(weights, columns + at, nothing, PRECISION)
                        inside = real[:, None] & (at + k < width)
                        tl.atomic_add(grad[:, None] + at + k, pulls, inside, sem="relaxed")

    if totals is not None:
        # Each pair was weighed together with its mirror image.
        tl.store(totals + tl.program_id(0), tl.sum(tl.where(real, total, 0.0), 0) / 2)
    if grad is not None:
        tl.debug_barrier()
        own = sides[1] + i.to(tl.int64)[:, None] * stride + k
        row_sums = tl.where(kind == DOT, 0.0, row_sums)[:, None]
        for at in tl.range(0, width, CHUNK, num_stages=1, disable_licm=True):
            pulls = tl.where(at == 0, first, second) - row_sums * tl.load(own + at)
            inside = real[:, None] & (at + k < width)
            tl.atomic_add(grad[:, None] + at + k, pulls, inside, sem="relaxed")


def heavy(weigh: triton.JITFunction) -> triton.JITFunction:
    """Marks a `weigh` with two exponentials a pair, which fits registers on half the columns."""
    _HEAVY.add(weigh.fn)
    return weigh


def add_gradient(
    pairs: Pairs,
    walk: Walk,
    weigh: triton.JITFunction,
    layout: tuple[Tensor, ...] | None,
    terms: tuple[Tensor, ...],
    grad: Tensor | None,
    *,
    within_classes: bool = False,
    totals: Tensor | None = None,
) -> None:
    """Adds to the walk's rows of `grad`. `totals` gets each program's part of the sum itself."""
    own = grad
    if grad is not None and len(walk.rows) != grad.shape[0]:
        own = grad[walk.rows.start : walk.rows.stop]
    # The programs that share a block of rows finish in any order, so each may need its own copy.
    copies = None
    if own is not None and walk.splits > 1 and torch.are_deterministic_algorithms_enabled():
        copies = own.new_zeros(walk.splits, *own.shape)
    tiles = pairs.tiles
    columns = tiles.few_columns
    if weigh.fn in _HEAVY:
        columns = max(16, columns // 2)  # a product takes no fewer
    in_registers = grad is not None and grad.shape[1] <= 2 * tiles.chunk
    pairs.run(
        _gradient,
        walk,
        layout=layout,
        within_classes=int(within_classes),
        terms=terms,
        grad=own if copies is None else copies,
        split_size=0 if copies is None else copies.stride(0),
        totals=totals,
        weigh=weigh,
        IN_REGISTERS=in_registers,
        COLUMNS=tiles.columns if grad is None else columns,
        # A chunk that goes to memory needs registers for its addresses too.
        CHUNK=tiles.chunk if in_registers else tiles.chunk // 2,
    )
    if own is not None and copies is not None:
        own += copies.sum(0)
