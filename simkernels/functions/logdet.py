"""The log-determinant of a set's similarities."""

from typing import ClassVar

import numpy as np
from torch import Tensor

from simkernels import checks
from simkernels.batch import Batch
from simkernels.functions.base import SetFunction
from simkernels.ops.logdet import check_positive_definite, class_logdets, logdet_total
from simkernels.similarity import Similarity


class LogDet(SetFunction):
    """f(A) = logdet(S_A + jitter * I), for the similarities S_A among the rows of A."""

    settings: ClassVar = {"similarity": check_positive_definite, "jitter": checks.non_negative}
    loss_name = "LogDetLoss"

    def __init__(self, similarity: Similarity, jitter: float = 1e-3) -> None:
        self.similarity = similarity
        self.jitter = jitter

    def per_class(self, batch: Batch) -> Tensor:
        return class_logdets(batch, self.similarity.phi, self.jitter)

    def total(self, batch: Batch, ti_weight: float) -> Tensor:
        ones = np.ones(len(batch.groups))
        return logdet_total(batch, self.similarity.phi, self.jitter * ones, ti_weight * ones)
