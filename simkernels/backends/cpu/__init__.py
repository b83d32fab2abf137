"""The contract on the C++ kernels of csrc/. This side only allocates the results."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from simkernels.backends import closed_forms, cpu
from simkernels.backends.contract import Factoring, Gathered, PairWeights, Reduction, Table
from simkernels.backends.cpu.bfloat16 import suit_bfloat16
from simkernels.backends.cpu.extension import KERNELS, extension
from simkernels.backends.cpu.selection import PairList
from simkernels.backends.cpu.selection import excess_sums as excess_sums
from simkernels.backends.cpu.selection import pairwise_streamed as pairwise_streamed
from simkernels.backends.panels import total_by_panels
from simkernels.backends.reference import whole_loss as whole_loss
from simkernels.batch import Batch, Integers, Scalar
from simkernels.similarity import Kind, Phi

pair_list = PairList
instruction_sets = extension.instruction_sets
instruction_set = extension.instruction_set

if _override := os.environ.get("SIMKERNELS_INSTRUCTION_SET"):
    extension.select_instruction_set(_override)


@contextlib.contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Runs the whole process on one of `instruction_sets()`, for tests and benchmarks."""
    before = instruction_set()
    extension.select_instruction_set(name)
    try:
        yield
    finally:
        extension.select_instruction_set(before)


def multiplies_bfloat16() -> bool:
    return extension.bfloat16_products() == "native"


def takes(tensor: Tensor) -> bool:
    return tensor.is_cpu


def gather(
    z: Tensor, order: Integers | None, unit_length: bool, with_grad: bool = False
) -> Gathered:
    if z.dtype not in KERNELS and z.dtype != torch.bfloat16:
        z = z.float()
    z = (z.resolve_neg() if z.is_neg() else z).contiguous()
    size, width = z.shape
    if order is not None:
        size = len(order)
    rows = z
    if z.dtype == torch.bfloat16:
        rows = z.new_empty(size, width, dtype=torch.float32)
    elif unit_length or order is not None:
        rows = z.new_empty(size, width)
    inverse_lengths = rows.new_empty(size) if unit_length else None
    grad = rows.new_empty(size, width) if with_grad else None
    finite = KERNELS[rows.dtype].gather(z, order, rows, inverse_lengths, grad)
    return Gathered(rows, inverse_lengths, None if finite else rows.new_full((), math.nan), grad)


def scatter(
    grad: Tensor, scale: Tensor, gathered: Gathered, order: Integers | None, size: int
) -> Tensor:
    kept, width = grad.shape
    out = grad.new_empty(size, width) if kept == size else grad.new_zeros(size, width)
    KERNELS[grad.dtype].scatter(grad, scale, order, gathered.rows, gathered.inverse_lengths, out)
    return out


def pairwise(x: Tensor, y: Tensor | None, phi: Phi) -> Tensor:
    values = x.new_empty(x.shape[0], (x if y is None else y).shape[0])
    KERNELS[x.dtype].pairwise(x, y, phi, values)
    return values


def pairwise_grad(
    x: Tensor, y: Tensor | None, phi: Phi, values: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor | None]:
    grads = torch.zeros_like(x), None if y is None else torch.zeros_like(y)
    KERNELS[x.dtype].pairwise_grad(x, y, phi, values, upstream, *grads)
    return grads


def _sides(x: Batch, *columns: Batch, has_products: bool = True) -> list[object]:
    """As the bindings take them. Among the columns, None stands for x."""
    scaled = has_products and suit_bfloat16(x, columns) and multiplies_bfloat16()

    def side(y: Batch) -> object:
        return y.rows, y.groups.offsets, y.groups.labels, y.grad, y.scales if scaled else None

    return [side(x), *(None if y is x else side(y) for y in columns)]


