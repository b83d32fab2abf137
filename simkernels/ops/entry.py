"""From a user's embeddings and labels to a sorted batch, and from its gradient back."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.backends.closed_forms import by_autograd
from simkernels.backends.contract import Gathered
from simkernels.batch import Batch, Integers, Labels, group, refuse_capture, sample_labels, upload
from simkernels.ops.autograd import Grads, Result, differentiable, full_precision
from simkernels.ops.outside_graph import outside_graph
from simkernels.ops.retry import retry_in_float64, widen_if_parallel
from simkernels.verify.first_call import Name, checked
from simkernels.verify.samples import labelled_rows


class Sorting:
    """The way from one set of samples to its sorted rows, and back. It holds no tensor."""

    def __init__(self, z: Tensor, ids: Integers) -> None:
        self.backend, self.shape = backend_for(z), z.shape
        ids = ids.repeat(self.shape[1]) if len(self.shape) == 3 else ids
        self.size, (self.order, self.groups) = len(ids), group(ids)

    def gather(self, z: Tensor, unit_length: bool, with_grad: bool = False) -> Gathered:
        return self.backend.gather(flat(z), self.order, unit_length, with_grad)

    def scatter(self, scale: Tensor, grad: Tensor, rows: Tensor, lengths: Tensor | None) -> Tensor:
        gathered = Gathered(rows, lengths, None, None)
        grad = self.backend.scatter(grad, scale, gathered, self.order, self.size)
        return grad if len(self.shape) == 2 else grad.view(self.shape)

    def places(self) -> Integers:
        """Each sorted row's place in a result by rows, which lists one view after another."""
        if len(self.shape) == 2:
            return self.order
        return self.order % self.shape[1] * self.shape[0] + self.order // self.shape[1]

    def listed(self, by_row: Tensor) -> Tensor:
        """[n, ...] -> [N, ...], at those places, with zeros for the dropped rows."""
        count, sources = len(self.order), np.full(self.size, len(self.order))
        sources[self.places()] = np.arange(count)
        if count < self.size:
            by_row = torch.cat([by_row, by_row.new_zeros(1, *by_row.shape[1:])])
        return by_row.contiguous().index_select(0, upload(sources, by_row))

    def unlisted(self, listed: Tensor) -> Tensor:
        """The way back, which is also the gradient twin."""
        return listed.index_select(0, upload(self.places(), listed))


@outside_graph
def on_batch(
    name: Name,
    compute: Callable[[Batch], Tensor],
    embeddings: Tensor,
    labels: Labels | None,
    unit_length: bool,
    by_row: bool = False,
) -> Tensor:
    """compute(batch), written with differentiable ops. With `by_row` its result is `listed`."""

    def call(z: Tensor, labels: Labels | None) -> Tensor:
        refuse_capture(z)
        ids = sample_labels(z.shape, labels)
        return retry_in_float64(partial(_on_batch, compute, ids, unit_length, by_row), z)

    z = checks.embeddings(embeddings)
    return checked(name, z, partial(call, z, labels), lambda: (call, labelled_rows(z, labels)))


def _on_batch(
    compute: Callable[[Batch], Tensor], ids: Integers, unit_length: bool, by_row: bool, z: Tensor
) -> Tensor:
    sorting, guard = Sorting(z, ids), None

    def gather(wants_grad: bool, z: Tensor) -> Result:
        nonlocal guard
        sorting.backend = backend_for(z)  # `reference`, if it is taking over
        rows, lengths, guard, _ = sorting.gather(z, unit_length)
        if unit_length:
            widen_if_parallel(rows)
        return rows, pullback, (rows, lengths)

    def pullback(upstream: Tensor, rows: Tensor, lengths: Tensor | None) -> Grads:
        scale = guarded(upstream.new_ones(()), guard)
        return (sorting.scatter(scale, upstream.contiguous(), rows, lengths),)

    def listing(wants_grad: bool, result: Tensor) -> Result:
        return sorting.listed(result), lambda upstream: (sorting.unlisted(upstream),), ()

    rows = differentiable(gather, z)
    with full_precision(rows):
        result = guarded(compute(Batch(rows, sorting.groups)), guard)
    return differentiable(listing, result) if by_row else result


def through_autograd(batch: Batch, total: Callable[[Batch], Tensor]) -> Tensor:
    """A term of an objective that is written with differentiable ops."""
    return by_autograd(lambda rows: total(Batch(rows, batch.groups)), batch.rows, batch.grad)


def guarded(result: Tensor, guard: Tensor | None) -> Tensor:
    """NaN if a row was not finite. A kernel may not show it: RBF turns infinity into 0."""
    return result if guard is None else result * guard


def flat(z: Tensor) -> Tensor:
    return z if z.dim() == 2 else z.flatten(0, 1)


def working_dtype(z: Tensor) -> torch.dtype:
    return torch.float64 if z.dtype == torch.float64 else torch.float32
