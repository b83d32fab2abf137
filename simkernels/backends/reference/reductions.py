"""Sums, maxima and logsumexps of phi, one panel of rows at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from simkernels.backends import closed_forms, reference
from simkernels.backends.contract import Memo, PairWeights, Reduction, Table
from simkernels.backends.panels import panels, total_by_panels
from simkernels.backends.reference.pairs import is_self, panel_values
from simkernels.batch import Batch, Groups, Scalar, upload
from simkernels.similarity import Kind, Phi


def _tiles(rows: Tensor, phi: Phi, span: range) -> Iterator[tuple[range, Tensor]]:
    for panel in panels(span, len(rows), rows):
        yield panel, panel_values(rows, None, phi, panel)


def _add_gradient(
    rows: Tensor, phi: Phi, span: range, weigh: Callable[[range, Tensor], Tensor], grad: Tensor
) -> None:
    """Adds the gradient of the pairs' sum, weighted by the constants weigh(panel, phi values)."""
    leaf = rows.detach().requires_grad_()
    with closed_forms.inner_graph():
        for panel, tile in _tiles(leaf, phi, span):
            grad += torch.autograd.grad(tile, leaf, weigh(panel, tile.detach()))[0]


def _parts(panel: range, classes: Tensor) -> Tensor:
    """[2, R, n]: the rest of each row's class, and the other classes."""
    same = classes[panel.start : panel.stop, None] == classes
    return torch.stack([same & ~is_self(panel, classes), ~same])


def row_reduce(
    rows: Tensor, groups: Groups, phi: Phi, reduction: Reduction, memo: Memo | None = None
) -> Tensor:
    classes = upload(groups.classes(), rows)
    values = rows.new_empty(2, len(rows))
    for panel, tile in _tiles(rows, phi, range(len(rows))):
        parts = _parts(panel, classes)
        values[:, panel.start : panel.stop] = (
            torch.where(parts, tile, 0).sum(2)
            if reduction == Reduction.SUM
            else torch.where(parts, tile, -torch.inf).logsumexp(2)
        )
    return values


def row_reduce_grad(
    rows: Tensor,
    groups: Groups,
    phi: Phi,
    reduction: Reduction,
    values: Tensor,
    upstream: Tensor,
    grad: Tensor,
    memo: Memo | None = None,
) -> None:
    classes = upload(groups.classes(), rows)

    def weigh(panel: range, tile: Tensor) -> Tensor:
        weights, plain = upstream[:, panel.start : panel.stop, None].tensor_split([2])
        if reduction == Reduction.LOGSUMEXP:
            weights = weights * (tile - values[:, panel.start : panel.stop, None]).exp()
            weights[0] += plain.sum(0)
        return torch.where(_parts(panel, classes), weights, 0).sum(0)

    _add_gradient(rows, phi, range(len(rows)), weigh, grad)


def class_reduce(
    rows: Tensor,
    groups: Groups,
    phi: Phi,
    reduction: Reduction,
    panel: range,
    memo: Memo | None = None,
) -> Table:
    if reduction == Reduction.MAX and phi.kind == Kind.RBF:
        # Near 1, exp rounds different distances to one value, so it is applied to the winners.
        nearness = Phi(Kind.SQUARED_DISTANCE, -1.0 if phi.gain >= 0 else 1.0)
        peaks, nearest = class_reduce(rows, groups, nearness, reduction, panel)
        return Table(phi.gain * torch.exp(-phi.decay * peaks.abs()), nearest)
    classes = upload(groups.classes(), rows)
    index = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    values = rows.new_empty(len(groups), len(panel))
    winners = torch.empty_like(values, dtype=torch.int32) if reduction == Reduction.MAX else None

    def by_class(terms: Tensor, how: str) -> Tensor:
        return terms.new_zeros(len(terms), len(groups)).scatter_reduce_(
            1, classes.expand_as(terms), terms, how, include_self=False
        )

    for piece, tile in _tiles(rows, phi, panel):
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
    rows: Tensor,
    groups: Groups,
    phi: Phi,
    reduction: Reduction,
    panel: range,
    table: Table,
    upstream: Tensor,
    grad: Tensor,
    memo: Memo | None = None,
) -> None:
    classes = upload(groups.classes(), rows)

    def weigh(piece: range, tile: Tensor) -> Tensor:
        columns = slice(piece.start - panel.start, piece.stop - panel.start)
        weights = upstream[:, columns].T
        if table.winners is not None:
            return torch.zeros_like(tile).scatter_(1, table.winners[:, columns].T.long(), weights)
        if reduction == Reduction.SUM:
            return weights[:, classes]
        return weights[:, classes] * (tile - table.values[classes, columns].T).exp()

    _add_gradient(rows, phi, panel, weigh, grad)


def weighted_total(batch: Batch, phi: Phi, reduction: Reduction, weights: PairWeights) -> Scalar:
    if reduction == Reduction.SUM and phi.has_closed_sums:
        return closed_forms.weighted_sum(batch, phi, weights)
    total = total_by_panels(reference, batch, phi, reduction, weights)
    if weights.with_self:
        return total
    return total - closed_forms.self_total(batch.rows, batch.groups, phi, weights)
