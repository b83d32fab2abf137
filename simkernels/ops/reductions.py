"""Reductions of phi over a sorted batch.

Functions named `*_total` are terms of an objective: they add their gradient to `batch.grad`.
The others are differentiable.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from simkernels.backends import backend_for, closed_forms
from simkernels.backends.contract import Memo, PairWeights, Reduction, Table
from simkernels.backends.panels import Weigh, panels, total_by_panels
from simkernels.batch import Array, Batch, Floats, Groups, Scalar, summed, upload
from simkernels.ops.autograd import differentiable
from simkernels.similarity import Kind, Phi


def weighted_total(
    batch: Batch, phi: Phi, reduction: Reduction, weights: PairWeights | Weigh
) -> Scalar:
    """The sum over rows i and classes c of weight(i, c) * reduce(phi(i, j) for j in c)."""
    backend = backend_for(batch.rows)
    if reduction == Reduction.LOGSUMEXP or not isinstance(weights, PairWeights):
        return total_by_panels(backend, batch, phi, reduction, weights)
    return backend.weighted_total(batch, phi, reduction, weights)


def table_total(
    batch: Batch,
    phi: Phi,
    reduction: Reduction,
    summarise: Callable[[Tensor, range], tuple[Tensor, Tensor]],
) -> Scalar:
    """A sum over panels. summarise(table [K, R], panel) gives each one's part, and its slopes."""
    total: Scalar = 0.0

    def weigh(table: Tensor, panel: range) -> Tensor:
        nonlocal total
        part, slopes = summarise(table, panel)
        total = closed_forms.add_up([total, part.item() if part.is_cpu else part])
        return slopes

    weighted_total(batch, phi, reduction, weigh)  # for its gradient
    return total


def row_total(
    batch: Batch,
    phi: Phi,
    reduction: Reduction,
    summarise: Callable[[Array], tuple[Scalar, Array]],
    memo: Memo | None = None,
) -> Scalar:
    """A scalar of `row_reduce`. summarise(values [2, n]) gives it, and its slope in each value."""
    rows, groups, grad = batch.rows, batch.groups, batch.grad
    if phi.kind == Kind.DOT and reduction == Reduction.SUM:

        def total_of(leaf: Tensor) -> Tensor:
            values = phi.gain * closed_forms.row_dots(leaf, groups)
            total, slopes = summarise(values.detach())
            return total + ((values - values.detach()) * cast(Tensor, slopes)).sum()

        return closed_forms.by_autograd(total_of, rows, grad)
    backend, memo = backend_for(rows), memo or Memo.for_gradient(grad is not None, reduction)
    values = backend.row_reduce(rows, groups, phi, reduction, memo)
    with np.errstate(all="ignore"):  # as torch does
        total, slopes = summarise(backend.light(values))
    if grad is not None:
        upstream = slopes if isinstance(slopes, Tensor) else torch.from_numpy(slopes)
        backend.row_reduce_grad(rows, groups, phi, reduction, values, upstream, grad, memo)
    return total


def contrastive_total(batch: Batch, phi: Phi, weights: Floats, rest_weights: Floats) -> Scalar:
    """The sum over rows i, in class c, of weights[c] * logsumexp(phi(i, j) for j != i), plus
    rest_weights[c] * the sum of phi(i, j) over the rest of c. It needs two rows.
    """
    rows, groups, grad = batch.rows, batch.groups, batch.grad
    backend, reduction = backend_for(rows), Reduction.LOGSUMEXP
    memo = Memo.for_gradient(grad is not None, reduction)
    # With all rows as one class, the rest of a row's class is every other row.
    values = backend.row_reduce(rows, batch.merged().groups, phi, reduction, memo)
    upstream = upload(np.array([weights, weights, rest_weights]).repeat(groups.counts, 1), rows)
    logsumexps = backend.light(values)
    if grad is not None:
        logsumexps[1] = logsumexps[0]
        backend.row_reduce_grad(rows, groups, phi, reduction, values, upstream, grad, memo)
    rest = PairWeights(rest_weights, with_self=False)
    with np.errstate(all="ignore"):
        spread = summed(logsumexps[0] * backend.light(upstream)[0])
    return spread + backend.weighted_total(Batch(rows, groups), phi, Reduction.SUM, rest)


def farthest_pair(batch: Batch, memo: Memo) -> tuple[float, int, int]:
    """The largest distance between two rows, and those rows' places. It waits for the device."""
    rows, whole = batch.rows, batch.merged().groups
    reach, winners = backend_for(rows).class_reduce(
        rows, whole, Phi(Kind.DISTANCE), Reduction.MAX, range(len(rows)), memo
    )
    assert winners is not None
    if reach.is_cuda:  # both in one wait
        reach, winners = torch.stack([reach.double(), winners.double()]).cpu()
    distances, places = reach.numpy(force=True)[0], winners.numpy(force=True)[0]
    first = int(distances.argmax())
    return float(distances[first]), first, int(places[first])


