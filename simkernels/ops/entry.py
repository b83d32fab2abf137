"""From a user's embeddings and labels to a sorted batch, and from its gradient back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.backends.closed_forms import by_autograd
from simkernels.backends.contract import Backend, Gathered
from simkernels.batch import (
    Batch,
    Groups,
    Integers,
    Labels,
    refuse_capture,
    row_labels,
    upload,
)
from simkernels.ops.autograd import Forward, chain, differentiable, full_precision
from simkernels.ops.compiled import outside_graph
from simkernels.ops.first_call import Name, checked
from simkernels.ops.retry import retry_in_float64, widen_if_parallel
from simkernels.ops.samples import labelled_rows


def _grouped(embeddings: Tensor, labels: Labels | None) -> tuple[Integers, Groups]:
    refuse_capture(embeddings)
    ids = row_labels(embeddings.shape, labels)
    return backend_for(embeddings).group(ids)


def _scatter(
    backend: Backend, order: Integers, shape: torch.Size, scale: Tensor, *saved: Any
) -> tuple[Tensor]:
    """The gradient of the embeddings, from a `Gathered` that holds that of its rows."""
    gathered, size = Gathered(*saved), shape[0] if len(shape) == 2 else shape[0] * shape[1]
    assert gathered.grad is not None
    grad = backend.scatter(gathered.grad, guarded(scale, gathered.guard), gathered, order, size)
    return (grad if len(shape) == 2 else grad.view(shape),)


def _checked(name: Name, call: Callable[..., Tensor], z: Tensor, labels: Labels | None) -> Tensor:
    run = partial(call, checks.embeddings(z), labels)
    return checked(name, z, run, lambda: (call, labelled_rows(z, labels)))


def through_autograd(batch: Batch, total: Callable[[Batch], Tensor]) -> Tensor:
    """A term of an objective that is written with differentiable ops."""
    return by_autograd(lambda rows: total(Batch(rows, batch.groups)), batch.rows, batch.grad)


@outside_graph
def on_batch(
    name: Name,
    compute: Callable[[Batch], Tensor],
    embeddings: Tensor,
    labels: Labels | None,
    unit_length: bool,
) -> Tensor:
    """compute(batch), written with differentiable ops."""
    call = partial(_on_batch, compute, unit_length)
    return _checked(name, call, embeddings, labels)


def _on_batch(
    compute: Callable[[Batch], Tensor], unit_length: bool, embeddings: Tensor, labels: Labels | None
) -> Tensor:
    order, groups = _grouped(embeddings, labels)

    def run(z: Tensor) -> Tensor:
        gather = _Gather(order, unit_length)
        rows = differentiable(gather, z)
        with full_precision(rows):
            return guarded(compute(Batch(rows, groups)), gather.guard)

    return retry_in_float64(run, embeddings)


@outside_graph
def in_one_node(
    name: str,
    step: Callable[[Groups], Forward],
    embeddings: Tensor,
    labels: Labels | None,
    unit_length: bool,
    *,
    per_row: bool = False,
) -> Tensor:
    """`on_batch` for a step that brings its own pullback, at less cost.

    With `per_row`, the step gives [K, n]. That becomes [N, K] in the embeddings' order, one view
    after another.
    """
    call = partial(_in_one_node, step, unit_length, per_row)
    return _checked((name, None), call, embeddings, labels)


def _in_one_node(
    step: Callable[[Groups], Forward],
    unit_length: bool,
    per_row: bool,
    embeddings: Tensor,
    labels: Labels | None,
) -> Tensor:
    shape = embeddings.shape
    order, groups = _grouped(embeddings, labels)
    gather = _Gather(order, unit_length)

    def finish(wants_grad: bool, result: Tensor) -> Any:
        result = guarded(result, gather.guard)
        if not per_row:
            return result, lambda upstream: (upstream,), ()
        places = order if len(shape) == 2 else order % shape[1] * shape[0] + order // shape[1]
        backend, size = backend_for(result), shape[:-1].numel()

        def pullback(upstream: Tensor) -> tuple[Tensor]:
            return (backend.transposed(upstream.index_select(0, upload(places, upstream))),)

        if not len(groups):
            return result.new_zeros(size, 0), pullback, ()
        rows = Gathered(backend.transposed(result), None, None, None)
        return backend.scatter(rows.rows, result.new_ones(()), rows, places, size), pullback, ()

    forward = chain(gather, step(groups), finish)
    return retry_in_float64(partial(differentiable, forward), embeddings)


@dataclass(slots=True)
class _Gather:
    """The step from the embeddings to the working rows. It leaves the guard for their results."""

    order: Integers
    unit_length: bool
    guard: Tensor | None = None

    def __call__(self, wants_grad: bool, z: Tensor) -> Any:
        backend = backend_for(z)
        gathered = backend.gather(_flat(z), self.order, self.unit_length)
        if self.unit_length:
            widen_if_parallel(gathered.rows)
        self.guard = gathered.guard
        scatter = partial(_scatter, backend, self.order, z.shape)

        def pullback(upstream: Tensor, *saved: Any) -> tuple[Tensor]:
            with_grad = Gathered(*saved)._replace(grad=upstream.contiguous())
            return scatter(upstream.new_ones(()), *with_grad)

        return gathered.rows, pullback, gathered


def guarded(result: Tensor, guard: Tensor | None) -> Tensor:
    """NaN if a row was not finite. A kernel may not show it: RBF turns infinity into 0."""
    return result if guard is None else result * guard


def _flat(embeddings: Tensor) -> Tensor:
    return embeddings if embeddings.dim() == 2 else embeddings.flatten(0, 1)
