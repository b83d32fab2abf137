"""Log-determinants of class blocks: build them all, invert them in place, and walk them again."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from simkernels.backends import reference
from simkernels.backends.contract import Factoring
from simkernels.backends.panels import size_buckets
from simkernels.backends.smaller_side import SmallerSide, stacked_grams
from simkernels.backends.triton.cholesky import cholesky_logdet, invert_small, largest_in_registers
from simkernels.backends.triton.gradient import add_gradient
from simkernels.backends.triton.launch import Kernel, upload_together
from simkernels.backends.triton.phi import make_phi, phi_value
from simkernels.backends.triton.tile import classmates, own_columns, own_rows, raw_tile
from simkernels.backends.triton.walk import Pairs, class_layout
from simkernels.batch import Batch, Groups, Integers
from simkernels.similarity import Kind, Phi


@Kernel
def _build_blocks(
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
    origins: tl.tensor,  # [n]: the pair (i, j) of one class is at blocks[origins[i] + j]
    jitter: tl.tensor,  # [1]
    blocks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    pairs = sides, width, stride, square
    phi = make_phi(kind, gain, decay, blocks.dtype.element_ty)
    i, real = own_rows(row_begin, row_end, splits, ROWS)
    column_begin, column_end = classmates(layout, i)
    begin, end = own_columns(column_begin, column_end, splits, COLUMNS)
    classes = tl.load(layout[0] + i)
    diagonal = tl.load(jitter)
    blocks += tl.load(origins + i)[:, None]
    for start in tl.range(begin, end, COLUMNS, disable_licm=True):
        places = start + tl.arange(0, COLUMNS)
        j = tl.minimum(places, end - 1)
        raw, _direct = raw_tile(pairs, phi, i, j, DEPTH, PRECISION)
        values = phi_value(phi, raw) + tl.where(i[:, None] == j[None, :], diagonal, 0.0)
        same = classes[:, None] == tl.load(layout[0] + places, places < end, -1)[None, :]
        tl.store(blocks + places[None, :], values, real[:, None] & same)


@triton.jit
def _weigh_inverses(
    layout: tl.tuple, terms: tl.tuple, i: tl.tensor, j: tl.tensor, values: tl.tensor
) -> tl.tensor:
    inverses, origins, weight = terms
    classes = tl.load(layout[0] + i)
    same = classes[:, None] == tl.load(layout[0] + j)[None, :]
    entries = tl.load(inverses + tl.load(origins + i)[:, None] + j[None, :], same, 0.0)
    return 2 * tl.load(weight) * entries


def _arrange(groups: Groups, limit: int) -> tuple[Integers, Integers, list[Integers]]:
    """Where each class's block starts in a flat array and how long its side is, and the buckets.

    The classes of more than `limit` rows are in buckets, each padded into a stack of matrices.
    """
    is_large = groups.counts > limit
    buckets = [bucket for bucket, _ in size_buckets(groups, np.flatnonzero(is_large))]
    sides = groups.counts.copy()
    for bucket in buckets:
        sides[bucket] = sides[bucket].max()
    order = np.concatenate([*buckets, np.flatnonzero(~is_large)])
    areas = sides[order] ** 2
    starts = np.empty_like(sides)
    starts[order] = areas.cumsum() - areas
    return starts, sides, buckets


def _by_rows(batch: Batch, phi: Phi, how: Factoring) -> Tensor:
    rows, groups, grad = batch.rows, batch.groups, batch.grad
    if not len(groups):
        return rows.new_empty(0)
    if phi.kind == Kind.DOT and groups.counts.min() == groups.largest:
        # A walk would give a wide class to one program, where a library product splits the width.
        stack = rows.view(len(groups), groups.largest, -1)
        stacked_grad = None if grad is None else grad.view_as(stack)
        return stacked_grams(cholesky_logdet, stack, stacked_grad, phi.gain, how)

    starts, sides, buckets = _arrange(groups, largest_in_registers(rows))
    classes, offsets = class_layout(groups)
    firsts = groups.offsets[classes]
    origins = starts[classes] + (np.arange(len(classes)) - firsts) * sides[classes] - firsts
    jitter, weight = np.array([how[:2]], np.float64).T
    sent = upload_together(rows, classes, offsets, origins, jitter, weight, starts, sides, *buckets)
    layout, (row_origins, sent_jitter, sent_weight) = sent[:2], sent[2:5]

    blocks = rows.new_empty(int(sides @ sides))
    stacks = []
    for bucket in buckets:
        start, side = int(starts[bucket[0]]), int(sides[bucket[0]])
        stacks.append(blocks[start : start + len(bucket) * side * side].view(-1, side, side))
        stacks[-1].zero_().diagonal(dim1=1, dim2=2).fill_(1)  # padding adds log(1)
    # Inverting a block magnifies its errors, so TF32 alone is never enough.
    pairs = Pairs.of(rows, None, phi, allow_tf32=False)
    walk = pairs.walk(within=groups)
    pairs.run(
        _build_blocks,
        walk,
        layout=layout,
        origins=row_origins,
        jitter=sent_jitter,
        blocks=blocks,
        COLUMNS=pairs.tiles.few_columns,
    )

    logdets = invert_small(blocks, sent[5], sent[6], len(groups), how.min_pivot)
    for stack, bucket_classes in zip(stacks, sent[7:], strict=True):
        inverses = None if grad is None else stack
        logdets[bucket_classes] = reference.cholesky_logdet(stack, how.min_pivot, inverses)
    if grad is not None:
        terms = (blocks, row_origins, sent_weight)
        add_gradient(pairs, walk, _weigh_inverses, layout, terms, grad, within_classes=True)
    return logdets


ragged_logdet = SmallerSide(_by_rows, cholesky_logdet).ragged_logdet
