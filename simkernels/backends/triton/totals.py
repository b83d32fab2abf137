"""Weighted totals, with their gradient in the same call."""

import triton
import triton.language as tl
from torch import Tensor

from simkernels.backends import closed_forms, reference
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.backends.panels import panels
from simkernels.backends.triton import winners
from simkernels.backends.triton.by_class import add_table_gradient, fill_table, new_table
from simkernels.backends.triton.gradient import add_gradient
from simkernels.backends.triton.launch import int32, upload_together
from simkernels.backends.triton.walk import Pairs, class_layout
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


def weighted_total(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, weights: PairWeights
) -> Scalar:
    if x is not y:
        return reference.weighted_total(x, y, phi, reduction, weights)
    total = _total_of_sums if reduction == Reduction.SUM else _total_of_maxima
    return total(x, phi, weights)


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
    bounds = (int32(panel.start, len(panel)) for panel in pieces)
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
            winners.add_gradient(rows, len(groups), phi, panel, table, upstream, grad)
        else:
            add_table_gradient(pairs, layout, Reduction.MAX, panel, bound, table, upstream, grad)
    assert total is not None  # a batch has rows
    return total
