"""Values for every pair of classes, taken in chunks so that memory stays bounded."""

import contextvars
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simkernels.backends.closed_forms import add_up, by_autograd
from simkernels.backends.panels import panels, piece_entries
from simkernels.batch import Integers, upload
from simkernels.ops.autograd import differentiable


class PairFunction(NamedTuple):
    """values(source, a, b) gives one differentiable value for each pair of classes a[p] < b[p]."""

    values: Callable[[Tensor, Integers, Integers], Tensor]
    source: Tensor
    entries: Integers  # [K]: a pair holds the sum of its two classes' entries


def pair_sum(function: PairFunction) -> Tensor:
    """The sum over the pairs. Each chunk gives its gradient at once, so none is taken twice."""

    def chunk_sum(a: Integers, b: Integers, source: Tensor) -> Tensor:
        return function.values(source, a, b).sum()

    def forward(wants_grad: bool, source: Tensor) -> Any:
        grad = torch.zeros_like(source) if wants_grad else None
        total = add_up(
            by_autograd(partial(chunk_sum, *pairs), source, grad)
            for pairs in pair_chunks(function.entries, source)
        )
        return source.new_zeros(()).add_(total), lambda upstream, grad: (grad * upstream,), (grad,)

    return differentiable(forward, function.source)


def pair_matrix(function: PairFunction) -> Tensor:
    """[K, K], with the pairs in its upper triangle. The backward pass takes each chunk again."""

    def add_gradient(
        upstream: Tensor, source: Tensor, grad: Tensor, a: Integers, b: Integers
    ) -> None:
        weights = upstream[upload(a, source), upload(b, source)]
        by_autograd(lambda leaf: function.values(leaf, a, b).dot(weights), source, grad)

    def pullback(context: contextvars.Context, upstream: Tensor, source: Tensor) -> tuple[Tensor]:
        grad = torch.zeros_like(source)
        for pairs in pair_chunks(function.entries, source):
            context.copy().run(add_gradient, upstream, source, grad, *pairs)
        return (grad,)

    def forward(wants_grad: bool, source: Tensor) -> Any:
        matrix = source.new_zeros(len(function.entries), len(function.entries))
        for a, b in pair_chunks(function.entries, source):
            matrix[upload(a, source), upload(b, source)] = function.values(source.detach(), a, b)
        # The context holds the choice of backend.
        return matrix, partial(pullback, contextvars.copy_context()), (source,)

    return differentiable(forward, function.source)


def pair_chunks(entries: Integers, source: Tensor) -> Iterator[tuple[Integers, Integers]]:
    count = len(entries)
    for firsts in panels(range(count - 1), count, source):
        a, b = (np.arange(firsts.start, firsts.stop)[:, None] < np.arange(count)).nonzero()
        a += firsts.start
        pieces = (entries[a] + entries[b]).cumsum() // piece_entries(source)
        ends = [0, *(pieces[1:] != pieces[:-1]).nonzero()[0] + 1, len(a)]
        yield from ((a[start:stop], b[start:stop]) for start, stop in itertools.pairwise(ends))
