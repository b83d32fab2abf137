"""Log-determinants of class blocks, each taken on the smaller side of its Gram matrix."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from simkernels.backends import backend_for
from simkernels.backends.contract import Factoring
from simkernels.batch import IGNORED_LABEL, Batch, Groups, Scalar, summed, upload
from simkernels.ops.autograd import Grads, Result, differentiable
from simkernels.ops.retry import NeedsFloat64, known_to_fail
from simkernels.similarity import Kind, Phi, Similarity, check_similarity, refuse_shift

MAX_BLOCK_ROWS = 16_384

#: Names a block, by its index, in an error.
type Namer = Callable[[int], str]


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
    return refuse_shift(name, similarity, "LogDet")


def class_logdets(
    batch: Batch, phi: Phi, jitter: float, name: Namer | None = None, *, of_covariance: bool = False
) -> Tensor:
    """logdet(phi(C, C) + jitter I) for each class, [K]. Differentiable.

    With `of_covariance`, phi is the dot product and the block is the class's d x d covariance.
    """
    groups = batch.groups

    def pullback(upstream: Tensor, grad: Tensor) -> Grads:
        return (grad * upstream.index_select(0, upload(groups.classes(), grad))[:, None],)

    def forward(wants_grad: bool, rows: Tensor) -> Result:
        # A row belongs to one block, so one buffer holds every block's gradient.
        grad = torch.zeros_like(rows) if wants_grad else None
        logdets, _ = _logdets(Batch(rows, groups, grad), phi, jitter, 1.0, name, of_covariance)
        return logdets, pullback, (grad,)

    return differentiable(forward, batch.rows)


def logdet_total(
    batch: Batch,
    phi: Phi,
    jitter: float,
    weight: float,
    name: Namer | None = None,
    *,
    of_covariance: bool = False,
) -> Scalar:
    """weight * the sum of `class_logdets`, as a term."""
    return weight * _logdets(batch, phi, jitter, weight, name, of_covariance)[1]


def stack_logdets(matrices: Tensor, complaint: Namer) -> Tensor:
    """The log-determinants of [B, n, n]. Differentiable. `complaint` words the error for one."""

    def pullback(upstream: Tensor, inverses: Tensor) -> tuple[Tensor]:
        return (inverses * upstream.reshape(-1, 1, 1),)

    def forward(wants_grad: bool, stack: Tensor) -> Result:
        stack = (stack if stack.dtype.itemsize > 2 else stack.float()).contiguous()
        backend, inverses = backend_for(stack), torch.empty_like(stack) if wants_grad else None
        logdets = backend.cholesky_logdet(stack, min_pivot(stack.dtype, stack.shape[1]), inverses)
        total = summed(logdets)
        if known_to_fail(total != total):
            failed = logdets.isnan()
            _raise_for(failed & stack.isfinite().all(dim=(1, 2)), stack.dtype, complaint)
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
    batch: Batch, phi: Phi, jitter: float, weight: float, name: Namer | None, of_covariance: bool
) -> tuple[Tensor, Scalar]:
    """The log-determinants and their sum."""
    rows, groups, backend = batch.rows, batch.groups, backend_for(batch.rows)
    width, largest = rows.shape[1], groups.largest
    side = min(largest, width) if phi.kind == Kind.DOT else largest
    name = name or partial(class_name, groups)
    if side > MAX_BLOCK_ROWS:
        raise ValueError(
            f"LogDet factors blocks of at most {MAX_BLOCK_ROWS:,} rows, but "
            f"{name(int(groups.counts.argmax()))} has {largest:,}. With sk.Cosine() or sk.Dot() on "
            "fewer columns than that, it factors a d x d matrix instead, for any number of rows."
        )
    how = Factoring(jitter, weight, min_pivot(rows.dtype, side), of_covariance)
    logdets = backend.ragged_logdet(batch, phi, how)
    if jitter != 1 and (of_covariance or side < largest):
        # The larger side of a Gram matrix has the same eigenvalues, and zeros for the rest.
        zeros = np.maximum(width - groups.counts if of_covariance else groups.counts - width, 0)
        logdets += upload(zeros * math.log(jitter) if jitter else np.where(zeros, np.nan, 0), rows)
    total = summed(logdets)
    # Rows that are not finite need no error, since the caller's guard makes the result NaN.
    if known_to_fail(total != total) and rows.isfinite().all():
        _raise_for(logdets.isnan(), rows.dtype, lambda block: singular(name(block), jitter))
    return logdets, total


def class_name(groups: Groups, index: int) -> str:
    label = groups.labels[index]
    return "the whole batch" if label == IGNORED_LABEL else f"class {label}"
