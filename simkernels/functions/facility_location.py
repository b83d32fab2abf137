"""Facility location."""

from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.backends.panels import Weigh
from simkernels.batch import Batch, Scalar, upload
from simkernels.functions.base import SetFunction
from simkernels.ops.by_class import reduce_blocks
from simkernels.ops.reductions import sum_over_panels, summed_minima, weighted_total
from simkernels.similarity import Phi, Similarity, check_similarity


class FacilityLocation(SetFunction):
    """f(A) = the sum over all rows i of m_i(A), where m_i(A) is the largest s_ij for j in A.

    A `temperature` t above 0 softens m_i(A) to t * logsumexp(s_ij / t). `mi` chooses the mutual
    information: "flqmi" sums m_i(B) over A and m_i(A) over B, and "flvmi" sums
    min(m_i(A), m_i(B)) over all rows, which is f(A) + f(B) - f(A and B together).
    """

    settings: ClassVar = {
        "similarity": check_similarity,
        "temperature": checks.non_negative,
        "mi": checks.one_of("flqmi", "flvmi"),
    }
    loss_name = "FacilityLocationLoss"

    def __init__(
        self,
        similarity: Similarity,
        temperature: float = 0.0,
        mi: Literal["flqmi", "flvmi"] = "flqmi",
    ) -> None:
        self.similarity = similarity
        self.temperature = temperature
        self.mi = mi

    def __setattr__(self, name: str, value: Any) -> None:
        after = {**vars(self), name: value}
        if after.get("mi") == "flvmi" and after.get("temperature"):
            raise ValueError(
                f'mi="flvmi" takes the hard maximum only, but temperature is '
                f'{after["temperature"]}. Use temperature=0 or mi="flqmi".'
            )
        super().__setattr__(name, value)

    @property
    def _best_match(self) -> tuple[Phi, Reduction, float]:
        """m_i(A) is shift + scale * the reduction of phi over A."""
        if self.temperature:
            phi = self.similarity.phi.times(1 / self.temperature)
            return phi, Reduction.LOGSUMEXP, self.temperature
        return self.similarity.phi, Reduction.MAX, 1.0

    def per_class(self, batch: Batch) -> Tensor:
        phi, reduction, scale = self._best_match
        coverage = sum_over_panels(batch, phi, reduction, lambda table, _: table.sum(1))
        return scale * coverage + self.similarity.shift * len(batch.rows)

    def per_pair(self, batch: Batch) -> Tensor:
        phi, reduction, scale = self._best_match
        shift = self.similarity.shift
        if self.mi == "flvmi":
            minima = summed_minima(batch, phi, reduction, lambda table: (table, table, 0.0))
            return minima + shift * len(batch.rows)
        shifts = upload(shift * batch.groups.counts[:, None], batch.rows)
        covered = scale * reduce_blocks(batch, phi, reduction) + shifts  # class a by class b
        return covered + covered.T

    def total(self, batch: Batch, ti_weight: float, mi_weight: float = 0.0) -> Scalar:
        phi, reduction, scale = self._best_match
        classes = len(batch.groups)
        weights: PairWeights | Weigh
        if self.mi == "flvmi" and mi_weight:
            # Among a row's K maxima, each is the smaller one in a pair with every larger one.
            by_rank = upload(ti_weight + mi_weight * np.arange(classes, dtype=float), batch.rows)
            weights, mi_terms = _weigh_by_rank(by_rank), classes * (classes - 1) / 2
        else:
            # FLQMI sums the same maxima as TI, without each row's own class.
            weights = PairWeights(scale * ti_weight, scale * (ti_weight + mi_weight))
            mi_terms = classes - 1
        total = weighted_total(batch, phi, reduction, weights)
        if not self.similarity.shift:
            return total
        weight_per_row = ti_weight * classes + mi_weight * mi_terms
        return total + self.similarity.shift * weight_per_row * len(batch.rows)


def _weigh_by_rank(by_rank: Tensor) -> Weigh:
    def weigh(table: Tensor, panel: range) -> Tensor:
        transposed = backend_for(table).transposed
        by_row = transposed(table)  # sorts twice as fast
        order = by_row.argsort(dim=1, descending=True, stable=True)
        return transposed(torch.empty_like(by_row).scatter_(1, order, by_rank.expand_as(by_row)))

    return weigh
