"""The public ops that take no labels."""

from typing import Any

import numpy as np
from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.ops.autograd import differentiable
from simkernels.ops.compiled import outside_graph
from simkernels.ops.entry import gather, guarded, retry_in_float64
from simkernels.ops.logdet import stack_logdets
from simkernels.similarity import Kind, Phi, Similarity, check_similarity


def pairwise_distances(x: Tensor, y: Tensor | None = None, squared: bool = False) -> Tensor:
    """Euclidean distances between the rows of x [N, d] and y [M, d], or of x and itself: [N, M].

    They stay accurate for near-duplicates. A distance of 0 is exact, and its gradient is 0.
    """
    kind = Kind.SQUARED_DISTANCE if checks.flag("squared", squared) else Kind.DISTANCE
    return _pairwise(x, y, Phi(kind), unit_length=False)


def pairwise_similarity(x: Tensor, y: Tensor | None = None, *, similarity: Similarity) -> Tensor:
    """s(x_i, y_j) for the rows of x [N, d] and y [M, d], or of x and itself: [N, M]."""
    check_similarity("similarity", similarity)
    values = _pairwise(x, y, similarity.phi, similarity.unit_length)
    return values + similarity.shift if similarity.shift else values


@outside_graph
def _pairwise(x: Tensor, y: Tensor | None, phi: Phi, unit_length: bool) -> Tensor:
    if y is None or y is x:
        sides = [gather(checks.matrix("x", x), None, unit_length)]
    else:
        checks.matching_matrices(("x", "y"), x, y)
        sides = [gather(side, None, unit_length) for side in (x, y)]
    values = pairwise(phi, *(rows for rows, _ in sides))
    for _, guard in sides:
        values = guarded(values, guard)
    return values


def pairwise(phi: Phi, *sides: Tensor) -> Tensor:
    """phi between two sets of working rows, or within one."""
    backend = backend_for(sides[0])
    count = len(sides)

    def pullback(upstream: Tensor, x: Tensor, y: Tensor | None, values: Tensor) -> Any:
        return backend.pairwise_grad(x, y, phi, values, upstream.contiguous())[:count]

    def forward(wants_grad: bool, x: Tensor, y: Tensor | None = None) -> Any:
        values = backend.pairwise(x, y, phi)
        return values, pullback, (x, y, values)

    return differentiable(forward, *sides)


@outside_graph
def cholesky_logdet(matrices: Tensor) -> Tensor:
    """The log-determinants of symmetric positive definite matrices: [..., n, n] -> [...].

    Each matrix is read as (A + A^T) / 2. Where float32 cannot factor one accurately, the call
    runs in float64. A matrix that is not positive definite raises a ValueError, and one that is
    not finite gives NaN.
    """
    shape = checks.float_tensor("matrices", matrices).shape
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"matrices must be [..., n, n], but got shape {list(shape)}.")

    def complaint(index: int) -> str:
        place = [int(i) for i in np.unravel_index(index, shape[:-2])]
        return (
            f"matrices{place or ''} is not positive definite, even in float64. If it is only "
            "singular, add a jitter to its diagonal."
        )

    stack = matrices if len(shape) == 3 else matrices.reshape(shape[:-2].numel(), *shape[-2:])
    logdets = retry_in_float64(lambda stack: stack_logdets(stack, complaint), stack)
    return logdets if len(shape) == 3 else logdets.view(shape[:-2])
