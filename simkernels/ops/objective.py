"""A scalar that takes its gradient in the forward pass, as a single node of the graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from simkernels.backends import backend_for, name_of, on_backend
from simkernels.backends.contract import Gathered, Recipe
from simkernels.backends.failures import LaunchError
from simkernels.batch import Batch, Scalar, device_labels, upload
from simkernels.ops.autograd import Grads, Result, differentiable, full_precision
from simkernels.ops.call import Call, Shard, Sorting, guarded, working_dtype
from simkernels.ops.compiled import as_one_op
from simkernels.ops.first_call import Trial, checked
from simkernels.ops.retry import NeedsFloat64, are_parallel, retry_in_float64
from simkernels.ops.samples import sets_of_rows
from simkernels.ops.sides import Sides
from simkernels.settings import Configured

_Output = TypeVar("_Output")


class Objective(Configured, ABC):
    @property
    @abstractmethod
    def unit_length(self) -> bool:
        """Whether it wants the rows scaled to unit length."""

    @abstractmethod
    def evaluate(self, batch: Sides) -> Scalar:
        """The value, where some set has rows. Adds the gradient to each `grad` that is set."""

    @property
    def is_by_row(self) -> bool:
        """Whether the result is `row_terms` in place of the scalar."""
        return False

    def row_terms(self, batch: Sides, weights: Tensor | None) -> Tensor:
        """[n]: each row's term. With `weights`, it adds the gradient of their weighted sum."""
        raise NotImplementedError

    def recipe(self) -> Recipe | None:
        """The same scalar of one set, in a form that a GPU can take whole, if it has one.

        Where the temperature is a tensor, it is the recipe for a temperature of 1.
        """
        return None

    def take_whole(
        self, call: Call, grad_dtype: torch.dtype, wants_grad: bool, *inputs: Tensor
    ) -> Result | None:
        # A subclass may have changed the formula, so a recipe is not inherited.
        recipe = self.recipe() if len(call.labels) == 1 and "recipe" in vars(type(self)) else None
        z = inputs[0]
        if not (whole := recipe and backend_for(z).whole_loss(z, recipe)):
            return None
        labels = device_labels(z, call.labels[0])
        if len(inputs) == 1:
            return whole(labels, grad_dtype, wants_grad, z)
        return whole(labels, grad_dtype, wants_grad, z, inputs[1].to(z.device))

    def run(self, call: Call) -> Tensor:
        call.check()
        return as_one_op(self, call) if torch.compiler.is_compiling() else self.run_eagerly(call)

    def run_eagerly(self, call: Call) -> Tensor:
        return self._checked(call, partial(self._value, call))

    def value_and_gradients(
        self, call: Call, wanted: Sequence[bool], upstream: Tensor | None = None
    ) -> tuple[Tensor, Grads]:
        """Outside the graph and in the `working_dtype`, for the `wanted` of `call.inputs`."""
        if call.temperature is not None:
            call = call._replace(temperature=call.temperature.detach().requires_grad_(wanted[-1]))
        dtype = working_dtype(call.sets[0])
        grads: Grads = [None] * len(wanted)

        def compute(*sets: Tensor) -> Tensor:
            nonlocal grads
            inputs = zip([*sets, *call.inputs[len(sets) :]], wanted, strict=True)
            leaves = [part.detach().requires_grad_(is_wanted) for part, is_wanted in inputs]
            try:
                value, pullback, saved = self._forward(call, dtype, any(wanted), *leaves)
                if any(wanted):
                    grads = pullback(value.new_ones(()) if upstream is None else upstream, *saved)
            except LaunchError as error:
                if call.shard:  # to start again on `reference` would put it out of step
                    raise RuntimeError(f"A kernel failed on this rank: {error}") from error
                raise
            return value

        with full_precision(call.sets[0]), torch.no_grad():
            value = self._checked(call, partial(retry_in_float64, compute, *call.sets))
        parts = zip(wanted, grads, strict=True)
        return value, [
            g.to(value) if is_wanted and g is not None else None for is_wanted, g in parts
        ]

    def _checked(self, call: Call, run: Callable[[], _Output]) -> _Output:
        def on_sample(*parts: Tensor) -> Tensor:
            sets, labels = parts[: len(call.sets)], parts[len(call.sets) :]
            return self._value(
                Call(sets, labels, call.pairing, call.temperature, call.shard and Shard())
            )

        def trial() -> Trial:
            return on_sample, sets_of_rows(call.sets, call.labels, call.ids)

        title, f = type(self).__name__, self.__dict__.get("f")  # a measure's set function
        is_split = len(call.sets) > 1 and call.pairing != "paired"
        if is_split or call.shard or call.temperature is not None or self.is_by_row:
            title += f" term by term on {len(call.sets)} of its sets"  # these run other kernels
        return checked((title, None if f is None else type(f)), call.sets[0], run, trial)

    def _value(self, call: Call) -> Tensor:
        # The graph must hold the rows only as saved tensors, which autograd can free or move.
        forward = partial(self._forward, Call((), *call[1:]), call.sets[0].dtype)
        if (learned := call.temperature) is None:
            return retry_in_float64(partial(differentiable, forward), *call.sets)
        return retry_in_float64(lambda *sets: differentiable(forward, *sets, learned), *call.sets)

    def _forward(
        self, call: Call, grad_dtype: torch.dtype, wants_grad: bool, *inputs: Tensor
    ) -> Result:
        if not (call.shard or self.is_by_row) and (
            whole := self.take_whole(call, grad_dtype, wants_grad, *inputs)
        ):
            return whole
        sets = inputs[: len(call.labels)]
        sortings = list(map(Sorting, sets, Call(sets, *call[1:]).ids()))
        wanted = [wants_grad and part.requires_grad for part in inputs]
        one_pass = _Pass(call, sortings, wanted, self.unit_length)
        if not self.is_by_row:
            fixed = self if call.temperature is None else self.fixed_at(call.temperature)
            return one_pass.total(sets, fixed.evaluate)
        # A schedule may change the settings before the backward pass reads them again.
        row_terms = self.fixed_at(call.temperature).row_terms
        batch, guard, _ = one_pass.gather(sets, with_grad=False)
        backend, places = name_of(sortings[0].backend), upload(sortings[0].places(), batch.rows)

        def pullback(upstream: Tensor, places: Tensor, *sets: Tensor) -> Grads:
            weights = upstream.to(places.device, working_dtype(sets[0]))[places]
            with on_backend(backend):
                one, back, saved = one_pass.total(sets, lambda x: row_terms(x, weights).sum())
            return back(torch.ones_like(one), *saved)

        terms = batch.rows.new_zeros(sortings[0].size).index_put_([places], row_terms(batch, None))
        return guarded(terms, guard), pullback, (places, *sets)


