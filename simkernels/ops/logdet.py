"""Log-determinants of class blocks, each taken on the smaller side of its Gram matrix."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from simkernels.backends import backend_for
from simkernels.backends.contract import Backend
from simkernels.backends.panels import padded_rows, size_buckets
from simkernels.batch import IGNORED_LABEL, Batch, Floats, Groups, Integers, upload
from simkernels.ops.autograd import differentiable
from simkernels.ops.retry import NeedsFloat64, known_to_fail
from simkernels.similarity import Kind, Phi, Similarity, check_similarity

MAX_BLOCK_ROWS = 16_384

#: Names a block, by its index, in an error.
Namer: TypeAlias = Callable[[int], str]


def min_pivot(dtype: torch.dtype, size: int) -> float:
    """The smallest pivot that is trusted in a block of this size, as a share of its diagonal."""
    if dtype == torch.float64:
        return 64 * torch.finfo(dtype).eps * size  # anything smaller is rounding noise
    # On tight classes the float32 gradient's error measured up to 3e-7 * sqrt(size) / that share.
    return max(1 / 64, math.sqrt(size) / 300)


def check_positive_definite(name: str, value: object) -> Similarity:
    similarity = check_similarity(name, value)
    if similarity.phi.kind not in (Kind.DOT, Kind.RBF):
        raise ValueError(
            f"{name} must be positive definite for LogDet, but got {similarity!r}, which is not. "
            "Use sk.RBF, sk.Cosine or sk.Dot."
        )
    return similarity


def class_logdets(
    batch: Batch, phi: Phi, jitter: float, name: Namer | None = None, *, of_columns: bool = False
) -> Tensor:
    """logdet(phi(C, C) + jitter I) for each class, [K]. Differentiable.

    With `of_columns`, the block is the d x d matrix of dot products of the class's columns.
    """
    groups = batch.groups
    ones = np.ones(len(groups))

    def pullback(upstream: Tensor, grad: Tensor) -> tuple[Tensor]:
        return (grad * upstream.index_select(0, upload(groups.classes(), grad))[:, None],)

    def forward(wants_grad: bool, rows: Tensor) -> Any:
        # A row belongs to one block, so one buffer holds every block's gradient.
        grad = torch.zeros_like(rows) if wants_grad else None
        logdets = _logdets(Batch(rows, groups, grad), phi, jitter * ones, ones, name, of_columns)
        return logdets, pullback, (grad,)

    return differentiable(forward, batch.rows)


def logdet_total(
    batch: Batch, phi: Phi, jitter: Floats, weights: Floats, *, of_columns: bool = False
) -> Tensor:
    """The sum over classes of weights[c] * logdet(phi(C, C) + jitter[c] I), as a term."""
    logdets = _logdets(batch, phi, jitter, weights, None, of_columns)
    return logdets.dot(upload(weights, logdets))


def stack_logdets(matrices: Tensor, complaint: Namer) -> Tensor:
    """The log-determinants of [B, n, n]. Differentiable. `complaint` words the error for one."""

    def pullback(upstream: Tensor, inverses: Tensor) -> tuple[Tensor]:
        return (inverses * upstream[:, None, None],)

    def forward(wants_grad: bool, stack: Tensor) -> Any:
        stack = stack.to(torch.promote_types(stack.dtype, torch.float32)).contiguous()
        inverses = torch.empty_like(stack) if wants_grad else None
        logdets, failed = backend_for(stack).cholesky_logdet(
            stack, min_pivot(stack.dtype, stack.shape[1]), inverses
        )
        if known_to_fail(failed):
            _raise_for(failed & stack.isfinite().all(dim=(1, 2)), stack.dtype, complaint)
            logdets[failed] = torch.nan
            if inverses is not None:
                inverses[failed] = torch.nan
        return logdets, pullback, (inverses,)

    return differentiable(forward, matrices)


def singular(name: str, jitter: float) -> str:
    return (
        f"The matrix of {name} is not positive definite, even in float64, with jitter={jitter:g}. "
        "Its rows repeat or depend on each other: raise jitter."
    )


def _raise_for(failed: Tensor, dtype: torch.dtype, complaint: Namer) -> None:
    if failed.any():
        raise (
            ValueError(complaint(int(failed.nonzero()[0])))
            if dtype == torch.float64
            else NeedsFloat64
        )


def _logdets(
    batch: Batch, phi: Phi, jitter: Floats, weights: Floats, name: Namer | None, of_columns: bool
) -> Tensor:
    rows, counts = batch.rows, batch.groups.counts
    name = name or (lambda block: class_name(batch.groups, block))
    _refuse_large_blocks(batch, phi, name)
    logdets, failed = _factor(backend_for(rows), batch, phi, jitter, weights)
    if phi.kind == Kind.DOT:
        # The larger side of a Gram matrix has the same eigenvalues, and zeros for the rest.
        zeros = (rows.shape[1] - counts if of_columns else counts - rows.shape[1]).clip(0)
        if zeros.any():
            logdets += upload(zeros * np.log(np.where(jitter > 0, jitter, 1)), rows)
            if not jitter.all():
                failed |= upload((zeros > 0) & (jitter == 0), rows)
    # Rows that are not finite need no error, since the caller's guard makes the result NaN.
    if known_to_fail(failed) and rows.isfinite().all():
        _raise_for(failed, rows.dtype, lambda block: singular(name(block), jitter[block]))
    return logdets


def class_name(groups: Groups, index: int) -> str:
    label = groups.labels[index]
    return "the whole batch" if label == IGNORED_LABEL else f"class {label}"


def _refuse_large_blocks(batch: Batch, phi: Phi, name: Namer) -> None:
    size, width = batch.rows.shape
    if size <= MAX_BLOCK_ROWS or (phi.kind == Kind.DOT and width <= MAX_BLOCK_ROWS):
        return
    largest = int(batch.groups.counts.argmax())
    if batch.groups.counts[largest] > MAX_BLOCK_ROWS:
        raise ValueError(
            f"LogDet factors blocks of at most {MAX_BLOCK_ROWS:,} rows, but {name(largest)} has "
            f"{batch.groups.counts[largest]:,}. With sk.Cosine() or sk.Dot() on fewer columns "
            "than that, it factors a d x d matrix instead, for any number of rows."
        )


def _factor(
    backend: Backend, batch: Batch, phi: Phi, jitter: Floats, weights: Floats
) -> tuple[Tensor, Tensor]:
    """The backend's `ragged_logdet`, with each Gram matrix taken on its smaller side."""
    rows, groups, grad = batch.rows, batch.groups, batch.grad
    width, largest = rows.shape[1], int(groups.counts.max(initial=0))
    if phi.kind != Kind.DOT or largest <= width:
        return backend.ragged_logdet(batch, phi, jitter, weights, min_pivot(rows.dtype, largest))
    if len(groups) == 1:
        return _factor_tall(backend, rows[None], grad, jitter, weights)
    logdets = rows.new_empty(len(groups))
    failed = torch.empty_like(logdets, dtype=torch.bool)

    def solve(classes: Integers, index: Tensor, part: Tensor) -> None:
        part_grad = None if grad is None else grad.new_zeros(len(index), width)
        problem, here = (jitter[classes], weights[classes]), upload(classes, rows)
        if part.dim() == 2:
            short = Batch(part, Groups.of_sizes(groups.counts[classes]), part_grad)
            logdets[here], failed[here] = _factor(backend, short, phi, *problem)
        else:
            logdets[here], failed[here] = _factor_tall(backend, part, part_grad, *problem)
        if grad is not None and part_grad is not None:
            grad.index_add_(0, index, part_grad)

    is_tall = groups.counts > width
    if len(short_classes := np.flatnonzero(~is_tall)):
        index = upload(groups.members(short_classes), rows)
        solve(short_classes, index, rows.index_select(0, index))
    for bucket, members in size_buckets(groups, np.flatnonzero(is_tall)):
        # Zero rows change nothing in Z^T Z, and get no gradient.
        solve(bucket, *padded_rows(rows, members))
    return logdets, failed


def _factor_tall(
    backend: Backend,
    padded: Tensor,  # [B, longest, d]
    grad: Tensor | None,  # [B * longest, d]
    jitter: Floats,
    weights: Floats,
) -> tuple[Tensor, Tensor]:
    """logdet(Z^T Z + jitter I) for each block Z. These products are few and large, so torch's."""
    products = padded.mT @ padded
    jitter_and_weights = upload(np.array([jitter, 2 * weights])[..., None], padded)
    products.diagonal(dim1=1, dim2=2).add_(jitter_and_weights[0])
    inverses = None if grad is None else torch.empty_like(products)
    result = backend.cholesky_logdet(products, min_pivot(padded.dtype, padded.shape[2]), inverses)
    if grad is not None and inverses is not None:
        grad.view_as(padded).baddbmm_(padded, inverses.mul_(jitter_and_weights[1, ..., None]))
    return result
