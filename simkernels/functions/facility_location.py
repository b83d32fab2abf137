"""Facility location."""

from typing import ClassVar

import numpy as np
from torch import Tensor

from simkernels.backends.contract import PairWeights, Reduction
from simkernels.batch import Batch
from simkernels.functions.base import SetFunction
from simkernels.ops.reductions import sum_over_panels, weighted_total
from simkernels.similarity import Similarity, check_similarity


class FacilityLocation(SetFunction):
    """f(A) = the sum over all rows i of m_i(A), where m_i(A) is the largest s_ij for j in A."""

    settings: ClassVar = {"similarity": check_similarity}
    loss_name = "FacilityLocationLoss"

    def __init__(self, similarity: Similarity) -> None:
        self.similarity = similarity

    def per_class(self, batch: Batch) -> Tensor:
        phi, shift = self.similarity.phi, self.similarity.shift
        coverage = sum_over_panels(batch, phi, Reduction.MAX, lambda table, _: table.sum(1))
        return coverage + shift * len(batch.rows)

    def total(self, batch: Batch, ti_weight: float) -> Tensor:
        ones = np.ones(len(batch.groups))
        weights = PairWeights(ti_weight * ones, ti_weight * ones, ones)
        total = weighted_total(batch, self.similarity.phi, Reduction.MAX, weights)
        if not self.similarity.shift:
            return total
        return total + self.similarity.shift * ti_weight * len(batch.rows) * len(ones)