def row_reduce(batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
    """[2, n]: each row's reduction over the rest of its class, and over the other classes."""
    backend, groups = backend_for(batch.rows), batch.groups

    def pullback(upstream: Tensor, rows: Tensor, values: Tensor, raw: Tensor | None) -> Any:
        grad, upstream = torch.zeros_like(rows), upstream.contiguous()
        backend.row_reduce_grad(rows, groups, phi, reduction, values, upstream, grad, Memo(raw))
        return (grad,)

    def forward(wants_grad: bool, rows: Tensor) -> Any:
        memo = Memo.for_gradient(wants_grad, reduction)
        values = backend.row_reduce(rows, groups, phi, reduction, memo)
        return values, pullback, (rows, values, memo and memo.raw)

    return differentiable(forward, batch.rows)


def class_totals(batch: Batch, phi: Phi) -> tuple[Tensor, Tensor]:
    """Each class's sum of phi with itself and with the other classes, [K] each."""
    if phi.has_closed_sums:
        return closed_forms.class_totals(batch.rows, batch.groups, phi)
    rest, other = row_reduce(batch, phi, Reduction.SUM)
    own = rest + phi.gain if phi.kind == Kind.RBF else rest
    totals = closed_forms.sum_by_class(torch.stack([own, other], 1), batch.groups)
    return totals[:, 0], totals[:, 1]


def class_table(
    groups: Groups, phi: Phi, reduction: Reduction, wants_grad: bool, rows: Tensor
) -> Any:
    """The step to [K, n]: each row's reduction over each class."""
    backend, panel = backend_for(rows), range(rows.shape[0])

    def pullback(upstream: Tensor, rows: Tensor, raw: Tensor | None, *table: Any) -> Any:
        grad, memo = torch.zeros_like(rows), None if raw is None else Memo(raw)
        backend.class_reduce_grad(
            rows, groups, phi, reduction, panel, Table(*table), upstream.contiguous(), grad, memo
        )
        return (grad,)

    memo = Memo.for_gradient(wants_grad, reduction)
    table = backend.class_reduce(rows, groups, phi, reduction, panel, memo)
    return table.values, pullback, (rows, memo and memo.raw, *table)


def sum_over_panels(
    batch: Batch,
    phi: Phi,
    reduction: Reduction,
    summarise: Callable[[Tensor, range], Tensor],
    entries_per_row: int = 0,
) -> Tensor:
    """The sum of summarise(table [K, R], panel) over panels of rows. Holds one table at a time.

    `entries_per_row` is what `summarise` holds for each row, where that is more than K.
    """
    groups, everything = batch.groups, range(len(batch.rows))
    pieces = list(panels(everything, max(len(groups), entries_per_row), batch.rows))
    if len(pieces) <= 1:
        table = differentiable(partial(class_table, groups, phi, reduction), batch.rows)
        return summarise(table, everything)
    return differentiable(
        partial(panel_sums, groups, phi, reduction, summarise, pieces), batch.rows
    )


def panel_sums(
    groups: Groups,
    phi: Phi,
    reduction: Reduction,
    summarise: Callable[[Tensor, range], Tensor],
    pieces: list[range],
    wants_grad: bool,
    rows: Tensor,
) -> Any:
    """The step of `sum_over_panels`. Its pullback computes each table again."""
    backend = backend_for(rows)

    def pullback(upstream: Tensor, rows: Tensor) -> tuple[Tensor]:
        grad = torch.zeros_like(rows)
        for panel in pieces:
            table = backend.class_reduce(rows, groups, phi, reduction, panel)
            with torch.enable_grad():
                values = table.values.detach().requires_grad_()
                (weights,) = torch.autograd.grad(summarise(values, panel), values, upstream)
            backend.class_reduce_grad(
                rows, groups, phi, reduction, panel, table, weights.contiguous(), grad
            )
        return (grad,)

    total = sum(
        summarise(backend.class_reduce(rows, groups, phi, reduction, panel).values, panel)
        for panel in pieces
    )
    return total, pullback, (rows,)


def summed_minima(
    batch: Batch,
    phi: Phi,
    reduction: Reduction,
    sides: Callable[[Tensor, range], tuple[Tensor, Tensor, Tensor | float]],
) -> Tensor:
    """[K, K]: the sum over rows i of min(x[a, i], y[b, i]) + extra[b, i].

    x, y and extra are sides(table [K, R], panel).
    """

    def summarise(table: Tensor, panel: range) -> Tensor:
        # min(x, y) = (x + y - |x - y|) / 2 needs no [K, K, R] array, but it cancels.
        x, y, extra = sides(closed_forms.widened(table), panel)
        twice = x.sum(1)[:, None] + (y + 2 * extra).sum(1) - torch.cdist(x, y, p=1)
        return (twice / 2).to(table.dtype)

    # On a GPU, the gradient of cdist does make that array.
    entries_per_row = 0 if batch.rows.is_cpu else len(batch.groups) ** 2
    return sum_over_panels(batch, phi, reduction, summarise, entries_per_row)
