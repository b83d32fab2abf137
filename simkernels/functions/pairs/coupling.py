"""LogDet's mutual information without a subtraction, for sets that barely overlap.

With S_A + jitter I = L_A L_A^T and M = L_A^-1 S_AB L_B^-T, I(A; B) = -logdet(I - M M^T). Every term
of that, and of its gradient, shrinks with S_AB. It is slower than three log-determinants, so it is
used only where their difference is lost in rounding.
"""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simkernels.backends.closed_forms import add_up, by_autograd
from simkernels.backends.panels import size_buckets
from simkernels.backends.reference.pairs import phi_values
from simkernels.batch import Batch, Groups, Integers, Scalar, upload
from simkernels.functions.pairs.class_pairs import PairFunction
from simkernels.similarity import Kind, Phi


def coupled_pairs(
    batch: Batch, phi: Phi, jitter: float, wanted: NDArray[np.bool_] | None = None
) -> PairFunction:
    """I(C_a; C_b) for the pairs of classes that `wanted` [K, K] marks, or for all. Others are 0."""
    counts, width = batch.groups.counts, batch.rows.shape[1]

    def values(rows: Tensor, a: Integers, b: Integers) -> Tensor:
        chosen = np.arange(len(a)) if wanted is None else np.flatnonzero(wanted[a, b])
        found = _information(rows, batch.groups, phi, jitter, a[chosen], b[chosen])
        return rows.new_zeros(len(a)).index_copy(0, upload(chosen, rows), found)

    sides = np.minimum(counts, width) if phi.kind == Kind.DOT else counts
    # Autograd keeps about this many copies of a pair's rows and of its blocks.
    return PairFunction(values, batch.rows, 2 * counts * width + 8 * sides**2)


def coupled_correlation(batch: Batch, phi: Phi, jitter: float) -> Scalar:
    """The total correlation, as a term.

    It is the sum of the information between each two sets that are joined, on any way from the
    classes to the whole batch. Here neighbours are joined, round after round.
    """

    def between_neighbours(sets: Groups, rows: Tensor) -> Tensor:
        firsts = np.arange(0, len(sets) - 1, 2)
        return _information(rows, sets, phi, jitter, firsts, firsts + 1).sum()

    rounds, sets = [], batch.groups
    while len(sets) > 1:
        rounds.append(by_autograd(partial(between_neighbours, sets), batch.rows, batch.grad))
        sets = Groups.of_sizes(np.add.reduceat(sets.counts, np.arange(0, len(sets), 2)))
    return add_up(rounds)


def _information(
    rows: Tensor, sets: Groups, phi: Phi, jitter: float, a: Integers, b: Integers
) -> Tensor:
    """I(set a[p]; set b[p]) for each p, in stacks of like sizes."""
    values = rows.new_zeros(len(a))
    for firsts, _ in size_buckets(sets, np.unique(a)):
        for seconds, _ in size_buckets(sets, np.unique(b[np.isin(a, firsts)])):
            pairs = np.flatnonzero(np.isin(a, firsts) & np.isin(b, seconds))
            x, x_is_real, x_factor = _factored(rows, sets, a[pairs], phi, jitter)
            y, y_is_real, y_factor = _factored(rows, sets, b[pairs], phi, jitter)
            cross = phi_values(x, y, phi) * (x_is_real[:, :, None] & y_is_real[:, None])
            half = torch.linalg.solve_triangular(x_factor, cross, upper=False)
            whitened = torch.linalg.solve_triangular(y_factor, half.mT, upper=False)  # M^T
            values = values.index_copy(0, upload(pairs, rows), _shrinkage(whitened))
    return values


def _factored(
    rows: Tensor, sets: Groups, chosen: Integers, phi: Phi, jitter: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The sets' padded rows [P, n, d], which of them are real [P, n], and L [P, n, n]."""
    distinct, repeats = np.unique(chosen, return_inverse=True)
    places, counts = np.arange(sets.counts[distinct].max()), sets.counts[distinct, None]
    is_real = upload(places < counts, rows)
    # Padding repeats a row of the set, so that it does not move the set's centre far.
    x = rows[upload(sets.offsets[distinct, None] + np.minimum(places, counts - 1), rows)]
    if phi.kind == Kind.DOT and len(places) > rows.shape[1]:
        # Only Z^T Z counts, and d rows have the same, to first order as well.
        x = x * is_real[:, :, None]
        x = torch.linalg.qr(x.detach()).Q.mT @ x
        is_real = is_real.new_ones(x.shape[:2])
    eye = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
    padding = ~(is_real[:, :, None] & is_real[:, None])
    diagonal = x.new_ones(is_real.shape).masked_fill_(is_real, jitter).diag_embed()
    blocks = phi_values(x, x, phi, eye | padding).masked_fill(padding, 0) + diagonal
    index = upload(repeats, rows)
    return x[index], is_real[index], torch.linalg.cholesky(blocks)[index]


def _shrinkage(m: Tensor) -> Tensor:
    """-logdet(I - M M^T) for each M of a stack. It is a sum of terms that are never negative."""
    m = m if m.shape[1] <= m.shape[2] else m.mT
    eye = torch.eye(m.shape[1], dtype=m.dtype, device=m.device)
    factor = torch.linalg.cholesky(eye - m @ m.mT)
    # What each pivot lacks of 1. The pivot itself has rounded that away.
    lack = m.square().sum(2) + factor.tril(-1).square().sum(2)
    information: Tensor = -torch.log1p(-lack).sum(1)
    return information
