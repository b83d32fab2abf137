"""From a user's embeddings and labels to a sorted batch, and from its gradient back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.backends.closed_forms import by_autograd
from simkernels.backends.contract import Gathered
from simkernels.batch import Batch, Groups, Integers, Labels, Scalar, row_labels, upload
from simkernels.ops.autograd import differentiable, full_precision
from simkernels.ops.compiled import as_one_op, outside_graph
from simkernels.ops.retry import retry_in_float64
from simkernels.settings import Configured


class Objective(Configured, ABC):
    """A scalar of embeddings and labels that takes its gradient in the forward pass."""

    @property
    @abstractmethod
    def unit_length(self) -> bool:
        """Whether it wants the rows scaled to unit length."""

    @abstractmethod
    def evaluate(self, batch: Batch) -> Scalar:
        """The value for a batch that is not empty. Adds the gradient to `batch.grad`, if set."""

    def run(self, embeddings: Tensor, labels: Labels | None) -> Tensor:
        """The value, as a single node of the graph."""
        checks.embeddings(embeddings)
        if torch.compiler.is_compiling():
            return as_one_op(self, embeddings, labels)
        return self.run_eagerly(embeddings, labels)

    def run_eagerly(self, embeddings: Tensor, labels: Labels | None) -> Tensor:
        order, groups = _grouped(embeddings, labels)
        return retry_in_float64(partial(_scalar, self, order, groups), embeddings)


def _grouped(embeddings: Tensor, labels: Labels | None) -> tuple[Integers, Groups]:
    ids = row_labels(embeddings.shape, labels)
    return backend_for(embeddings).group(ids)


def _scalar(objective: Objective, order: Integers, groups: Groups, embeddings: Tensor) -> Tensor:
    shape = embeddings.shape
    backend = backend_for(embeddings)

    def pullback(upstream: Tensor, *saved: Any) -> tuple[Tensor]:
        gathered = Gathered(*saved)
        scale = guarded(upstream, gathered.guard)
        if len(shape) == 2:
            return (backend.scatter(saved[-1], scale, gathered, order, shape[0]),)
        return (
            backend.scatter(saved[-1], scale, gathered, order, shape[0] * shape[1]).view(shape),
        )

    def forward(wants_grad: bool, z: Tensor) -> Any:
        gathered = backend.gather(_flat(z), order, objective.unit_length, wants_grad)
        value = (
            objective.evaluate(Batch(gathered.rows, groups, gathered.grad)) if len(order) else 0.0
        )
        if not isinstance(value, Tensor):
            value = _as_tensor(value, gathered.rows)
        return guarded(value, gathered.guard), pullback, gathered

    return differentiable(forward, embeddings)


def _as_tensor(value: float, like: Tensor) -> Tensor:
    # new_full is the quicker and needs no copy to a GPU, but refuses to overflow to infinity.
    return like.new_full((), value) if abs(value) < 1e38 else like.new_tensor(value)


def through_autograd(batch: Batch, total: Callable[[Batch], Tensor]) -> Tensor:
    """A term of an objective that is written with differentiable ops."""
    return by_autograd(lambda rows: total(Batch(rows, batch.groups)), batch.rows, batch.grad)


@outside_graph
def on_batch(
    compute: Callable[[Batch], Tensor],
    embeddings: Tensor,
    labels: Labels | None,
    unit_length: bool,
    *,
    per_row: bool = False,
) -> Tensor:
    """compute(batch), written with differentiable ops.

    With `per_row`, the result's rows go back to the embeddings' order, one view after another.
    """
    shape = checks.embeddings(embeddings).shape
    order, groups = _grouped(embeddings, labels)

    def run(z: Tensor) -> Tensor:
        rows, guard = gather(_flat(z), order, unit_length)
        with full_precision(rows):
            return guarded(compute(Batch(rows, groups)), guard)

    result = retry_in_float64(run, embeddings)
    if not per_row:
        return result
    places = order if len(shape) == 2 else order % shape[1] * shape[0] + order // shape[1]
    restored = result.new_zeros(shape[:-1].numel(), result.shape[1])
    return restored.index_copy_(0, upload(places, result), result)


def gather(z: Tensor, order: Integers | None, unit_length: bool) -> tuple[Tensor, Tensor | None]:
    """Differentiable working rows, and the guard for the results computed from them."""
    backend = backend_for(z)
    size = len(z)
    guard = None

    def pullback(upstream: Tensor, *saved: Any) -> tuple[Tensor]:
        gathered = Gathered(*saved)
        scale = guarded(upstream.new_ones(()), gathered.guard)
        return (backend.scatter(upstream.contiguous(), scale, gathered, order, size),)

    def forward(wants_grad: bool, z: Tensor) -> Any:
        nonlocal guard
        gathered = backend.gather(z, order, unit_length)
        guard = gathered.guard
        return gathered.rows, pullback, gathered

    rows = differentiable(forward, z)
    return rows, guard


def guarded(result: Tensor, guard: Tensor | None) -> Tensor:
    """NaN if a row was not finite. A kernel may not show it: RBF turns infinity into 0."""
    return result if guard is None else result * guard


def _flat(embeddings: Tensor) -> Tensor:
    return embeddings if embeddings.dim() == 2 else embeddings.flatten(0, 1)
