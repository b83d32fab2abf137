"""Set functions whose mutual information needs f of each union of two classes."""

from abc import abstractmethod

from torch import Tensor

from simkernels.batch import Batch, Scalar
from simkernels.functions.base import SetFunction
from simkernels.ops.class_pairs import PairFunction, pair_matrix, pair_sum
from simkernels.ops.entry import through_autograd


class UnionFunction(SetFunction):
    """I(A; B) = f(A) + f(B) - f(A and B together)"""

    @abstractmethod
    def unions(self, batch: Batch) -> PairFunction: ...

    @abstractmethod
    def class_total(self, batch: Batch, weight: float) -> Scalar:
        """weight * the sum of f(C_c), as a term of an objective."""

    def per_pair(self, batch: Batch) -> Tensor:
        together = pair_matrix(self.unions(batch))
        alone = self.per_class(batch)
        return alone[:, None] + alone - together

    def total(self, batch: Batch, ti_weight: float, mi_weight: float = 0.0) -> Scalar:
        others = len(batch.groups) - 1
        if not (mi_weight and others):
            return self.class_total(batch, ti_weight) if ti_weight else 0.0
        together = through_autograd(batch, lambda batch: -mi_weight * pair_sum(self.unions(batch)))
        return together + self.class_total(batch, ti_weight + mi_weight * others)