def _memo(
    x: Batch, y: Batch, phi: Phi, rows: int, *, may_start: bool = False
) -> tuple[Tensor | None, bool]:
    """Where a small batch keeps its raw values between passes, and whether they are there yet."""
    size, width = x.rows.shape
    # Half of the matrix is ever touched, so this is at most 2 MiB or four times the rows.
    if x is not y or rows < size or size > max(1024, 8 * width):
        return None, False
    name = "products" if phi.kind == Kind.DOT else "squared distances"
    is_filled = name in x.kept
    if may_start and not is_filled:
        x.kept[name] = x.rows.new_empty(size, size)
    return x.kept.get(name), is_filled


def _has_second_pass(batch: Batch, reduction: Reduction) -> bool:
    if reduction == Reduction.MAX:
        # Its gradient needs only the winners, but one over all rows sets another pass's scale.
        return len(batch.groups) == 1
    return batch.grad is not None or batch.rows.requires_grad


def row_reduce(batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
    rows, size = batch.rows, batch.rows.shape[0]
    memo = _memo(batch, batch, phi, size, may_start=_has_second_pass(batch, reduction))
    values = rows.new_empty(2, size)
    KERNELS[rows.dtype].row_reduce(rows, batch.groups.offsets, phi, reduction, memo, values)
    return values


def row_reduce_grad(
    batch: Batch, phi: Phi, reduction: Reduction, values: Tensor, upstream: Tensor
) -> None:
    rows, memo = batch.rows, _memo(batch, batch, phi, values.shape[1])
    KERNELS[rows.dtype].row_reduce_grad(
        rows, batch.groups.offsets, phi, reduction, memo, values, upstream, batch.grad
    )


def class_reduce(x: Batch, y: Batch, phi: Phi, reduction: Reduction, panel: range) -> Table:
    values = x.rows.new_empty(len(y.groups), len(panel))
    winners = torch.empty_like(values, dtype=torch.int32) if reduction == Reduction.MAX else None
    memo = _memo(x, y, phi, len(panel), may_start=_has_second_pass(x, reduction))
    KERNELS[values.dtype].class_reduce(
        *_sides(x, y), phi, reduction, memo, panel.start, values, winners
    )
    return Table(values, winners)


def class_reduce_grad(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, panel: range, table: Table, upstream: Tensor
) -> None:
    KERNELS[upstream.dtype].class_reduce_grad(
        *_sides(x, y), phi, reduction, _memo(x, y, phi, len(panel)), panel.start, *table, upstream
    )


def weighted_total(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, weights: PairWeights
) -> Scalar:
    if x is not y and reduction == Reduction.MAX:
        return total_by_panels(cpu, x, y, phi, reduction, weights)
    # Between two sides, the C++ has one closed sum: the squared distances within classes.
    if x is not y and phi.has_closed_sums and (phi.kind == Kind.DOT or np.any(weights.row)):
        return closed_forms.weighted_sum(x, y, phi, weights)
    sides = _sides(x, y, has_products=reduction == Reduction.MAX or not phi.has_closed_sums)
    total: float = KERNELS[x.rows.dtype].weighted_total(*sides, phi, reduction, *weights)
    return total


def contrast(
    x: Batch, columns: Sequence[Batch], gain: float, weights: Tensor | None, mirrored: bool = False
) -> Tensor:
    terms = x.rows.new_empty(x.rows.shape[0] + (columns[0].rows.shape[0] if mirrored else 0))
    rows, *sides = _sides(x, *columns)
    KERNELS[terms.dtype].contrast(rows, sides, gain, mirrored, weights, terms)
    return terms


def ragged_logdet(batch: Batch, phi: Phi, how: Factoring) -> Tensor:
    rows, groups = batch.rows, batch.groups
    logdets = rows.new_empty(len(groups.counts))
    KERNELS[rows.dtype].ragged_logdet(rows, groups.offsets, phi, how, logdets, batch.grad)
    return logdets


def cholesky_logdet(matrices: Tensor, min_pivot: float, inverses: Tensor | None) -> Tensor:
    logdets = matrices.new_empty(matrices.shape[0])
    KERNELS[matrices.dtype].cholesky_logdet(matrices, min_pivot, logdets, inverses)
    return logdets
