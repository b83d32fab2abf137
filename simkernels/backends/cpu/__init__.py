"""The contract on the C++ kernels of csrc/. This side only allocates results and passes arrays."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from simkernels.backends.contract import Gathered, PairWeights, Reduction, Table
from simkernels.batch import Batch, Floats, Groups, Integers
from simkernels.similarity import Phi

try:
    import simkernels.backends.cpu._kernels as _kernels
except ModuleNotFoundError as error:
    raise ImportError(
        "its C++ kernels were not built. Install GCC or Clang, then install simkernels again."
    ) from error

# Symbols are found through a library's dependencies too, and libtorch_cpu is one of these.
_kernels.connect(torch._C.__file__)
_KERNELS = {torch.float32: _kernels.float32, torch.float64: _kernels.float64}

instruction_sets = _kernels.instruction_sets
instruction_set = _kernels.instruction_set

if _override := os.environ.get("SIMKERNELS_INSTRUCTION_SET"):
    _kernels.select_instruction_set(_override)


@contextlib.contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Runs the whole process on one of `instruction_sets()`, for tests and benchmarks."""
    before = instruction_set()
    _kernels.select_instruction_set(name)
    try:
        yield
    finally:
        _kernels.select_instruction_set(before)


def _array(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else tensor.numpy(force=True)


def takes(tensor: Tensor) -> bool:
    return tensor.is_cpu


def gather(z: Tensor, order: Integers | None, unit_length: bool) -> Gathered:
    z = (z if z.dtype in _KERNELS else z.float()).contiguous()
    size, width = z.shape
    rows = z.new_empty(size if order is None else len(order), width)
    inverse_lengths = z.new_empty(rows.shape[0]) if unit_length else None
    finite = _KERNELS[z.dtype].gather(_array(z), order, _array(rows), _array(inverse_lengths))
    return Gathered(rows, inverse_lengths, None if finite else z.new_full((), math.nan))


def scatter(
    grad: Tensor, scale: Tensor, gathered: Gathered, order: Integers | None, size: int
) -> Tensor:
    kept, width = grad.shape
    out = grad.new_empty(size, width) if kept == size else grad.new_zeros(size, width)
    rows, inverse_lengths, _ = gathered
    _KERNELS[grad.dtype].scatter(
        _array(grad), scale.item(), order, _array(rows), _array(inverse_lengths), _array(out)
    )
    return out


def pairwise(x: Tensor, y: Tensor | None, phi: Phi) -> Tensor:
    values = x.new_empty(x.shape[0], (x if y is None else y).shape[0])
    _KERNELS[x.dtype].pairwise(_array(x), _array(y), phi, _array(values))
    return values


def pairwise_grad(
    x: Tensor, y: Tensor | None, phi: Phi, values: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor | None]:
    grads = torch.zeros_like(x), None if y is None else torch.zeros_like(y)
    _KERNELS[x.dtype].pairwise_grad(
        _array(x), _array(y), phi, *map(_array, (values, upstream, *grads))
    )
    return grads


def row_reduce(rows: Tensor, groups: Groups, phi: Phi, reduction: Reduction) -> Tensor:
    values = rows.new_empty(2, rows.shape[0])
    _KERNELS[rows.dtype].row_reduce(_array(rows), groups.offsets, phi, reduction, _array(values))
    return values


def row_reduce_grad(
    rows: Tensor,
    groups: Groups,
    phi: Phi,
    reduction: Reduction,
    values: Tensor,
    upstream: Tensor,
    grad: Tensor,
) -> None:
    _KERNELS[rows.dtype].row_reduce_grad(
        _array(rows), groups.offsets, phi, reduction, *map(_array, (values, upstream, grad))
    )


def class_reduce(
    rows: Tensor, groups: Groups, phi: Phi, reduction: Reduction, panel: range
) -> Table:
    values = rows.new_empty(len(groups), len(panel))
    winners = torch.empty_like(values, dtype=torch.int32) if reduction == Reduction.MAX else None
    _KERNELS[rows.dtype].class_reduce(
        _array(rows), groups.offsets, phi, reduction, panel.start, _array(values), _array(winners)
    )
    return Table(values, winners)


def class_reduce_grad(
    rows: Tensor,
    groups: Groups,
    phi: Phi,
    reduction: Reduction,
    panel: range,
    table: Table,
    upstream: Tensor,
    grad: Tensor,
) -> None:
    arrays = map(_array, (*table, upstream, grad))
    _KERNELS[rows.dtype].class_reduce_grad(
        _array(rows), groups.offsets, phi, reduction, panel.start, *arrays
    )


def weighted_total(batch: Batch, phi: Phi, reduction: Reduction, weights: PairWeights) -> Tensor:
    rows = batch.rows
    total = _KERNELS[rows.dtype].weighted_total(
        _array(rows), batch.groups.offsets, phi, reduction, *weights, _array(batch.grad)
    )
    return _scalar(total, rows)


def _scalar(value: float, like: Tensor) -> Tensor:
    # Unlike new_full, this rounds a total past float32's range to infinity and does not raise.
    return like.new_tensor(value)


def ragged_logdet(
    batch: Batch, phi: Phi, jitter: Floats, weights: Floats, min_pivot: float
) -> tuple[Tensor, Tensor]:
    rows = batch.rows
    results = _factor_results(rows, len(jitter))
    arrays = map(_array, (*results, batch.grad))
    _KERNELS[rows.dtype].ragged_logdet(
        _array(rows), batch.groups.offsets, phi, jitter, weights, min_pivot, *arrays
    )
    return results


def cholesky_logdet(
    matrices: Tensor, min_pivot: float, inverses: Tensor | None
) -> tuple[Tensor, Tensor]:
    results = _factor_results(matrices, matrices.shape[0])
    arrays = map(_array, (*results, inverses))
    _KERNELS[matrices.dtype].cholesky_logdet(_array(matrices), min_pivot, *arrays)
    return results


def _factor_results(like: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(count), like.new_empty(count, dtype=torch.bool)
