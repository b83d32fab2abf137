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
from simkernels.backends.contract import PairWeights, Reduction, Table
from simkernels.backends.panels import Weigh, panels, total_by_panels
from simkernels.batch import Array, Batch, Groups, Scalar
from simkernels.ops.autograd import differentiable
from simkernels.similarity import Kind, Phi


def weighted_total(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, weights: PairWeights | Weigh
) -> Scalar:
    """The sum over x's rows i and y's classes c of weight(i, c) * reduce(phi(i, j), j in c)."""
    backend = backend_for(x.rows)
    if reduction == Reduction.LOGSUMEXP or not isinstance(weights, PairWeights):
        return total_by_panels(backend, x, y, phi, reduction, weights)
    return backend.weighted_total(x, y, phi, reduction, weights)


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

    weighted_total(batch, batch, phi, reduction, weigh)  # for its gradient
    return total


def row_total(
    batch: Batch,
    phi: Phi,
    reduction: Reduction,
    summarise: Callable[[Array], tuple[Scalar, Array]],
) -> Scalar:
    """A scalar of `row_reduce`. summarise(values [2, n]) gives it, and its slope in each value."""
    rows, groups, grad = batch.rows, batch.groups, batch.grad
    if phi.kind == Kind.DOT and reduction == Reduction.SUM:

        def total_of(leaf: Tensor) -> Tensor:
            values = phi.gain * closed_forms.row_dots(leaf, groups)
            total, slopes = summarise(values.detach())
            return total + ((values - values.detach()) * cast(Tensor, slopes)).sum()

        return closed_forms.by_autograd(total_of, rows, grad)
    backend = backend_for(rows)
    values = backend.row_reduce(batch, phi, reduction)
    with np.errstate(all="ignore"):  # as torch does
        total, slopes = summarise(backend.light(values))
    if grad is not None:
        upstream = slopes if isinstance(slopes, Tensor) else torch.from_numpy(slopes)
        backend.row_reduce_grad(batch, phi, reduction, values, upstream)
    return total


def farthest_pair(batch: Batch) -> tuple[float, int, int]:
    """The largest distance between two rows, and those rows' places. It waits for the device."""
    whole = batch.merged()
    reach, winners = backend_for(batch.rows).class_reduce(
        whole, whole, Phi(Kind.DISTANCE), Reduction.MAX, range(len(batch.rows))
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

    def forward(wants_grad: bool, rows: Tensor) -> Any:
        side = Batch(rows, groups)
        values = backend.row_reduce(side, phi, reduction)
        names = list(side.kept)

        def pullback(upstream: Tensor, rows: Tensor, values: Tensor, *kept: Tensor) -> Any:
            side = Batch(rows, groups, torch.zeros_like(rows), dict(zip(names, kept, strict=True)))
            backend.row_reduce_grad(side, phi, reduction, values, upstream.contiguous())
            return (side.grad,)

        return values, pullback, (rows, values, *side.kept.values())

    return differentiable(forward, batch.rows)


def class_totals(batch: Batch, phi: Phi) -> tuple[Tensor, Tensor]:
    """Each class's sum of phi with itself and with the other classes, [K] each."""
    if phi.has_closed_sums:
        return closed_forms.class_totals(batch, batch, phi)
    rest, other = row_reduce(batch, phi, Reduction.SUM)
    own = rest + phi.gain if phi.kind == Kind.RBF else rest
    totals = closed_forms.sum_by_class(torch.stack([own, other], 1), batch.groups)
    return totals[:, 0], totals[:, 1]


def class_table(
    groups: Groups, phi: Phi, reduction: Reduction, wants_grad: bool, rows: Tensor
) -> Any:
    """The step to [K, n]: each row's reduction over each class."""
    backend, panel = backend_for(rows), range(rows.shape[0])

    side = Batch(rows, groups)
    table = backend.class_reduce(side, side, phi, reduction, panel)
    names = list(side.kept)

    def pullback(upstream: Tensor, rows: Tensor, values: Tensor, winners: Any, *kept: Any) -> Any:
        side = Batch(rows, groups, torch.zeros_like(rows), dict(zip(names, kept, strict=True)))
        table = Table(values, winners)
        backend.class_reduce_grad(side, side, phi, reduction, panel, table, upstream.contiguous())
        return (side.grad,)

    return table.values, pullback, (rows, *table, *side.kept.values())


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
        side = Batch(rows, groups, grad)
        for panel in pieces:
            table = backend.class_reduce(side, side, phi, reduction, panel)
            with torch.enable_grad():
                values = table.values.detach().requires_grad_()
                (weights,) = torch.autograd.grad(summarise(values, panel), values, upstream)
            backend.class_reduce_grad(
                side, side, phi, reduction, panel, table, weights.contiguous()
            )
        return (grad,)

    side = Batch(rows, groups)
    total = sum(
        summarise(backend.class_reduce(side, side, phi, reduction, panel).values, panel)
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
