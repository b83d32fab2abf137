"""The contract on the C++ kernels of csrc/. This side only allocates the results."""

import contextlib
import math
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from simkernels.backends.contract import Factoring, Gathered, Memo, PairWeights, Reduction, Table
from simkernels.backends.reference import whole_loss as whole_loss
from simkernels.batch import IGNORED_LABEL, Array, Batch, Groups, Integers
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


def takes(tensor: Tensor) -> bool:
    return tensor.is_cpu


def light(tensor: Tensor) -> Array:
    """Between two kernels, a NumPy call on a small array takes a third of the time of torch's."""
    return tensor.numpy()


def group(ids: Integers) -> tuple[Integers, Groups]:
    order, labels, counts, offsets = _kernels.group(ids, IGNORED_LABEL)
    return order, Groups(labels, counts, offsets)


def gather(
    z: Tensor, order: Integers | None, unit_length: bool, with_grad: bool = False
) -> Gathered:
    if z.dtype not in _KERNELS:
        z = z.float()
    z = (z.resolve_neg() if z.is_neg() else z).contiguous()
    size, width = z.shape
    if order is not None:
        size = len(order)
    rows = z.new_empty(size, width) if unit_length or order is not None else z
    inverse_lengths = z.new_empty(size) if unit_length else None
    grad = z.new_empty(size, width) if with_grad else None
    finite = _KERNELS[z.dtype].gather(z, order, rows, inverse_lengths, grad)
    return Gathered(rows, inverse_lengths, None if finite else z.new_full((), math.nan), grad)


def scatter(
    grad: Tensor, scale: Tensor, gathered: Gathered, order: Integers | None, size: int
) -> Tensor:
    kept, width = grad.shape
    out = grad.new_empty(size, width) if kept == size else grad.new_zeros(size, width)
    _KERNELS[grad.dtype].scatter(grad, scale, order, gathered.rows, gathered.inverse_lengths, out)
    return out


def transposed(table: Tensor) -> Tensor:
    out = table.new_empty(table.shape[1], table.shape[0])
    _KERNELS[table.dtype].transpose(table, out)
    return out


def pairwise(x: Tensor, y: Tensor | None, phi: Phi) -> Tensor:
    values = x.new_empty(x.shape[0], (x if y is None else y).shape[0])
    _KERNELS[x.dtype].pairwise(x, y, phi, values)
    return values


def pairwise_grad(
    x: Tensor, y: Tensor | None, phi: Phi, values: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor | None]:
    grads = torch.zeros_like(x), None if y is None else torch.zeros_like(y)
    _KERNELS[x.dtype].pairwise_grad(x, y, phi, values, upstream, *grads)
    return grads


def _memo(
    memo: Memo | None, rows: Tensor, panel: range | None = None
) -> tuple[Tensor | None, bool]:
    """Where a kernel keeps the raw values, and whether they are there already."""
    size, width = rows.shape
    # Half of the matrix is ever touched, so this is at most 2 MiB or four times the rows.
    if memo is None or size > max(1024, 8 * width) or (panel is not None and len(panel) < size):
        return None, False
    is_filled = memo.raw is not None
    if not is_filled:
        memo.raw = rows.new_empty(size, size)
    return memo.raw, is_filled


def row_reduce(
    rows: Tensor, groups: Groups, phi: Phi, reduction: Reduction, memo: Memo | None = None
) -> Tensor:
    values = rows.new_empty(2, rows.shape[0])
    _KERNELS[rows.dtype].row_reduce(rows, groups.offsets, phi, reduction, _memo(memo, rows), values)
    return values


def row_reduce_grad(
    rows: Tensor,
    groups: Groups,
    phi: Phi,
    reduction: Reduction,
    values: Tensor,
    upstream: Tensor,
    grad: Tensor,
    memo: Memo | None = None,
) -> None:
    if reduction == Reduction.LOGSUMEXP and upstream.shape[0] == 2:
        upstream = torch.constant_pad_nd(upstream, (0, 0, 0, 1))
    _KERNELS[rows.dtype].row_reduce_grad(
        rows, groups.offsets, phi, reduction, _memo(memo, rows), values, upstream, grad
    )


def class_reduce(
    rows: Tensor,
    groups: Groups,
    phi: Phi,
    reduction: Reduction,
    panel: range,
    memo: Memo | None = None,
) -> Table:
    values = rows.new_empty(len(groups), len(panel))
    winners = torch.empty_like(values, dtype=torch.int32) if reduction == Reduction.MAX else None
    kept = _memo(memo, rows, panel)
    _KERNELS[rows.dtype].class_reduce(
        rows, groups.offsets, phi, reduction, kept, panel.start, values, winners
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
    memo: Memo | None = None,
) -> None:
    kept = _memo(memo, rows, panel)
    _KERNELS[rows.dtype].class_reduce_grad(
        rows, groups.offsets, phi, reduction, kept, panel.start, *table, upstream, grad
    )


def weighted_total(batch: Batch, phi: Phi, reduction: Reduction, weights: PairWeights) -> float:
    rows = batch.rows
    total: float = _KERNELS[rows.dtype].weighted_total(
        rows, batch.groups.offsets, phi, reduction, *weights, batch.grad
    )
    return total


def ragged_logdet(batch: Batch, phi: Phi, how: Factoring) -> Tensor:
    rows, groups = batch.rows, batch.groups
    logdets = rows.new_empty(len(groups.counts))
    _KERNELS[rows.dtype].ragged_logdet(rows, groups.offsets, phi, how, logdets, batch.grad)
    return logdets


def cholesky_logdet(matrices: Tensor, min_pivot: float, inverses: Tensor | None) -> Tensor:
    logdets = matrices.new_empty(matrices.shape[0])
    _KERNELS[matrices.dtype].cholesky_logdet(matrices, min_pivot, logdets, inverses)
    return logdets
