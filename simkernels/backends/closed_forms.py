"""Sums of dot products and squared distances from class moments, in differentiable torch."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simkernels.backends.contract import PairWeights
from simkernels.batch import Batch, Groups, Scalar, upload
from simkernels.similarity import Kind, Phi


def widened(values: Tensor) -> Tensor:
    """In float64, except on MPS, which has none."""
    return values if values.is_mps else values.double()


def add_up(parts: Iterable[Scalar]) -> Scalar:
    """Widened, since thousands of parts would round a running float32 sum too often."""
    total: Scalar = 0.0
    for part in parts:
        total = total + (widened(part) if isinstance(part, Tensor) else part)
    return total


def sum_by_class(values: Tensor, groups: Groups) -> Tensor:
    """[n, ...] -> [K, ...]"""
    # A running float32 sum loses digits over a class of many thousand rows.
    terms = widened(values) if groups.largest > 2048 else values
    sums = terms.new_zeros(len(groups), *values.shape[1:])
    return sums.index_add(0, upload(groups.classes(), values), terms).to(values.dtype)


class Moments(NamedTuple):
    counts: Tensor  # [K]
    means: Tensor  # [K, d], measured from the first row
    residuals: Tensor  # [n, d]: each row less its class's mean
    scatters: Tensor  # [K]: the sum of a class's squared residuals


def moments(rows: Tensor, groups: Groups) -> Moments:
    classes = upload(groups.classes(), rows)
    counts = upload(groups.counts.astype(np.float64), rows)
    # Measuring from one of its own rows keeps a tight class exact however far out it lies.
    anchors = rows.detach().index_select(0, upload(groups.offsets[:-1], rows))
    local = rows - anchors.index_select(0, classes)
    local_means = sum_by_class(local, groups) / counts[:, None]
    residuals = local - local_means.index_select(0, classes)
    scatters = sum_by_class(residuals.square().sum(1), groups)
    return Moments(counts, anchors - anchors[:1] + local_means, residuals, scatters)


def covariance_roots(rows: Tensor, groups: Groups) -> Tensor:
    """Rows W, for which each class's W^T W is its covariance.

    Centred rows would sum to zero, and so make their Gram matrix singular but for the jitter. These
    are the centred rows reflected so that the first is exactly zero and the rest are free.
    """
    counts, firsts, classes = groups.counts[:, None], groups.offsets[:-1], groups.classes()
    scales = (counts**-0.5)[classes]
    scales[firsts] = 0
    local = rows - rows.index_select(0, upload(firsts[classes], rows))
    shifts = sum_by_class(local, groups) * upload(1 / (counts + counts**0.5), rows)
    return (local - shifts.index_select(0, upload(classes, rows))) * upload(scales, rows)


def class_totals(
    rows: Tensor, groups: Groups, phi: Phi, column: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each class's sum of phi with itself, and with other classes weighted by `column`: [K] each"""
    if phi.kind == Kind.DOT:
        sums = sum_by_class(rows, groups)
        weighted = sums if column is None else column[:, None] * sums
        own, other = sums.square().sum(1), (sums * _without_each(weighted)).sum(1)
    else:
        counts, means, _, scatters = moments(rows, groups)
        means = means - (counts @ means / len(rows)).detach()
        squares = scatters + counts * means.square().sum(1)
        sums = counts[:, None] * means
        if column is None:
            column = torch.ones_like(counts)
        own = 2 * counts * scatters
        other = (
            squares * _without_each(column * counts)
            + counts * _without_each(column * squares)
            - 2 * (sums * _without_each(column[:, None] * sums)).sum(1)
        )
    return phi.gain * own, phi.gain * other


def row_dots(rows: Tensor, groups: Groups) -> Tensor:
    """[2, n]: each row's dot product with the rest of its class, and with the other classes."""
    classes, sums = upload(groups.classes(), rows), sum_by_class(rows, groups)
    rest, other = sums.index_select(0, classes) - rows, _without_each(sums).index_select(0, classes)
    return torch.stack([torch.linalg.vecdot(rows, rest), torch.linalg.vecdot(rows, other)])


def _without_each(terms: Tensor) -> Tensor:
    wide = widened(terms)  # one class may be nearly all of the sum
    return (wide.sum(0) - wide).to(terms.dtype)


def self_total(rows: Tensor, groups: Groups, phi: Phi, weights: PairWeights) -> Tensor:
    """What the pairs (i, i) contribute to a weighted sum."""
    own = upload(weights.stacked(groups)[0].repeat(groups.counts), rows)
    if phi.kind == Kind.DOT:
        return phi.gain * (own * rows.square().sum(1)).sum()
    return (phi.gain if phi.kind == Kind.RBF else 0.0) * own.sum()


def weighted_sum(batch: Batch, phi: Phi, weights: PairWeights) -> Tensor:
    """The contract's `weighted_total` for a SUM, where `phi.has_closed_sums`."""
    own_weight, row_weight, column_weight = upload(weights.stacked(batch.groups), batch.rows)

    def total(rows: Tensor) -> Tensor:
        own, other = class_totals(rows, batch.groups, phi, column_weight)
        value: Tensor = (own_weight * own + row_weight * other).sum()
        return value if weights.with_self else value - self_total(rows, batch.groups, phi, weights)

    return by_autograd(total, batch.rows, batch.grad)


@contextlib.contextmanager
def inner_graph() -> Iterator[None]:
    """Records a graph that is used up at once, out of sight of the caller's saved-tensor hooks.

    Under activation checkpointing, each such graph would otherwise rerun the caller's model.
    """
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
        yield


def by_autograd(total: Callable[[Tensor], Tensor], rows: Tensor, grad: Tensor | None) -> Tensor:
    """total(rows), a scalar, with its gradient added to `grad` if that is given."""
    if grad is None:
        return total(rows)
    with inner_graph():
        leaf = rows.detach().requires_grad_()
        value = total(leaf)
        if value.requires_grad:
            grad += torch.autograd.grad(value, leaf)[0]
    return value.detach()
