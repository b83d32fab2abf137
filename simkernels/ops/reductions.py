"""Reductions of phi over a sorted batch.

Functions named `*_total` are terms of an objective: they add their gradient to `batch.grad`.
The others are differentiable.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from simkernels.backends import backend_for, closed_forms
from simkernels.backends.closed_forms import add_up, by_autograd
from simkernels.backends.contract import Backend, PairWeights, Reduction, Table
from simkernels.backends.panels import Weigh, panels, total_by_panels
from simkernels.batch import Batch, Groups, Scalar
from simkernels.ops.autograd import Grads, Result, differentiable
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
    batch: Batch, phi: Phi, reduction: Reduction, summarise: Callable[[Tensor, range], Tensor]
) -> Scalar:
    """A scalar `sum_over_panels` as a term, which computes each table only once."""
    parts: list[Scalar] = []

    def slopes(table: Tensor, panel: range) -> Tensor:
        weights = torch.zeros_like(table)
        wanted = None if batch.grad is None else weights
        part = by_autograd(lambda leaf: summarise(leaf, panel), table, wanted)
        # A small tensor that outlives its panel keeps the heap from reusing the panel's memory.
        parts.append(part.item() if part.is_cpu else part)
        return weights

    weighted_total(batch, batch, phi, reduction, slopes)  # for its gradient
    return add_up(parts)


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


def _with_twin(
    batch: Batch,
    reduce: Callable[[Backend, Batch], Table],
    twin: Callable[[Backend, Batch, Table, Tensor], None],
) -> Tensor:
    """A backend's reduction and its gradient twin, as a node of the graph."""
    groups = batch.groups

    def forward(wants_grad: bool, rows: Tensor) -> Result:
        backend, side = backend_for(rows), Batch(rows, groups)
        table, names = reduce(backend, side), list(side.kept)

        def pullback(upstream: Tensor, rows: Tensor, *saved: Tensor) -> Grads:
            kept = dict(zip(names, saved[2:], strict=True))
            side = Batch(rows, groups, torch.zeros_like(rows), kept)
            twin(backend, side, Table(*saved[:2]), upstream.contiguous())
            return (side.grad,)

        return table.values, pullback, (rows, *table, *side.kept.values())

    return differentiable(forward, batch.rows)


def row_reduce(batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
    """[2, n]: each row's reduction over the rest of its class, and over the other classes."""
    return _with_twin(
        batch,
        lambda backend, x: Table(backend.row_reduce(x, phi, reduction), None),
        lambda backend, x, table, up: backend.row_reduce_grad(x, phi, reduction, table.values, up),
    )


def class_table(batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
    """[K, n]: each row's reduction over each class."""
    how = phi, reduction, range(batch.rows.shape[0])
    return _with_twin(
        batch,
        lambda backend, x: backend.class_reduce(x, x, *how),
        lambda backend, x, table, upstream: backend.class_reduce_grad(x, x, *how, table, upstream),
    )


def class_totals(batch: Batch, phi: Phi) -> tuple[Tensor, Tensor]:
    """Each class's sum of phi with itself and with the other classes, [K] each."""
    if phi.has_closed_sums:
        return closed_forms.class_totals(batch, batch, phi)
    rest, other = row_reduce(batch, phi, Reduction.SUM)
    own = rest + phi.gain if phi.kind == Kind.RBF else rest
    totals = closed_forms.sum_by_class(torch.stack([own, other], 1), batch.groups)
    return totals[:, 0], totals[:, 1]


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
        return summarise(class_table(batch, phi, reduction), everything)

    def tables(backend: Backend, side: Batch) -> Iterator[tuple[range, Table]]:
        return ((part, backend.class_reduce(side, side, phi, reduction, part)) for part in pieces)

    def total(backend: Backend, side: Batch) -> Table:
        parts = (summarise(table.values, panel) for panel, table in tables(backend, side))
        return Table(functools.reduce(torch.add, parts), None)

    def twin(backend: Backend, side: Batch, _: Table, upstream: Tensor) -> None:
        for panel, table in tables(backend, side):
            with closed_forms.inner_graph():
                values = table.values.detach().requires_grad_()
                (weights,) = torch.autograd.grad(summarise(values, panel), values, upstream)
            weights = weights.contiguous()
            backend.class_reduce_grad(side, side, phi, reduction, panel, table, weights)

    return _with_twin(batch, total, twin).clone()  # the caller may change it in place


def reduce_blocks(
    batch: Batch,
    phi: Phi,
    reduction: Reduction,
    values: Callable[[Tensor, range], Tensor] = lambda table, panel: table,
) -> Tensor:
    """[K, K]: entry (a, c) sums, over the rows of class a, the `values` of their table for c."""
    groups, everything = batch.groups, range(len(batch.rows))

    def summarise(table: Tensor, panel: range) -> Tensor:
        within = Groups.of_sizes(np.diff(groups.offsets.clip(panel.start, panel.stop)))
        return closed_forms.sum_by_class(values(table, panel).T.contiguous(), within)

    # With classes of a few rows, the whole table is little larger than the result.
    if len(everything) <= 4 * len(groups):
        return summarise(class_table(batch, phi, reduction), everything)
    return sum_over_panels(batch, phi, reduction, summarise)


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
