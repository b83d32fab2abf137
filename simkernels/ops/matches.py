"""Each row's best match in each class, in a form that tells close candidates apart.

Near 1, float32 has too few cosines or RBF values to say which of two rows is the nearer, and a
wrong choice is a wrong gradient. So such matches are found and ranked by their squared distance.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simkernels.backends.closed_forms import sum_by_class
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.backends.panels import Weigh, fixed_weights
from simkernels.batch import Batch, Scalar
from simkernels.ops.reductions import table_total, weighted_total
from simkernels.ops.retry import host_entries, widen_if_parallel
from simkernels.similarity import Kind, Phi, Similarity


@dataclass(slots=True)
class Matches:
    """m_i(C) = shift + values(the `reduction` of phi over C, on the rows of `batch`)."""

    batch: Batch
    phi: Phi
    shift: float
    reduction: Reduction = Reduction.MAX

    def values(self, table: Tensor, panel: range) -> Tensor:
        """[K, R], differentiable."""
        return table

    def total(self, weights: PairWeights | Weigh) -> Scalar:
        """The weighted sum of the values, as a term. `weights` may depend on their order only."""
        return weighted_total(self.batch, self.batch, self.phi, self.reduction, weights)


class _Reworked(Matches):
    """Matches whose values are not the table itself."""

    def ranks(self, table: Tensor, values: Tensor) -> Tensor:
        return values

    def total(self, weights: PairWeights | Weigh) -> Scalar:
        batch = self.batch
        weigh = (
            fixed_weights(batch, batch, weights) if isinstance(weights, PairWeights) else weights
        )

        def summarise(table: Tensor, panel: range) -> Tensor:
            values = self.values(table, panel)
            return (weigh(self.ranks(table, values).detach(), panel) * values).sum()

        return table_total(batch, self.phi, self.reduction, summarise)


class _CosinesWithZeroRows(_Reworked):
    """A zero row has the cosine 0 with every row, which no place on the sphere gives it.

    So it is moved too far away to win, and its matches are put into the table afterwards.
    """

    def __init__(self, batch: Batch, phi: Phi, shift: float, is_zero: Tensor) -> None:
        away = is_zero[:, None] * (4 / batch.rows.shape[1] ** 0.5)
        super().__init__(Batch(batch.rows + away, batch.groups, batch.grad), phi, shift)
        self.is_zero = is_zero  # [n]
        self.has_zero = sum_by_class(away, batch.groups) > 0  # [K, 1]
        self.at_right_angles = 2 * phi.gain

    def values(self, table: Tensor, panel: range) -> Tensor:
        is_beaten = self.has_zero & (table < self.at_right_angles)
        is_zero_match = is_beaten | self.is_zero[panel.start : panel.stop]
        return table.masked_fill(is_zero_match, self.at_right_angles)


class _RankedRBF(_Reworked):
    """The table holds minus the squared distances."""

    def __init__(self, batch: Batch, phi: Phi, shift: float) -> None:
        super().__init__(batch, Phi(Kind.SQUARED_DISTANCE, -1.0), shift)
        self.gain = phi.gain
        # An infinite decay would turn a distance of 0 into NaN.
        self.decay = min(phi.decay, torch.finfo(batch.rows.dtype).max / 4)

    def ranks(self, table: Tensor, values: Tensor) -> Tensor:
        return table

    def values(self, table: Tensor, panel: range) -> Tensor:
        return self.gain * (self.decay * table).exp()


def best_matches(batch: Batch, similarity: Similarity, to_rank: bool = False) -> Matches:
    """The hard maxima. With `to_rank`, one class's will be compared with another's."""
    phi, shift, rows = similarity.phi, similarity.shift, batch.rows
    if phi.gain > 0 and phi.kind == Kind.RBF and to_rank:
        return _RankedRBF(batch, phi, shift)
    if not (phi.gain > 0 and phi.kind == Kind.DOT):
        return Matches(batch, phi, shift)
    if not similarity.unit_length:
        widen_if_parallel(rows, are_unit=False)
        return Matches(batch, phi, shift)
    # Between unit rows, x.y = 1 - |x - y|^2 / 2.
    phi, shift = Phi(Kind.SQUARED_DISTANCE, -phi.gain / 2), shift + phi.gain
    if not _may_have_zero_rows(rows):
        return Matches(batch, phi, shift)
    return _CosinesWithZeroRows(batch, phi, shift, ~rows.detach().any(1))


def _may_have_zero_rows(rows: Tensor) -> bool:
    entries = host_entries(rows)
    if entries is None:
        return True
    # One column settles it for most batches.
    return bool(np.count_nonzero(entries[:, 0]) < len(entries) and not entries.any(1).all())
