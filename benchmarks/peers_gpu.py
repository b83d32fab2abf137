"""The losses on unit rows in plain torch, written for a GPU: fixed shapes, and no wait.

Products are in the dtype of the rows, and all else in float32, as under autocast. Each form is told
the number of classes and the size of the largest, which a real training loop would have to find.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from simkernels.backends.contract import Contrast, LogMean
from simkernels.cli import dense
from simkernels.cli.dense_contrastive import is_self


def _classes(z: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The unit rows, the sizes of the classes, and the sums of their rows."""
    u = normalize(z.float())
    sizes = u.new_zeros(k).index_add(0, labels, u.new_ones(len(u)))
    return u, sizes, u.new_zeros(k, u.shape[1]).index_add(0, labels, u)


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return (left.to(dtype) @ right.to(dtype)).float()


def _through_normalize(z: Tensor, u: Tensor, grad: Tensor) -> Tensor:
    return (grad - u * (u * grad).sum(1, keepdim=True)) / z.float().norm(dim=1, keepdim=True)


def _pull(recipe: LogMean, sizes: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """The variance term, and the slope of each class's rows along the sum of that class."""
    shares = sizes ** (1 + recipe.row_power)
    shares = recipe.pull * shares / shares.sum() * sizes / (sizes - 1).clamp_min(1)
    return (shares * (1 - sums.square().sum(1) / sizes**2)).sum(), -2 * shares / sizes**2


def _log_mean(recipe: LogMean, total: Tensor, as_rows: Tensor, as_columns: Tensor) -> Tensor:
    pairs = as_rows.sum() * as_columns.sum() - (as_rows * as_columns).sum()
    return recipe.weight * (total / pairs).log()


def _cut(z: Tensor, labels: Tensor, recipe: LogMean, k: int) -> tuple[Tensor, ...]:
    u, sizes, sums = _classes(z, labels, k)
    biases = recipe.row_power * sizes.log()[labels] - recipe.decay
    logits = 2 * recipe.decay * _product(u, u.T, z.dtype) + biases[:, None] + biases
    weights = torch.where(labels[:, None] == labels, 0, logits.exp())
    total, whole = weights.sum(1).sum(), sizes ** (1 + recipe.row_power)
    pull, slopes = _pull(recipe, sizes, sums)
    return _log_mean(recipe, total, whole, whole) + pull, u, weights, total, slopes[:, None] * sums


def cut(z: Tensor, labels: Tensor, *, recipe: LogMean, k: int, largest: int) -> Tensor:
    return _cut(z, labels, recipe, k)[0]


def cut_by_hand(
    z: Tensor, labels: Tensor, *, recipe: LogMean, k: int, largest: int
) -> tuple[Tensor, Tensor]:
    """The weights are symmetric, so the gradient is one product."""
    value, u, weights, total, pulls = _cut(z, labels, recipe, k)
    grad = _product(weights, u, z.dtype) * (4 * recipe.decay * recipe.weight / total)
    return value, _through_normalize(z, u, grad + pulls[labels])


def cover(z: Tensor, labels: Tensor, *, recipe: LogMean, k: int, largest: int) -> Tensor:
    u, sizes, sums = _classes(z, labels, k)
    members = None
    if k * largest <= 1.5 * len(z):
        counts, slots = sizes.long()[:, None], torch.arange(largest, device=z.device)
        members = labels.argsort()[counts.cumsum(0) - counts + torch.minimum(slots, counts - 1)]
    nearest = dense.class_maxima(lambda x, y: x @ y.T, u.to(z.dtype), labels, sizes, members)
    rows, columns = sizes**recipe.row_power, sizes**recipe.column_power
    is_own = labels[:, None] == torch.arange(k, device=z.device)
    weights = torch.where(is_own, 0, rows[labels, None] * columns)
    total = (weights * (2 * recipe.decay * (nearest.float() - 1)).exp()).sum()
    value = _log_mean(recipe, total, sizes * rows, columns) + _pull(recipe, sizes, sums)[0]
    return value * min(1.0, float((recipe.size_limit * k / len(z)) ** 0.5))


def _contrast(z: Tensor, labels: Tensor, recipe: Contrast, k: int) -> tuple[Tensor, ...]:
    u, sizes, sums = _classes(z, labels, k)
    # Cosines are at most 1, so the exponentials need no running maximum.
    terms = torch.where(is_self(z), 0, (recipe.gain * (_product(u, u.T, z.dtype) - 1)).exp())
    totals, others = terms.sum(1), sizes[labels] - 1
    shares = (others > 0) / (others > 0).sum()
    positives = (sums[labels] - u) / others.clamp_min(1)[:, None]
    value = (shares * (totals.log() + recipe.gain * (1 - (u * positives).sum(1)))).sum()
    return value, u, terms, shares / totals, shares[:, None] * positives


def contrast(z: Tensor, labels: Tensor, *, recipe: Contrast, k: int, largest: int) -> Tensor:
    return _contrast(z, labels, recipe, k)[0]


def contrast_by_hand(
    z: Tensor, labels: Tensor, *, recipe: Contrast, k: int, largest: int
) -> tuple[Tensor, Tensor]:
    value, u, terms, shares, positives = _contrast(z, labels, recipe, k)
    grad = _product(terms * (shares[:, None] + shares), u, z.dtype) - 2 * positives
    return value, _through_normalize(z, u, recipe.gain * grad)


def matching(z: Tensor, labels: Tensor, *, gain: float) -> Tensor:
    """The first half of the rows are queries, and the second half their keys."""
    queries, keys = normalize(z.float()).chunk(2)
    own = torch.arange(len(queries), device=z.device)
    return cross_entropy(gain * _product(queries, keys.T, z.dtype), own)


class WithGradient(torch.autograd.Function):
    """A loss from a function that gives its gradient too."""

    @staticmethod
    def forward(
        ctx: Any, both: Callable[..., tuple[Tensor, Tensor]], z: Tensor, labels: Tensor
    ) -> Tensor:
        value, ctx.grad = both(z.detach(), labels)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.grad * upstream, None
