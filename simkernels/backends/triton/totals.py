"""Weighted totals, with their gradient in the same call."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from simkernels.backends import closed_forms
from simkernels.backends import triton as backend
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.backends.panels import panels, total_by_panels
from simkernels.backends.triton import winners
from simkernels.backends.triton.by_class import add_table_gradient, fill_table, new_table
from simkernels.backends.triton.gradient import add_gradient
from simkernels.backends.triton.launch import int32, upload_together
from simkernels.backends.triton.walk import Pairs, class_layout, shared_classes
from simkernels.batch import Batch, Scalar
from simkernels.similarity import Phi

# The closed forms take dozens of launches. Up to this many multiply-adds, which is an estimate,
# one walk over the pairs is over sooner.
MAX_WORK_TO_WALK = 2**33


@triton.jit
def _weigh_classes(
    layout: tl.tuple, terms: tl.tuple, i: tl.tensor, j: tl.tensor, values: tl.tensor
) -> tl.tensor:
    own, row, column, with_self = terms
    a, b = tl.load(layout[0] + i), tl.load(layout[0] + j)
    between = tl.load(row + a)[:, None] * tl.load(column + b)[None, :]
    between += tl.load(column + a)[:, None] * tl.load(row + b)[None, :]
    weights = tl.where(a[:, None] == b[None, :], 2 * tl.load(own + a)[:, None], between)
    left_out = tl.where(tl.load(with_self) != 0, -1, i)
    return tl.where(left_out[:, None] == j[None, :], 0.0, weights)


@triton.jit
def _weigh_sides(
    layout: tl.tuple, terms: tl.tuple, i: tl.tensor, j: tl.tensor, values: tl.tensor
) -> tl.tensor:
    row_classes, row_own, row_other, classes, own, other = terms
    i, j = i[:, None], j[None, :]
    within, between = (
        tl.load(row_own + i) + tl.load(own + j),
        tl.load(row_other + i) * tl.load(other + j),
    )
    return tl.where(tl.load(row_classes + i) == tl.load(classes + j), within, between)


def weighted_total(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, weights: PairWeights
) -> Scalar:
    if x is not y:
        return _total_of_two_sides(x, y, phi, reduction, weights)
    total = _total_of_sums if reduction == Reduction.SUM else _total_of_maxima
    return total(x, phi, weights)


def _total_of_two_sides(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, weights: PairWeights
) -> Scalar:
    if reduction != Reduction.SUM:
        return total_by_panels(backend, x, y, phi, reduction, weights)
    if phi.has_closed_sums and x.rows.shape[0] * y.rows.numel() > MAX_WORK_TO_WALK:
        return closed_forms.weighted_sum(x, y, phi, weights)
    own, row, column = weights.arrays(x, y)
    row_classes, classes = shared_classes(x.groups, y.groups)
    by_row = own.repeat(x.groups.counts), row.repeat(x.groups.counts)
    by_column = np.zeros(len(classes)), column.repeat(y.groups.counts)
    terms = upload_together(x.rows, row_classes, *by_row, classes, *by_column)
    pairs = Pairs.of(x.rows, y.rows, phi)
    walk = pairs.walk()
    totals = x.rows.new_empty(walk.programs)
    add_gradient(pairs, walk, _weigh_sides, None, terms, x.grad, totals=totals)
    if y.grad is not None:
        pairs = pairs.flipped()
        add_gradient(pairs, pairs.walk(), _weigh_sides, None, terms[3:] + terms[:3], y.grad)
    return 2 * totals.sum()  # the walk halves them, as for a pair and its mirror image


def _total_of_sums(batch: Batch, phi: Phi, weights: PairWeights) -> Tensor:
    rows, groups = batch.rows, batch.groups
    count, width = rows.shape
    by_class = weights.arrays(batch, batch)
    within = not by_class[1].any()
    visited = int(groups.counts @ groups.counts) if within else count * count
    if phi.has_closed_sums and visited * width > MAX_WORK_TO_WALK:
        return closed_forms.weighted_sum(batch, batch, phi, weights)
    pairs = Pairs.of(rows, None, phi)
    walk = pairs.walk(within=groups if within else None)
    sent = upload_together(rows, *class_layout(groups), *by_class, int32(weights.with_self))
    layout, terms, totals = sent[:2], sent[2:], rows.new_empty(walk.programs)
    add_gradient(
        pairs, walk, _weigh_classes, layout, terms, batch.grad, within_classes=within, totals=totals
    )
    return totals.sum()


def _total_of_maxima(batch: Batch, phi: Phi, weights: PairWeights) -> Tensor:
    rows, groups, grad = batch.rows, batch.groups, batch.grad
    pairs = Pairs.of(rows, None, phi)
    pieces = list(panels(range(rows.shape[0]), len(groups), rows))
    bounds = (int32(panel.start, len(panel), len(panel)) for panel in pieces)
    sent = upload_together(rows, *class_layout(groups), *weights.arrays(batch, batch), *bounds)
    layout, by_class = sent[:2], sent[2:5]
    # Every panel uses the front of the same memory, as a flat array.
    table = new_table(rows, groups, Reduction.MAX, max(map(len, pieces)))
    upstream = table.values.new_empty(table.values.shape)
    total = None
    for panel, bound in zip(pieces, sent[5:], strict=True):
        walk = pairs.walk(panel)
        totals = rows.new_empty(walk.programs)
        fill_table(pairs, walk, layout, Reduction.MAX, table, (*by_class, upstream, totals))
        total = totals.sum() if total is None else total + totals.sum()
        if grad is None:
            continue
        if winners.are_few(groups):
            winners.add_gradient(batch, batch, phi, panel, table, upstream)
        else:
            add_table_gradient(pairs, layout, Reduction.MAX, panel, bound, table, upstream, grad)
    assert total is not None  # a batch has rows
    return total
