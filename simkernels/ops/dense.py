"""The public ops that take no labels."""

import itertools
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.backends.contract import Gathered
from simkernels.ops.autograd import Grads, Result, differentiable
from simkernels.ops.logdet import stack_logdets
from simkernels.ops.outside_graph import outside_graph
from simkernels.ops.retry import retry_in_float64, widen_if_extreme, widen_if_parallel
from simkernels.ops.too_large import explain
from simkernels.similarity import Kind, Phi, Similarity, check_similarity
from simkernels.verify.first_call import checked
from simkernels.verify.samples import leading_blocks, leading_rows

_CHEAPER = (
    "Pass a few rows at a time as x, with all that they meet as y. For each row's nearest row in "
    "each class, or its sum over each, sk.ops.class_max and class_sums hold no such matrix."
)


def pairwise_distances(x: Tensor, y: Tensor | None = None, squared: bool = False) -> Tensor:
    """Euclidean distances between the rows of x [N, d] and y [M, d], or of x and itself: [N, M].

    They stay accurate for near-duplicates. A distance of 0 is exact, and its gradient is 0.
    """
    kind = Kind.SQUARED_DISTANCE if checks.flag("squared", squared) else Kind.DISTANCE
    return _pairwise("pairwise_distances", x, y, Phi(kind), unit_length=False)


def pairwise_similarity(x: Tensor, y: Tensor | None = None, *, similarity: Similarity) -> Tensor:
    """s(x_i, y_j) for the rows of x [N, d] and y [M, d], or of x and itself: [N, M]."""
    check_similarity("similarity", similarity)
    values = _pairwise("pairwise_similarity", x, y, similarity.phi, similarity.unit_length)
    return values + similarity.shift if similarity.shift else values


@outside_graph
def _pairwise(name: str, x: Tensor, y: Tensor | None, phi: Phi, unit_length: bool) -> Tensor:
    if y is None or y is x:
        others = []
        checks.matrix("x", x)
    else:
        others = [y]
        checks.matching_matrices(("x", "y"), x, y)

    call = partial(retry_in_float64, partial(pairwise, phi, unit_length=unit_length))
    try:
        sides = x, *others
        return checked((name, None), x, partial(call, *sides), lambda: (call, leading_rows(*sides)))
    except RuntimeError as error:
        explain(error, (len(x), len(x if y is None else y)), x, _CHEAPER)
        raise


def pairwise(phi: Phi, *sides: Tensor, unit_length: bool = False) -> Tensor:
    """phi between two sets of rows, or within one, as a single node of the graph."""
    return differentiable(partial(_pairwise_forward, phi, unit_length), *sides)


def _pairwise_forward(phi: Phi, unit_length: bool, wants_grad: bool, *sides: Tensor) -> Result:
    backend = backend_for(sides[0])

    def pullback(upstream: Tensor, values: Tensor | None, *saved: Any) -> Grads:
        size = len(Gathered._fields)
        gathered = [Gathered(*saved[start : start + size]) for start in range(0, len(saved), size)]
        upstream = upstream.contiguous()
        values = upstream if values is None else values
        grads = backend.pairwise_grad(*_rows(gathered), phi, values, upstream)
        if not unit_length and gathered[0].guard is gathered[-1].guard is None:
            return grads[: len(gathered)]
        scale = _guarded(upstream.new_ones(()), gathered)
        return [
            backend.scatter(grad, scale, side, None, len(grad))
            for side, grad in zip(gathered, grads, strict=False)
            if grad is not None
        ]

    gathered = [backend.gather(side, None, unit_length) for side in sides]
    if unit_length:
        widen_if_parallel(gathered[0].rows)
    elif phi.kind == Kind.DISTANCE:
        for side in gathered:
            widen_if_extreme(side.rows)
    values = _guarded(backend.pairwise(*_rows(gathered), phi), gathered)
    # A dot product's gradient ignores the values, so the caller may change them in place.
    kept = None if phi.kind == Kind.DOT else values
    return values, pullback, (kept, *itertools.chain(*gathered))


def _rows(sides: list[Gathered]) -> tuple[Tensor, Tensor | None]:
    return sides[0].rows, sides[1].rows if len(sides) == 2 else None


def _guarded(result: Tensor, sides: list[Gathered]) -> Tensor:
    for side in sides:
        if side.guard is not None:
            result *= side.guard
    return result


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

    def call(stack: Tensor) -> Tensor:
        return retry_in_float64(lambda stack: stack_logdets(stack, complaint), stack)

    stack = matrices if len(shape) == 3 else matrices.reshape(shape[:-2].numel(), *shape[-2:])
    name = "cholesky_logdet", None
    logdets = checked(name, stack, partial(call, stack), lambda: (call, leading_blocks(stack)))
    return logdets if len(shape) == 3 else logdets.view(shape[:-2])
