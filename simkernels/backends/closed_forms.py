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
    anchors: Tensor  # [K, d]: each class's first row, as a constant
    local_means: Tensor  # [K, d], measured from the anchors
    residuals: Tensor  # [n, d]: each row less its class's mean
    scatters: Tensor  # [K]: the sum of the squared distances to a class's mean

    def means_from(self, origin: Tensor) -> Tensor:
        return self.anchors - origin + self.local_means


def moments(rows: Tensor, groups: Groups) -> Moments:
    classes = upload(groups.classes(), rows)
    counts = upload(groups.counts.astype(np.float64), rows)
    # Measuring from one of its own rows keeps a tight class exact however far out it lies.
    anchors = rows.detach().index_select(0, upload(groups.offsets[:-1], rows))
    local = rows - anchors.index_select(0, classes)
    local_means = sum_by_class(local, groups) / counts[:, None]
    residuals = local - local_means.index_select(0, classes)
    scatters = sum_by_class(residuals.square().sum(1), groups)
    return Moments(counts, anchors, local_means, residuals, scatters)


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
    x: Batch, y: Batch, phi: Phi, column: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """[Kx] each: a class's sum of phi with y's class of its label, and with y's other classes.

    The others are weighted by `column`.
    """
    places = None if x is y else upload(x.groups.places_in(y.groups), x.rows)

    def matched(terms: Tensor) -> Tensor:
        """[Ky, ...] -> [Kx, ...], with zeros for a class that y lacks."""
        if places is None:
            return terms
        return torch.cat([terms, terms.new_zeros(1, *terms.shape[1:])])[places]

    def others(terms: Tensor) -> Tensor:
        if column is not None:
            terms = terms * (column if terms.dim() == 1 else column[:, None])
        wide = widened(terms)  # one class may be nearly all of the sum
        return (wide.sum(0) - matched(wide)).to(terms.dtype)

    if phi.kind == Kind.DOT:
        sums = sum_by_class(x.rows, x.groups)
        y_sums = sums if x is y else sum_by_class(y.rows, y.groups)
        return phi.gain * (sums * matched(y_sums)).sum(1), phi.gain * (sums * others(y_sums)).sum(1)

    a = moments(x.rows, x.groups)
    b = a if x is y else moments(y.rows, y.groups)
    first = a.anchors[:1].sum(0)
    centre = (b.counts @ b.means_from(first) / max(len(y.rows), 1)).detach()

    def about_centre(side: Moments) -> tuple[Tensor, Tensor]:
        """Each class's sum of rows, and of their squares."""
        means = side.means_from(first) - centre
        return side.counts[:, None] * means, side.scatters + side.counts * means.square().sum(1)

    sums, squares = about_centre(a)
    y_sums, y_squares = (sums, squares) if x is y else about_centre(b)
    own = matched(b.counts) * a.scatters + a.counts * matched(b.scatters)
    if x is not y:
        gaps = a.means_from(matched(b.anchors)) - matched(b.local_means)
        own = own + a.counts * matched(b.counts) * gaps.square().sum(1)
    other = squares * others(b.counts) + a.counts * others(y_squares)
    return phi.gain * own, phi.gain * (other - 2 * (sums * others(y_sums)).sum(1))


def row_dots(rows: Tensor, groups: Groups) -> Tensor:
    """[2, n]: each row's dot product with the rest of its class, and with the other classes."""
    classes, sums = upload(groups.classes(), rows), sum_by_class(rows, groups)
    rest, other = sums.index_select(0, classes) - rows, _without_each(sums).index_select(0, classes)
    return torch.stack([torch.linalg.vecdot(rows, rest), torch.linalg.vecdot(rows, other)])


def _without_each(terms: Tensor) -> Tensor:
    wide = widened(terms)  # one class may be nearly all of the sum
    return (wide.sum(0) - wide).to(terms.dtype)


def self_total(batch: Batch, phi: Phi, weights: PairWeights) -> Tensor:
    """What the pairs (i, i) contribute to a weighted sum."""
    own = upload(weights.arrays(batch, batch)[0].repeat(batch.groups.counts), batch.rows)
    if phi.kind == Kind.DOT:
        return phi.gain * (own * batch.rows.square().sum(1)).sum()
    return (phi.gain if phi.kind == Kind.RBF else 0.0) * own.sum()


def weighted_sum(x: Batch, y: Batch, phi: Phi, weights: PairWeights) -> Tensor:
    """The contract's `weighted_total` for a SUM, where `phi.has_closed_sums`."""
    own_weight, row_weight, column_weight = (upload(part, x.rows) for part in weights.arrays(x, y))
    with as_leaves(x, y) as (x, y):
        own, other = class_totals(x, y, phi, column_weight)
        total: Tensor = (own_weight * own + row_weight * other).sum()
        if x is y and not weights.with_self:
            total = total - self_total(x, phi, weights)
        if total.requires_grad:
            torch.autograd.backward(total)
    return total.detach()


@contextlib.contextmanager
def inner_graph() -> Iterator[None]:
    """Records a graph that is used up at once, out of sight of the caller's saved-tensor hooks.

    Under activation checkpointing, each such graph would otherwise rerun the caller's model.
    """
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
        yield


@contextlib.contextmanager
def as_leaves(*sides: Batch) -> Iterator[list[Batch]]:
    """The sides in an `inner_graph`, where backward() adds to the `grad` of each that has one."""
    leaves = {side: Batch(side.rows.detach(), side.groups) for side in sides}
    for side, leaf in leaves.items():
        leaf.rows.requires_grad_(side.grad is not None).grad = side.grad
    with inner_graph():
        yield [leaves[side] for side in sides]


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
