"""The ways to build the union of each two classes: from rows, a matrix, or column products."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simkernels.backends import backend_for
from simkernels.backends.closed_forms import add_up
from simkernels.backends.panels import padded_rows, piece_entries, size_buckets
from simkernels.backends.precision import for_full_products
from simkernels.batch import Batch, Groups, Integers, Scalar, upload
from simkernels.functions.pairs.class_pairs import PairFunction, pair_chunks
from simkernels.ops.autograd import differentiable
from simkernels.ops.logdet import MAX_BLOCK_ROWS, Namer, class_name, singular, stack_logdets

# Unions that copy no more entries than this are done sooner than a matrix is set up.
FEW_ENTRIES = 2**20


def union_namer(groups: Groups, a: Integers, b: Integers) -> Namer:
    labels = groups.labels
    return lambda pair: f"class {labels[a[pair]]} and class {labels[b[pair]]} together"


def unions_of_rows(batch: Batch, per_class: Callable[[Batch, Namer], Tensor]) -> PairFunction:
    """`per_class` on a batch that has each union of two classes as a class."""
    groups = batch.groups

    def values(rows: Tensor, a: Integers, b: Integers) -> Tensor:
        members, unions = _unions(groups, a, b)
        joined = rows.index_select(0, upload(members, rows))
        return per_class(Batch(joined, unions), union_namer(groups, a, b))

    return PairFunction(values, batch.rows, groups.counts * batch.rows.shape[1])


def union_total(batch: Batch, class_total: Callable[[Batch, Namer], Scalar]) -> Scalar:
    """The sum of `unions_of_rows`, as a term, from a term that sums over a batch's classes."""
    rows, groups, grad = batch.rows, batch.groups, batch.grad

    def chunk_total(a: Integers, b: Integers) -> Scalar:
        members, unions = _unions(groups, a, b)
        joined = backend_for(rows).gather(rows, members, False, grad is not None)
        total = class_total(Batch(joined.rows, unions, joined.grad), union_namer(groups, a, b))
        if grad is not None and joined.grad is not None:
            grad.index_add_(0, upload(members, rows), joined.grad)
        return total

    return add_up(itertools.starmap(chunk_total, pair_chunks(groups.counts * rows.shape[1], rows)))


def _unions(groups: Groups, a: Integers, b: Integers) -> tuple[Integers, Groups]:
    """The rows of each union in turn, and the unions as their classes."""
    members = groups.members(np.array([a, b]).T.ravel())
    return members, Groups.of_sizes(groups.counts[a] + groups.counts[b])


def unions_are_flat(batch: Batch) -> bool:
    """Whether the rows are so wide that `blocks_of_matrix` is the quicker, and still O(n d)."""
    size, width = batch.rows.shape
    is_small = 2 * batch.groups.largest <= min(width, MAX_BLOCK_ROWS)
    fits = size * size <= piece_entries(batch.rows)
    copied = (len(batch.groups) - 1) * size * width
    return is_small and fits and len(batch.groups) > 3 and width >= 256 and copied > FEW_ENTRIES


def blocks_of_matrix(groups: Groups, matrix: Tensor, jitter: float) -> tuple[Tensor, PairFunction]:
    """logdet(a block of `matrix` + jitter I) for each class, and for each union.

    No similarity is computed twice. The two nearly cancel in mutual information, and their
    rounding does so only because they share the matrix.
    """
    size, side = len(matrix), len(matrix) + 2 * groups.largest
    # Each place in a padded block has a row of the identity to itself.
    extended = torch.constant_pad_nd(matrix, (0, side - size, 0, side - size))
    extended.diagonal().add_(upload(np.where(np.arange(side) < size, jitter, 1.0), matrix))

    def logdets(entries: Tensor, members: Integers, sets: Groups, name: Namer) -> Tensor:
        values = entries.new_zeros(len(sets))
        for bucket, places in size_buckets(sets, np.arange(len(sets))):
            padding = size + np.arange(places.shape[1])
            rows = upload(np.where(places >= 0, members[places], padding), entries)
            index = (rows * side)[:, :, None] + rows[:, None]
            blocks = entries.index_select(0, index.flatten()).view_as(index)
            found = stack_logdets(blocks, partial(_singular_in, bucket, name, jitter))
            values = values.index_copy(0, upload(bucket, entries), found)
        return values

    def unions(entries: Tensor, a: Integers, b: Integers) -> Tensor:
        return logdets(entries, *_unions(groups, a, b), union_namer(groups, a, b))

    flat = extended.flatten()
    alone = logdets(flat, np.arange(size), groups, partial(class_name, groups))
    # An entry of a union also holds its index, its inverse and its gradient.
    return alone, PairFunction(unions, flat, 8 * groups.counts**2)


def _singular_in(bucket: Integers, name: Namer, jitter: float, block: int) -> str:
    return singular(name(bucket[block]), jitter)


def unions_are_tall(batch: Batch) -> bool:
    """Whether a typical union has more rows than columns. Then K d^2 is below 2 n d."""
    size, width = batch.rows.shape
    return 2 * size > width * len(batch.groups)


def column_products(rows: Tensor, groups: Groups, jitter: float) -> Tensor:
    """Z^T Z + jitter I for each class, [K, d, d]. Differentiable."""
    buckets = list(size_buckets(groups, np.arange(len(groups))))

    def pullback(upstream: Tensor, rows: Tensor) -> tuple[Tensor]:
        grad = torch.zeros_like(rows)
        for bucket, members in buckets:
            index, padded = padded_rows(rows, members)
            weights = upstream.index_select(0, upload(bucket, rows))
            pulls = for_full_products(padded) @ for_full_products(weights + weights.mT)
            grad.index_add_(0, index, pulls.to(rows.dtype).flatten(0, 1))
        return (grad,)

    def forward(wants_grad: bool, rows: Tensor) -> Any:
        products = rows.new_empty(len(groups), rows.shape[1], rows.shape[1])
        for bucket, members in buckets:
            padded = for_full_products(padded_rows(rows, members)[1])
            products.index_copy_(0, upload(bucket, rows), (padded.mT @ padded).to(rows.dtype))
        products.diagonal(dim1=1, dim2=2).add_(jitter)
        return products, pullback, (rows,)

    # Left to autograd, the backward products would follow an autocast around backward().
    return differentiable(forward, rows)
