"""Each row's sum or logsumexp over the rest of its class, and over the other classes."""

import triton
import triton.language as tl
from torch import Tensor

from simkernels.backends.contract import Reduction
from simkernels.backends.triton.gradient import add_gradient, heavy
from simkernels.backends.triton.launch import Kernel, int32, upload_together
from simkernels.backends.triton.phi import (
    LOGSUMEXP,
    add_exponentials,
    make_phi,
    phi_value,
    share_of,
)
from simkernels.backends.triton.tile import own_columns, own_rows, raw_tile
from simkernels.backends.triton.walk import Pairs, class_layout
from simkernels.batch import Batch
from simkernels.similarity import Phi


@Kernel
def _row_reduce(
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
    reduction: tl.int32,
    out: tl.tensor,  # [splits, 2, n]
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    pairs = sides, width, stride, square
    phi = make_phi(kind, gain, decay, dtype)
    i, real = own_rows(row_begin, row_end, splits, ROWS)
    begin, end = own_columns(column_begin, column_end, splits, COLUMNS)
    classes = tl.load(layout[0] + i)

    own, other = tl.full([ROWS], 0, dtype), tl.full([ROWS], 0, dtype)
    own_peak = tl.full([ROWS], float("-inf"), dtype)
    other_peak = own_peak
    for start in tl.range(begin, end, COLUMNS, disable_licm=True):
        places = start + tl.arange(0, COLUMNS)
        j = tl.minimum(places, end - 1)
        raw, _direct = raw_tile(pairs, phi, i, j, DEPTH, PRECISION)
        values = phi_value(phi, raw)
        counted = (places < end)[None, :] & (i[:, None] != j[None, :])
        same = classes[:, None] == tl.load(layout[0] + j)[None, :]
        if reduction == LOGSUMEXP:
            values = tl.where(counted, values, float("-inf"))
            own_peak, own = add_exponentials(own_peak, own, tl.where(same, values, float("-inf")))
            values = tl.where(same, float("-inf"), values)
            other_peak, other = add_exponentials(other_peak, other, values)
        else:
            values = tl.where(counted, values, 0.0)
            own += tl.sum(tl.where(same, values, 0.0), 1)
            other += tl.sum(tl.where(same, 0.0, values), 1)

    if reduction == LOGSUMEXP:
        own, other = own_peak + tl.log(own), other_peak + tl.log(other)
    out += (tl.program_id(0) % splits).to(tl.int64) * 2 * row_end + i
    tl.store(out, own, real)
    tl.store(out + row_end, other, real)


@triton.jit
def _by_part(parts: tl.tensor, count: tl.tensor, rows: tl.tensor, same: tl.tensor) -> tl.tensor:
    return tl.where(same, tl.load(parts + rows), tl.load(parts + count + rows))


@heavy
@triton.jit
def _weigh_rows(
    layout: tl.tuple, terms: tl.tuple, i: tl.tensor, j: tl.tensor, values: tl.tensor
) -> tl.tensor:
    results, upstream, settings = terms
    count, reduction = tl.load(settings), tl.load(settings + 1)
    same = tl.load(layout[0] + i)[:, None] == tl.load(layout[0] + j)[None, :]
    straight = _by_part(upstream, count, i[:, None], same)
    mirrored = _by_part(upstream, count, j[None, :], same)
    if reduction == LOGSUMEXP:
        straight *= share_of(_by_part(results, count, i[:, None], same), values)
        mirrored *= share_of(_by_part(results, count, j[None, :], same), values)
    return tl.where(i[:, None] == j[None, :], 0.0, straight + mirrored)


def row_reduce(batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
    rows, groups = batch.rows, batch.groups
    pairs = Pairs.of(rows, None, phi)
    walk = pairs.walk()
    parts = rows.new_empty(walk.splits, 2, rows.shape[0])
    layout = upload_together(rows, *class_layout(groups))
    pairs.run(_row_reduce, walk, layout=layout, reduction=int(reduction), out=parts)
    return parts.sum(0) if reduction == Reduction.SUM else parts.logsumexp(0)


def row_reduce_grad(
    batch: Batch, phi: Phi, reduction: Reduction, values: Tensor, upstream: Tensor
) -> None:
    rows, grad = batch.rows, batch.grad
    pairs = Pairs.of(rows, None, phi)
    sent = upload_together(rows, *class_layout(batch.groups), int32(rows.shape[0], reduction))
    add_gradient(pairs, pairs.walk(), _weigh_rows, sent[:2], (values, upstream, sent[2]), grad)
