"""The contract on the C++ kernels of csrc/. This side only allocates the results."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from simkernels.backends import closed_forms, reference
from simkernels.backends.contract import Factoring, Gathered, PairWeights, Reduction, Table
from simkernels.backends.reference import whole_loss as whole_loss
from simkernels.batch import IGNORED_LABEL, Array, Batch, Groups, Integers, Scalar
from simkernels.similarity import Kind, Phi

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


def _kept(
    batch: Batch, phi: Phi, reduction: Reduction, panel: range | None = None
) -> tuple[Tensor | None, bool]:
    """Where a small batch keeps its raw values for the next pass, and whether they are there."""
    size, width = batch.rows.shape
    # Half of the matrix is ever touched, so this is at most 2 MiB or four times the rows.
    if size > max(1024, 8 * width) or (panel is not None and len(panel) < size):
        return None, False
    name = "products" if phi.kind == Kind.DOT else "squared distances"
    if name in batch.kept:
        return batch.kept[name], True
    if reduction == Reduction.MAX:
        # Its gradient needs only the winners, but one over all rows sets another pass's scale.
        is_wanted = len(batch.groups) == 1
    else:
        is_wanted = batch.grad is not None or batch.rows.requires_grad
    if is_wanted:
        batch.kept[name] = batch.rows.new_empty(size, size)
    return batch.kept.get(name), False


def row_reduce(batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
    rows, kept = batch.rows, _kept(batch, phi, reduction)
    values = rows.new_empty(2, rows.shape[0])
    _KERNELS[rows.dtype].row_reduce(rows, batch.groups.offsets, phi, reduction, kept, values)
    return values


def _found(batch: Batch, phi: Phi, panel: range | None = None) -> tuple[Tensor | None, bool]:
    raw = batch.kept.get("products" if phi.kind == Kind.DOT else "squared distances")
    is_there = raw is not None and (panel is None or len(panel) == len(raw))
    return raw if is_there else None, is_there


def row_reduce_grad(
    batch: Batch, phi: Phi, reduction: Reduction, values: Tensor, upstream: Tensor
) -> None:
    rows, kept = batch.rows, _found(batch, phi)
    if reduction == Reduction.LOGSUMEXP and upstream.shape[0] == 2:
        upstream = torch.constant_pad_nd(upstream, (0, 0, 0, 1))
    _KERNELS[rows.dtype].row_reduce_grad(
        rows, batch.groups.offsets, phi, reduction, kept, values, upstream, batch.grad
    )


def class_reduce(x: Batch, y: Batch, phi: Phi, reduction: Reduction, panel: range) -> Table:
    if x is not y:
        return reference.class_reduce(x, y, phi, reduction, panel)
    values = x.rows.new_empty(len(y.groups), len(panel))
    winners = torch.empty_like(values, dtype=torch.int32) if reduction == Reduction.MAX else None
    kept = _kept(x, phi, reduction, panel)
    _KERNELS[values.dtype].class_reduce(
        x.rows, x.groups.offsets, phi, reduction, kept, panel.start, values, winners
    )
    return Table(values, winners)


def class_reduce_grad(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, panel: range, table: Table, upstream: Tensor
) -> None:
    if x is not y or x.grad is None:
        reference.class_reduce_grad(x, y, phi, reduction, panel, table, upstream)
        return
    kept = _found(x, phi, panel)
    _KERNELS[upstream.dtype].class_reduce_grad(
        x.rows, x.groups.offsets, phi, reduction, kept, panel.start, *table, upstream, x.grad
    )


def weighted_total(
    x: Batch, y: Batch, phi: Phi, reduction: Reduction, weights: PairWeights
) -> Scalar:
    if x is not y:
        return reference.weighted_total(x, y, phi, reduction, weights)
    total: float = _KERNELS[x.rows.dtype].weighted_total(
        x.rows, x.groups.offsets, phi, reduction, *weights, x.grad
    )
    return total


def contrast(
    x: Batch, columns: Sequence[Batch], gain: float, weights: Tensor | None, mirrored: bool = False
) -> Tensor:
    counts = x.groups.counts
    rest = torch.from_numpy((counts - 1).repeat(counts))
    firsts = torch.from_numpy(x.groups.offsets[:-1].repeat(counts))
    is_by_class = weights is None or torch.equal(weights, weights[firsts])
    if list(columns) != [x] or len(rest) < 2 or not is_by_class:
        return reference.contrast(x, columns, gain, weights, mirrored)
    phi, reduction = Phi(Kind.DOT, gain), Reduction.LOGSUMEXP
    values = row_reduce(x.merged(), phi, reduction)
    if weights is not None and x.grad is not None:
        values[1], weights = values[0], weights * (rest > 0)
        upstream = torch.stack([weights, weights, -weights / rest.clamp_min(1)])
        row_reduce_grad(x, phi, reduction, values, upstream)
    positives = gain * closed_forms.row_dots(x.rows, x.groups)[0] / rest
    return torch.where(rest > 0, values[0] - positives, 0).clamp_min_(0)


def ragged_logdet(batch: Batch, phi: Phi, how: Factoring) -> Tensor:
    rows, groups = batch.rows, batch.groups
    logdets = rows.new_empty(len(groups.counts))
    _KERNELS[rows.dtype].ragged_logdet(rows, groups.offsets, phi, how, logdets, batch.grad)
    return logdets


def cholesky_logdet(matrices: Tensor, min_pivot: float, inverses: Tensor | None) -> Tensor:
    logdets = matrices.new_empty(matrices.shape[0])
    _KERNELS[matrices.dtype].cholesky_logdet(matrices, min_pivot, logdets, inverses)
    return logdets
