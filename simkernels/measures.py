"""The submodular information measures of a labelled batch."""

import copy
from typing import ClassVar

import torch
from torch import Tensor

from simkernels import checks
from simkernels.batch import Batch, Labels, Scalar
from simkernels.functions.base import SetFunction, check_set_function
from simkernels.objectives.base import Objective
from simkernels.objectives.call import Call
from simkernels.ops.entry import on_batch
from simkernels.ops.too_large import matrix_by_class


def total_information(
    f: SetFunction, z: Tensor, labels: Labels | None = None, per_class: bool = False
) -> Tensor:
    """The sum of f(C_c) over the classes, or with `per_class` its K terms by ascending label."""
    if checks.flag("per_class", per_class):
        unit_length = check_set_function("f", f).unit_length
        name = ("total_information per class", type(f))
        return on_batch(
            name, lambda batch: _as_it_is_now(f).per_class(batch), z, labels, unit_length
        )
    return _TotalInformation(f).run(Call([z], [labels]))


def total_correlation(f: SetFunction, z: Tensor, labels: Labels | None = None) -> Tensor:
    """The sum of f(C_c) over the classes, less f of the whole batch."""
    return _TotalCorrelation(f).run(Call([z], [labels]))


def mutual_information(
    f: SetFunction, z: Tensor, labels: Labels | None = None, per_pair: bool = False
) -> Tensor:
    """The sum of I(C_a; C_b) over a < b, or with `per_pair` their symmetric [K, K] matrix."""
    if not checks.flag("per_pair", per_pair):
        return _MutualInformation(f).run(Call([z], [labels]))

    def symmetric(batch: Batch) -> Tensor:
        upper = _as_it_is_now(f).per_pair(batch).triu(1)
        return upper + upper.T

    unit_length = check_set_function("f", f).unit_length
    name = ("mutual_information per pair", type(f))
    return matrix_by_class(lambda: on_batch(name, symmetric, z, labels, unit_length), z, labels)


def set_mutual_information(f: SetFunction, a: Tensor, b: Tensor) -> Tensor:
    """I(A; B) for the rows a [N, d] and b [M, d], which together are the ground set."""
    checks.matching_matrices(("a", "b"), a, b)
    if not (len(a) and len(b)):
        raise ValueError(f"a and b must not be empty, but got {len(a)} and {len(b)} rows.")
    labels = torch.arange(len(a) + len(b), device="cpu") >= len(a)
    return mutual_information(f, torch.cat([a, b]), labels)


def _as_it_is_now(f: SetFunction) -> SetFunction:
    """The backward pass may compute parts again, by which time a schedule may have changed `f`."""
    return copy.deepcopy(f)


class _Measure(Objective):
    settings: ClassVar = {"f": check_set_function}

    def __init__(self, f: SetFunction) -> None:
        self.f = f

    @property
    def unit_length(self) -> bool:
        return self.f.unit_length


class _TotalInformation(_Measure):
    def evaluate(self, batch: Batch) -> Scalar:
        return self.f.total(batch, 1.0)


class _TotalCorrelation(_Measure):
    def evaluate(self, batch: Batch) -> Scalar:
        return self.f.correlation(batch)


class _MutualInformation(_Measure):
    def evaluate(self, batch: Batch) -> Scalar:
        return self.f.total(batch, 0.0, 1.0)
