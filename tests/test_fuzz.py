"""Random input neither crashes the C++ nor gets a wrong answer from it.

This is a short run. `make sanitize` runs many more cases, and sees every stray access.
"""

import contextlib
import math

import calls
import numpy as np
import torch
from accuracy import Expected, upstream_for
from batches import draw
from fuzz import Case, each_check, each_seed
from torch import Tensor

from simkernels.backends import cpu
from simkernels.batch import IGNORED_LABEL


@each_seed()
@each_check
def test_a_kernel_matches_the_reference(check, seed):
    check(Case(f"{check.__name__} {seed}"))


def restrided(case: Case, z: Tensor) -> Tensor:
    """The same numbers, laid out in another way."""
    steps = case.randint(1, 3), case.randint(1, 3)
    room = z.new_full((len(z) * steps[0] + 1, z.shape[1] * steps[1] + 1), math.nan)
    room = case.choice([room, room.T.contiguous().T])
    return case.choice([z, room[1 :: steps[0], 1 :: steps[1]].copy_(z)])


@each_seed()
def test_a_public_call_takes_any_strides_labels_and_dtype(seed):
    case = Case(f"public {seed}")
    call = case.choice(calls.CALLS)
    dtype = case.choice([case.dtype, case.dtype, torch.float16, torch.bfloat16])
    sizes = [case.randint(1, 25) for _ in range(case.randint(3, 5))]
    z, labels = draw(call, sizes, case.size(40, least=3), dtype=dtype, seed=seed)
    relabelled = labels * case.choice([1, -3, 2**40])
    labels = torch.where(labels == case.choice([labels[0], -1]), IGNORED_LABEL, relabelled)
    z = restrided(case, case.spoil(z)).requires_grad_()
    given = case.choice([labels, labels.tolist(), labels.numpy(), labels.repeat(2, 1).T[:, :1]])
    try:
        value = case.run(call.run, z, given)
    except ValueError as error:  # huge rows round a jitter away
        assert case.is_hostile and "not positive definite" in str(error)
        return
    (gradient,) = case.run(torch.autograd.grad, value, z, upstream_for(value))
    if not case.is_hostile:
        expected = Expected.of(call, z, labels)
        expected.check_value(value)
        expected.check_gradient(gradient)


def wrong_versions(value) -> list:
    """What a careless caller might pass for one argument. Some of these happen to be valid."""
    wrong = [None, "rows", 3]
    if isinstance(value, Tensor):
        wrong += [value.to(dtype) for dtype in (torch.half, torch.float, torch.double, torch.int8)]
        wrong += [value.to("meta"), value.to_sparse(), value.numpy(), value.new_zeros(())]
        wrong += [value[None], value.flatten(), value.new_zeros(()).expand_as(value)]
        for axis, size in enumerate(value.shape):
            for other in {0, max(size - 1, 0), size + 1}:
                wrong.append(value.new_zeros(*value.shape[:axis], other, *value.shape[axis + 1 :]))
        if value.dtype == torch.int32:
            wrong += [torch.full_like(value, place) for place in (-(2**31), -1, 2**31 - 1)]
        if value.ndim == 2:
            wrong += [value.new_empty(0, 2**63 - 1), value.new_empty(2**63 - 1, 0)]
    elif isinstance(value, np.ndarray):
        wrong += [value[:0], value[:-1].copy(), value[::-1], value[::-1].copy(), value[None]]
        wrong += [value + 1, value - 1, value * 0, value * 2**40, np.repeat(value, 2)]
        wrong += [value.astype(np.int8), np.zeros((), value.dtype), value.tolist()]
    elif isinstance(value, tuple | list):
        wrong += [value[:-1], *with_one_wrong(value)]
    elif isinstance(value, float):
        wrong += [math.nan, math.inf, -1e300, 0.0]
    elif isinstance(value, int):
        wrong += [-1, 0, 1, 2, 4, value + 1, 2**31, 2**63 - 1, -(2**63), 2**64]
    return wrong


def with_one_wrong(values: tuple) -> list[tuple]:
    return [
        (*values[:index], wrong, *values[index + 1 :])
        for index, value in enumerate(values)
        for wrong in wrong_versions(value)
    ]


def copied(value):
    if isinstance(value, tuple | list):
        return tuple(map(copied, value))
    return value.clone() if isinstance(value, Tensor) and value.is_cpu else value


class CarelessCaller:
    """Stands in for the bindings, and precedes each call by wrong ones."""

    def __init__(self, bindings):
        self.bindings = bindings

    def __getattr__(self, name):
        def call(*arguments):
            for wrong in with_one_wrong(copied(arguments)):
                with contextlib.suppress(TypeError, ValueError, IndexError, RuntimeError):
                    getattr(self.bindings, name)(*wrong)
            return getattr(self.bindings, name)(*arguments)

        return call


@each_seed(share=0.1)
@each_check
def test_the_bindings_survive_wrong_arguments(check, seed, monkeypatch):
    for dtype, bindings in cpu.KERNELS.items():
        monkeypatch.setitem(cpu.KERNELS, dtype, CarelessCaller(bindings))
    check(Case(f"careless {check.__name__} {seed}", max_rows=[40]))
