"""Sums, maxima and logsumexps of phi, one panel of rows at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from simkernels.backends import closed_forms, reference
from simkernels.backends.contract import PairWeights, Reduction, Table
from simkernels.backends.panels import larger_rows, panels, total_by_panels
from simkernels.backends.reference.pairs import is_self, panel_values
from simkernels.batch import Batch, Scalar, upload
from simkernels.similarity import Kind, Phi


def _tiles(x: Batch, y: Batch, phi: Phi, span: range) -> Iterator[tuple[range, Tensor]]:
    for panel in panels(span, len(y.rows), larger_rows(x, y)):
        yield panel, panel_values(x.rows, None if x is y else y.rows, phi, panel)


def _add_gradient(
    x: Batch, y: Batch, phi: Phi, span: range, weigh: Callable[[range, Tensor], Tensor]
) -> None:
    """Adds the gradient of the pairs' sum, weighted by the constants weigh(panel, phi values)."""
    if x.grad is None and y.grad is None:
        return
    with closed_forms.as_leaves(x, y) as (x, y):
        for panel, tile in _tiles(x, y, phi, span):
            torch.autograd.backward(tile, weigh(panel, tile.detach()))


def _parts(panel: range, classes: Tensor) -> Tensor:
    """[2, R, n]: the rest of each row's class, and the other classes."""
    same = classes[panel.start : panel.stop, None] == classes
    return torch.stack([same & ~is_self(panel, classes), ~same])


def row_reduce(batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
    classes = upload(batch.groups.classes(), batch.rows)
    values = batch.rows.new_empty(2, len(classes))
    for panel, tile in _tiles(batch, batch, phi, range(len(classes))):
        parts = _parts(panel, classes)
        values[:, panel.start : panel.stop] = (
            torch.where(parts, tile, 0).sum(2)
            if reduction == Reduction.SUM
            else torch.where(parts, tile, -torch.inf).logsumexp(2)
        )
    return values


def row_reduce_grad(
    batch: Batch, phi: Phi, reduction: Reduction, values: Tensor, upstream: Tensor
) -> None:
    classes = upload(batch.groups.classes(), batch.rows)

    def weigh(panel: range, tile: Tensor) -> Tensor:
        weights = upstream[:, panel.start : panel.stop, None]
        if reduction == Reduction.LOGSUMEXP:
            weights = weights * (tile - values[:, panel.start : panel.stop, None]).exp()
        return torch.where(_parts(panel, classes), weights, 0).sum(0)

    _add_gradient(batch, batch, phi, range(len(classes)), weigh)


def class_reduce(x: Batch, y: Batch, phi: Phi, reduction: Reduction, panel: range) -> Table:
    rows, groups = y.rows, y.groups
    if reduction == Reduction.MAX and phi.kind == Kind.RBF:
        # Near 1, exp rounds different distances to one value, so it is applied to the winners.
        nearness = Phi(Kind.SQUARED_DISTANCE, -1.0 if phi.gain >= 0 else 1.0)
        peaks, nearest = class_reduce(x, y, nearness, reduction, panel)
        return Table(phi.gain * torch.exp(-phi.decay * peaks.abs()), nearest)
    classes = upload(groups.classes(), rows)
    index = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    values = rows.new_empty(len(groups), len(panel))
    winners = torch.empty_like(values, dtype=torch.int32) if reduction == Reduction.MAX else None

    def by_class(terms: Tensor, how: str) -> Tensor:
        return terms.new_zeros(len(terms), len(groups)).scatter_reduce_(
            1, classes.expand_as(terms), terms, how, include_self=False
        )

    for piece, tile in _tiles(x, y, phi, panel):
        columns = slice(piece.start - panel.start, piece.stop - panel.start)
        if reduction == Reduction.SUM:
            values[:, columns] = closed_forms.sum_by_class(tile.T, groups)
            continue
        peaks = by_class(tile, "amax")
        values[:, columns] = peaks.T
        if winners is None:
            shares = (tile - peaks[:, classes]).exp()
            values[:, columns] += closed_forms.sum_by_class(shares.T, groups).log()
        else:
            beaten = tile < peaks[:, classes]
            winners[:, columns] = by_class(torch.where(beaten, len(rows) - 1, index), "amin").T
    return Table(values, winners)


def class_reduce_grad(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, panel: range, table: Table, upstream: Tensor
) -> None:
    classes = upload(y.groups.classes(), y.rows)

    def weigh(piece: range, tile: Tensor) -> Tensor:
        columns = slice(piece.start - panel.start, piece.stop - panel.start)
        weights = upstream[:, columns].T
        if table.winners is not None:
            return torch.zeros_like(tile).scatter_(1, table.winners[:, columns].T.long(), weights)
        if reduction == Reduction.SUM:
            return weights[:, classes]
        return weights[:, classes] * (tile - table.values[classes, columns].T).exp()

    _add_gradient(x, y, phi, panel, weigh)


def weighted_total(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, weights: PairWeights
) -> Scalar:
    if reduction == Reduction.SUM and phi.has_closed_sums:
        return closed_forms.weighted_sum(x, y, phi, weights)
    total = total_by_panels(reference, x, y, phi, reduction, weights)
    if weights.with_self or x is not y:
        return total
    return total - closed_forms.self_total(x, phi, weights)
