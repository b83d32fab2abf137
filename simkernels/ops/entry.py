"""From a user's embeddings and labels to a sorted batch, and from its gradient back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.backends.closed_forms import by_autograd
from simkernels.backends.contract import Backend, Gathered, Recipe
from simkernels.batch import (
    Batch,
    Groups,
    Integers,
    Labels,
    Scalar,
    device_labels,
    refuse_capture,
    row_labels,
    upload,
)
from simkernels.ops.autograd import Forward, chain, differentiable, full_precision
from simkernels.ops.compiled import as_one_op, outside_graph, working_dtype
from simkernels.ops.first_call import Name, checked
from simkernels.ops.retry import retry_in_float64, widen_if_parallel
from simkernels.ops.samples import labelled_rows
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

    def recipe(self) -> Recipe | None:
        """The same scalar in a form that a GPU can take whole, if it has one."""
        return None

    def run(self, embeddings: Tensor, labels: Labels | None) -> Tensor:
        """The value, as a single node of the graph."""
        checks.embeddings(embeddings)
        if torch.compiler.is_compiling():
            return as_one_op(self, embeddings, labels)
        return self.run_eagerly(embeddings, labels)

    def run_eagerly(self, embeddings: Tensor, labels: Labels | None) -> Tensor:
        return checked(self._name(), labelled_rows, self._value, self._value, embeddings, labels)

    def value_and_gradient(
        self, embeddings: Tensor, labels: Labels | None
    ) -> tuple[Tensor, Tensor]:
        return checked(self._name(), labelled_rows, self._value, self._both, embeddings, labels)

    def _name(self) -> Name:
        f = self.__dict__.get("f")  # the set function of a measure or of SIMLoss
        return type(self).__name__, None if f is None else type(f)

    def _value(self, embeddings: Tensor, labels: Labels | None) -> Tensor:
        forward = partial(self._forward, labels, embeddings.dtype)
        return retry_in_float64(partial(differentiable, forward), embeddings)

    def _both(self, embeddings: Tensor, labels: Labels | None) -> tuple[Tensor, Tensor]:
        forward: Forward = partial(self._forward, labels, working_dtype(embeddings))
        grad: Any = None

        def compute(z: Tensor) -> Tensor:
            nonlocal grad
            value, pullback, saved = forward(True, z)
            (grad,) = pullback(value.new_ones(()), *saved)
            return value

        with full_precision(embeddings):
            value = retry_in_float64(compute, embeddings)
        return value, grad if grad.dtype == value.dtype else grad.to(value)

    def _forward(
        self, labels: Labels | None, grad_dtype: torch.dtype, wants_grad: bool, z: Tensor
    ) -> Any:
        # A subclass may have changed the formula, so a recipe is not inherited.
        recipe = self.recipe() if "recipe" in vars(type(self)) else None
        whole = recipe and backend_for(z).whole_loss(z, recipe)
        if whole:
            return whole(device_labels(z, labels), grad_dtype, wants_grad, z)
        return _scalar(self, *_grouped(z, labels), wants_grad, z)


def _grouped(embeddings: Tensor, labels: Labels | None) -> tuple[Integers, Groups]:
    refuse_capture(embeddings)
    ids = row_labels(embeddings.shape, labels)
    return backend_for(embeddings).group(ids)


def _scalar(
    objective: Objective, order: Integers, groups: Groups, wants_grad: bool, z: Tensor
) -> tuple[Tensor, Callable[..., tuple[Tensor]], Gathered]:
    backend = backend_for(z)
    gathered = backend.gather(_flat(z), order, objective.unit_length, wants_grad)
    if objective.unit_length:
        widen_if_parallel(gathered.rows)
    value = objective.evaluate(Batch(gathered.rows, groups, gathered.grad)) if len(order) else 0.0
    value = guarded(_as_tensor(value, gathered.rows), gathered.guard)
    if gathered.inverse_lengths is None and gathered.grad is not None:
        # Then `scatter` reads only the shape of the rows, so their memory can go now.
        gathered = Gathered(gathered.grad, None, gathered.guard, gathered.grad)
    return value, partial(_scatter, backend, order, z.shape), gathered


def _scatter(
    backend: Backend, order: Integers, shape: torch.Size, scale: Tensor, *saved: Any
) -> tuple[Tensor]:
    """The gradient of the embeddings, from a `Gathered` that holds that of its rows."""
    gathered, size = Gathered(*saved), shape[0] if len(shape) == 2 else shape[0] * shape[1]
    assert gathered.grad is not None
    grad = backend.scatter(gathered.grad, guarded(scale, gathered.guard), gathered, order, size)
    return (grad if len(shape) == 2 else grad.view(shape),)


def _as_tensor(value: Scalar, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(like.dtype)
    # new_full needs no copy to a GPU, but refuses to overflow to infinity.
    return like.new_full((), value) if abs(value) < 1e38 else like.new_tensor(value)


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
    return checked(name, labelled_rows, call, call, checks.embeddings(embeddings), labels)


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
    return checked((name, None), labelled_rows, call, call, checks.embeddings(embeddings), labels)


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
