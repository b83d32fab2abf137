"""The classical statistics that the measures recover. docs/paper.md says which recovers which.

Each function takes a tensor or an array, [N, d] or [B, views, d], and labels as the measures do.
It works in float64 and returns a float64 tensor, with the classes in ascending order of label.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simkernels import checks
from simkernels.backends.closed_forms import moments
from simkernels.backends.contract import Reduction
from simkernels.batch import Batch, Integers, Labels, upload
from simkernels.functions import CovarianceLogDet
from simkernels.functions.pairs.class_pairs import PairFunction, pair_matrix, pair_sum
from simkernels.functions.pairs.unions import column_products, union_namer
from simkernels.ops.dense import pairwise
from simkernels.ops.entry import on_batch
from simkernels.ops.logdet import Namer, min_pivot, singular
from simkernels.ops.reductions import reduce_blocks
from simkernels.similarity import Kind, Phi, Similarity, check_similarity

type Embeddings = Tensor | NDArray[Any]


def within_class_variance(
    z: Embeddings, labels: Labels | None = None, per_class: bool = False
) -> Tensor:
    """The sum of each row's squared distance to its class's mean (Eq. 8), or its K terms.

    As in the paper, a class's term is not divided by its size.
    """
    checks.flag("per_class", per_class)
    scatters = _on_batch(lambda batch: moments(batch.rows, batch.groups).scatters, z, labels)
    return scatters if per_class else scatters.sum()


def generalized_variance(
    z: Embeddings, labels: Labels | None = None, per_class: bool = False, *, jitter: float = 0.0
) -> Tensor:
    """The sum over classes of logdet(covariance + jitter I) (Eq. 9), or its K terms.

    A covariance is divided by the class's size. A singular one needs a positive `jitter`.
    """
    checks.flag("per_class", per_class)
    logdets = _on_batch(CovarianceLogDet(jitter).per_class, z, labels)
    return logdets if per_class else logdets.sum()


def mean_separation(
    z: Embeddings, labels: Labels | None = None, per_pair: bool = False, *, weighted: bool = False
) -> Tensor:
    """The sum over pairs of classes of the squared distance between their means (Eq. 10).

    `weighted` multiplies each pair by n_a n_b (Eq. 47). `per_pair` gives the symmetric [K, K].
    """
    checks.flag("per_pair", per_pair)
    checks.flag("weighted", weighted)

    def compute(batch: Batch) -> Tensor:
        counts, means, _ = _centres(batch)
        weights = counts if weighted else torch.ones_like(counts)
        if per_pair:
            return pairwise(Phi(Kind.SQUARED_DISTANCE), means) * weights.outer(weights)
        # The sum over pairs is the means' scatter about their own mean, so it needs no [K, K].
        centre = (weights / weights.sum()) @ means
        return weights.sum() * weights.dot((means - centre).square().sum(1))

    return _on_batch(compute, z, labels)


def mahalanobis_separation(
    z: Embeddings, labels: Labels | None = None, per_pair: bool = False, *, jitter: float = 0.0
) -> Tensor:
    """The sum over pairs of classes of the squared Mahalanobis distance between their means.

    Each pair pools its own two covariances by class size (Eqs. 53 and 54), and adds jitter I, so
    the time is O(K^2 d^3). `per_pair` gives the symmetric [K, K].
    """
    checks.flag("per_pair", per_pair)
    jitter = checks.non_negative("jitter", jitter)

    def compute(batch: Batch) -> Tensor:
        separations = _mahalanobis_pairs(batch, jitter)
        if not per_pair:
            return pair_sum(separations)
        upper = pair_matrix(separations)
        return upper + upper.T

    return _on_batch(compute, z, labels)


def nearest_mode_coverage(z: Embeddings, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[K, K]: entry (a, b) sums, over the rows of class a, their largest similarity to class b.

    It says how much of a is covered by b. Entries (a, b) and (b, a) add up to FLQMI (Eq. 122).
    """
    check_similarity("similarity", similarity)

    def compute(batch: Batch) -> Tensor:
        peaks = reduce_blocks(batch, similarity.phi, Reduction.MAX)
        return peaks + similarity.shift * upload(batch.groups.counts, peaks).double()[:, None]

    return _on_batch(compute, z, labels, similarity.unit_length)


def _on_batch(
    compute: Callable[[Batch], Tensor],
    z: Embeddings,
    labels: Labels | None,
    unit_length: bool = False,
) -> Tensor:
    if isinstance(z, np.ndarray) and z.dtype.kind == "f":
        # A copy, since torch takes no read-only, reversed or byte-swapped array.
        z = torch.from_numpy(z.astype(np.float64, order="C"))
    elif not isinstance(z, Tensor):
        came = f"an array of {z.dtype}" if isinstance(z, np.ndarray) else type(z).__name__
        raise TypeError(f"embeddings must be a tensor or an array of floats, but got {came}.")
    rows = checks.embeddings(z)
    wide = (rows.cpu() if rows.is_mps else rows).double()  # MPS has no float64
    name = (compute.__qualname__.partition(".")[0], None)  # the function that it is written in
    return on_batch(name, compute, wide, labels, unit_length)


def _centres(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The classes' sizes, their means as seen from the first row, and the rows' residuals."""
    found = moments(batch.rows, batch.groups)
    return found.counts, found.means_from(found.anchors[:1]), found.residuals


def _mahalanobis_pairs(batch: Batch, jitter: float) -> PairFunction:
    groups, width = batch.groups, batch.rows.shape[1]
    counts, means, residuals = _centres(batch)

    def values(source: Tensor, a: Integers, b: Integers) -> Tensor:
        first, second = upload(a, source), upload(b, source)
        scatters, centres = source.split(width, dim=1)
        sizes = (counts[first] + counts[second])[:, None, None]
        pooled = (scatters[first] + scatters[second]) / sizes  # [P, d, d]
        pooled.diagonal(dim1=1, dim2=2).add_(jitter)
        factors = _cholesky(pooled, jitter, union_namer(groups, a, b))
        gaps = (centres[first] - centres[second]).mT  # [P, d, 1]
        whitened: Tensor = torch.linalg.solve_triangular(factors, gaps, upper=False)
        return whitened.square().sum((1, 2))

    source = torch.cat([column_products(residuals, groups, 0.0), means[:, None]], 1)
    return PairFunction(values, source, np.full(len(groups), width * width))


def _cholesky(matrices: Tensor, jitter: float, name: Namer) -> Tensor:
    """A matrix that is not finite raises no error, since the caller's guard gives NaN."""
    factors: Tensor
    factors, failed = torch.linalg.cholesky_ex(matrices)
    roots, diagonals = (each.diagonal(dim1=1, dim2=2) for each in (factors, matrices))
    is_noise = (roots.square() < min_pivot(roots.dtype, roots.shape[1]) * diagonals).any(1)
    is_singular = ((failed != 0) | is_noise) & diagonals.isfinite().all(1)
    if is_singular.any():
        raise ValueError(singular(name(int(is_singular.nonzero()[0])), jitter))
    return factors
