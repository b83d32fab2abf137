"""Each row's sum, maximum or logsumexp over each class."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from simkernels.backends.contract import Reduction, Table
from simkernels.backends.triton import winners
from simkernels.backends.triton.gradient import add_gradient, heavy
from simkernels.backends.triton.launch import Kernel, int32, upload_together
from simkernels.backends.triton.phi import (
    LOGSUMEXP,
    MAX,
    RBF,
    SUM,
    add_exponentials,
    make_phi,
    phi_value,
    share_of,
)
from simkernels.backends.triton.tile import own_columns, own_rows, raw_tile
from simkernels.backends.triton.walk import Pairs, Walk, class_layout
from simkernels.batch import Batch, Groups
from simkernels.similarity import Phi


@triton.jit
def _next_class(layout: tl.tuple, row: tl.tensor) -> tl.tensor:
    """The first row, from this one on, that begins a class. The end of the batch counts as one."""
    classes, offsets = layout
    return tl.load(offsets + tl.load(classes + row - 1, row > 0, -1) + 1)


@Kernel
def _class_reduce(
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
    layout: tl.tuple,
    values: tl.tensor,  # [K, R]
    winners: tl.tensor,  # [K, R], for MAX
    weighting: tl.tuple,  # None, or own [K], row [K], column [K]; weights [K, R], totals [programs]
    REDUCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    dtype: tl.constexpr = values.dtype.element_ty
    classes, offsets = layout
    pairs = sides, width, stride, square
    phi = make_phi(kind, gain, decay, dtype)
    i, real = own_rows(row_begin, row_end, splits, ROWS)
    # A program takes whole classes, so that no result has to be merged with another's.
    begin, end = own_columns(column_begin, column_end, splits, COLUMNS)
    begin, end = _next_class(layout, begin), _next_class(layout, end)
    # phi is monotonic, so a maximum needs it only for the winner.
    sign = tl.where((phi[1] >= 0) != (kind == RBF), 1.0, -1.0).to(dtype)

    peak, total = tl.full([ROWS], float("-inf"), dtype), tl.full([ROWS], 0, dtype)
    winner, weighted = tl.full([ROWS], 0, tl.int32), tl.full([ROWS], 0, dtype)
    for start in tl.range(begin, end, COLUMNS, disable_licm=True):
        j, stop = start + tl.arange(0, COLUMNS), tl.minimum(start + COLUMNS, end)
        raw, _direct = raw_tile(pairs, phi, i, tl.minimum(j, end - 1), DEPTH, PRECISION)
        terms = sign * raw if REDUCTION == MAX else phi_value(phi, raw)
        for c in range(tl.load(classes + start), tl.load(classes + stop - 1) + 1):
            first, last = tl.load(offsets + c), tl.load(offsets + c + 1) - 1
            inside = ((j >= first) & (j <= last))[None, :]
            if REDUCTION == MAX:
                keys = tl.where(inside, terms, float("-inf"))
                best = tl.max(keys, 1)
                place = tl.min(tl.where(keys == best[:, None], j[None, :], last), 1)
                winner = tl.where(best > peak, place, winner)
                peak = tl.maximum(peak, best)
            elif REDUCTION == LOGSUMEXP:
                peak, total = add_exponentials(peak, total, tl.where(inside, terms, float("-inf")))
            else:
                total += tl.sum(tl.where(inside, terms, 0.0), 1)

            if last < stop:
                entry = tl.cast(c, tl.int64) * (row_end - row_begin) + (i - row_begin)
                if REDUCTION == MAX:
                    total = phi_value(phi, sign * peak)
                    # Where no key is above -inf, `winner` is still that of an earlier class.
                    tl.store(winners + entry, tl.maximum(winner, first), real)
                elif REDUCTION == LOGSUMEXP:
                    total = peak + tl.log(total)
                tl.store(values + entry, total, real)
                if weighting is not None:
                    own, row, column, weights, _totals = weighting
                    mine = tl.load(classes + i)
                    between = tl.load(row + mine) * tl.load(column + c)
                    weight = tl.where(mine == c, tl.load(own + c), between)
                    tl.store(weights + entry, weight, real)
                    weighted += weight * total
                peak, total = tl.full([ROWS], float("-inf"), dtype), tl.full([ROWS], 0, dtype)
    if weighting is not None:
        tl.store(weighting[4] + tl.program_id(0), tl.sum(tl.where(real, weighted, 0.0), 0))


@triton.jit
def _one_way(
    classes: tl.tensor,
    terms: tl.tuple,
    row: tl.tensor,
    member: tl.tensor,
    values: tl.tensor,
    REDUCTION: tl.constexpr,
    MIRRORED: tl.constexpr,
) -> tl.tensor:
    """The weight of phi(row, member) through the row's entry for the member's class."""
    found, upstream, panel = terms
    place, size = row - tl.load(panel), tl.load(panel + 1 + MIRRORED)
    inside = (place >= 0) & (place < size)
    # With two sides only one direction counts, and in the other `member` is no row of `classes`.
    classes += tl.where(size > 0, member, 0)
    entry = tl.load(classes).to(tl.int64) * size + tl.where(inside, place, 0)
    if REDUCTION == MAX:
        weights = tl.load(upstream + entry, tl.load(found + entry) == member, 0.0)
    else:
        weights = tl.load(upstream + entry)
    if REDUCTION == LOGSUMEXP:
        weights *= share_of(tl.load(found + entry), values)
    return tl.where(inside, weights, 0.0)


@triton.jit
def _weigh_sums(
    layout: tl.tuple, terms: tl.tuple, i: tl.tensor, j: tl.tensor, values: tl.tensor
) -> tl.tensor:
    straight = _one_way(layout[0], terms, i[:, None], j[None, :], values, SUM, 0)
    return straight + _one_way(layout[0], terms, j[None, :], i[:, None], values, SUM, 1)


@triton.jit
def _weigh_winners(
    layout: tl.tuple, terms: tl.tuple, i: tl.tensor, j: tl.tensor, values: tl.tensor
) -> tl.tensor:
    straight = _one_way(layout[0], terms, i[:, None], j[None, :], values, MAX, 0)
    return straight + _one_way(layout[0], terms, j[None, :], i[:, None], values, MAX, 1)


@heavy
@triton.jit
def _weigh_shares(
    layout: tl.tuple, terms: tl.tuple, i: tl.tensor, j: tl.tensor, values: tl.tensor
) -> tl.tensor:
    straight = _one_way(layout[0], terms, i[:, None], j[None, :], values, LOGSUMEXP, 0)
    return straight + _one_way(layout[0], terms, j[None, :], i[:, None], values, LOGSUMEXP, 1)


_WEIGH = {
    Reduction.SUM: _weigh_sums,
    Reduction.MAX: _weigh_winners,
    Reduction.LOGSUMEXP: _weigh_shares,
}


def fill_table(
    pairs: Pairs,
    walk: Walk,
    layout: tuple[Tensor, ...],
    reduction: Reduction,
    table: Table,
    weighting: tuple[Tensor, ...] | None = None,
) -> None:
    pairs.run(
        _class_reduce,
        walk,
        layout=layout,
        values=table.values,
        winners=table.winners,
        weighting=weighting,
        REDUCTION=int(reduction),
    )


def add_table_gradient(
    pairs: Pairs,
    layout: tuple[Tensor, ...],
    reduction: Reduction,
    panel: range,
    bounds: Tensor,  # the panel's start; its length for the rows and the columns, or 0
    table: Table,
    upstream: Tensor,
    grad: Tensor,
) -> None:
    terms = _terms(table, upstream, bounds)
    add_gradient(pairs, pairs.walk(panel), _WEIGH[reduction], layout, terms, grad)
    # The rows outside the panel take part only as members of their classes.
    for others in (range(panel.start), range(panel.stop, grad.shape[0])):
        if others and pairs.x is pairs.y:
            add_gradient(pairs, pairs.walk(others, panel), _WEIGH[reduction], layout, terms, grad)


def _terms(table: Table, upstream: Tensor, bounds: Tensor) -> tuple[Tensor, ...]:
    return table.values if table.winners is None else table.winners, upstream, bounds


def new_table(rows: Tensor, groups: Groups, reduction: Reduction, length: int) -> Table:
    values = rows.new_empty(len(groups), length)
    is_max = reduction == Reduction.MAX
    return Table(values, torch.empty_like(values, dtype=torch.int32) if is_max else None)


def class_reduce(x: Batch, y: Batch, phi: Phi, reduction: Reduction, panel: range) -> Table:
    table = new_table(x.rows, y.groups, reduction, len(panel))
    pairs = Pairs.of(x.rows, None if x is y else y.rows, phi)
    layout = upload_together(x.rows, *class_layout(y.groups))
    fill_table(pairs, pairs.walk(panel), layout, reduction, table)
    return table


def class_reduce_grad(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, panel: range, table: Table, upstream: Tensor
) -> None:
    if not upstream.numel() or (x.grad is None and y.grad is None):
        return
    if reduction == Reduction.MAX and winners.are_few(y.groups):
        winners.add_gradient(x, y, phi, panel, table, upstream)
        return
    size = len(panel)
    directions = int32(panel.start, size, size * (x is y)), int32(panel.start, 0, size)
    sent = upload_together(x.rows, *class_layout(y.groups), *directions)
    pairs, layout = Pairs.of(x.rows, None if x is y else y.rows, phi), sent[:2]
    if x.grad is not None:
        add_table_gradient(pairs, layout, reduction, panel, sent[2], table, upstream, x.grad)
    if y is not x and y.grad is not None:
        pairs, terms = pairs.flipped(), _terms(table, upstream, sent[3])
        add_gradient(pairs, pairs.walk(None, panel), _WEIGH[reduction], layout, terms, y.grad)
