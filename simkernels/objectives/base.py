"""A scalar that takes its gradient in the forward pass, as a single node of the graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from simkernels.backends import backend_for, name_of, on_backend
from simkernels.backends.contract import Recipe
from simkernels.backends.failures import LaunchError
from simkernels.batch import Scalar, device_labels
from simkernels.objectives.call import Call, Shard
from simkernels.objectives.compiled import as_one_op
from simkernels.objectives.one_pass import OnePass
from simkernels.objectives.sides import Sides
from simkernels.ops.autograd import Grads, Result, differentiable, full_precision
from simkernels.ops.entry import Sorting, guarded, working_dtype
from simkernels.ops.retry import retry_in_float64
from simkernels.settings import Configured
from simkernels.verify.first_call import Name, Trial, checked
from simkernels.verify.samples import sets_of_rows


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
        run, trial = partial(self._value, call), partial(self._trial, call)
        return checked(self._name(call), call.sets[0], run, trial)

    def value_and_gradients(
        self, call: Call, wanted: Sequence[bool], upstream: Tensor | None = None
    ) -> tuple[Tensor, Grads]:
        """Outside the graph and in the `working_dtype`, for the `wanted` of `call.inputs`."""
        grads: list[Tensor | None] = [None] * len(wanted)
        z, dtype, wants_grad = call.sets[0], working_dtype(call.sets[0]), any(wanted)

        def compute(*sets: Tensor) -> Tensor:
            inputs = zip([*sets, *call.inputs[len(sets) :]], wanted, strict=True)
            leaves = [part.detach().requires_grad_(is_wanted) for part, is_wanted in inputs]
            try:
                value, pullback, saved = self._forward(call, dtype, wants_grad, *leaves)
                if wants_grad:
                    grads[:] = pullback(
                        value.new_ones(()) if upstream is None else upstream, *saved
                    )
            except LaunchError as error:
                if call.shard:  # to start again on `reference` would put it out of step
                    raise RuntimeError(f"A kernel failed on this rank: {error}") from error
                raise
            return value

        run, trial = partial(retry_in_float64, compute, *call.sets), partial(self._trial, call)
        with full_precision(z), torch.no_grad():
            value = checked(self._name(call), z, run, trial)
        for at, grad in enumerate(grads):
            if grad is not None and (grad.dtype != dtype or not wanted[at]):
                grads[at] = grad.to(value) if wanted[at] else None
        return value, grads

    def _name(self, call: Call) -> Name:
        """Calls that run different kernels have different names."""
        title, f = type(self).__name__, self.__dict__.get("f")  # a measure's set function
        if call.shard:
            title += " on a shard"
        elif len(call.sets) > 1 and call.pairing != "paired":
            title += f" {call.pairing} two sets"
        if call.temperature is not None:
            title += f" with a tensor as {self.learnable}"
        return title + " by row" if self.is_by_row else title, None if f is None else type(f)

    def _trial(self, call: Call) -> Trial:
        count, shard = len(call.sets), call.shard and Shard()
        temperature = call.temperature
        if temperature is not None:  # on the host, since the check runs on two devices
            temperature = torch.tensor(temperature.item(), device="cpu", requires_grad=True)

        def on_sample(*parts: Tensor) -> Tensor:
            return self._value(Call(parts[:count], parts[count:], call.pairing, temperature, shard))

        return on_sample, sets_of_rows(call.sets, call.labels, partial(call.ids, call.sets))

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
        sortings = list(map(Sorting, sets, call.ids(sets)))
        wanted = [wants_grad and part.requires_grad for part in inputs]
        one_pass = OnePass(call, sortings, wanted, self.unit_length)
        if not self.is_by_row:
            fixed = self if call.temperature is None else self.fixed_at(call.temperature)
            return one_pass.total(sets, fixed.evaluate)
        # A schedule may change the settings before the backward pass reads them again.
        row_terms = self.fixed_at(call.temperature).row_terms
        batch, guard, _ = one_pass.gather(sets, with_grad=False)
        backend, sorting = name_of(sortings[0].backend), sortings[0]

        def pullback(upstream: Tensor, *sets: Tensor) -> Grads:
            weights = sorting.unlisted(upstream)
            with on_backend(backend):
                one, back, saved = one_pass.total(
                    sets, lambda batch: row_terms(batch, weights.to(batch.rows)).sum()
                )
            return back(torch.ones_like(one), *saved)

        return guarded(sorting.listed(row_terms(batch, None)), guard), pullback, sets