class _Pass:
    """A formula on sorted sides, and the way back for its gradient. It holds no rows."""

    def __init__(self, call: Call, sortings: list[Sorting], wanted: list[bool], unit: bool) -> None:
        self.call, self.sortings, self.unit_length = Call((), *call[1:]), sortings, unit
        self.wanted, self.learns = wanted, call.temperature is not None and wanted[-1]

    def gather(
        self, sets: Sequence[Tensor], with_grad: bool
    ) -> tuple[Sides, Tensor | None, list[Gathered]]:
        sides, gathered, guard, is_parallel = [], [], None, False
        for z, sorting, is_wanted in zip(sets, self.sortings, self.wanted, strict=False):
            own = sorting.gather(z, self.unit_length, with_grad and (is_wanted or self.learns))
            sides.append(Batch(own.rows, sorting.groups, own.grad, scales=own.scales(z)))
            gathered.append(own)
            guard = own.guard if guard is None else guarded(guard, own.guard)
            is_parallel = is_parallel or (self.unit_length and are_parallel(own.rows))
        batch = Sides(sides, self.call)
        if batch.shard:  # all shards must take one path
            flag = batch.total(guarded(batch.rows.new_full((), is_parallel), guard))
            guard, is_parallel = (flag * 0 + 1).to(batch.rows), flag.is_cpu and bool(flag > 0)
        if is_parallel:
            raise NeedsFloat64
        return batch, guard, gathered

    def total(self, sets: Sequence[Tensor], formula: Callable[[Sides], Scalar]) -> Result:
        batch, guard, gathered = self.gather(sets, with_grad=True)
        batch.slope = 0.0 if self.learns else None
        has_rows = len(batch.row_classes) or any(len(side.groups) for side in batch.others)
        value = _as_tensor(formula(batch) if has_rows else 0.0, batch.rows)
        saved = [guard, None if batch.slope is None else _as_tensor(batch.slope, batch.rows)]
        for (rows, lengths, _, grad), is_wanted in zip(gathered, self.wanted, strict=False):
            # Without lengths, `scatter` reads only the shape of the rows, so they can go now.
            saved += [grad, grad if lengths is None else rows, lengths] if is_wanted else [None] * 3
        return guarded(value, guard), self._gradients, saved

    def _gradients(
        self, upstream: Tensor, guard: Tensor | None, slope: Tensor | None, *saved: Tensor
    ) -> Grads:
        scale = guarded(upstream, guard)
        grads = [
            sorting.scatter(scale, *saved[3 * at : 3 * at + 3]) if self.wanted[at] else None
            for at, sorting in enumerate(self.sortings)
        ]
        return [*grads, slope if slope is None else slope * scale][: len(self.wanted)]


def _as_tensor(value: Scalar, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(like.dtype)
    # new_full needs no copy to a GPU, but refuses to overflow to infinity.
    return like.new_full((), value) if abs(value) < 1e38 else like.new_tensor(value)
