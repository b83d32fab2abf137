"""Set functions whose mutual information needs f of each union of two classes."""

from abc import abstractmethod

from torch import Tensor

from simkernels.batch import Batch, Scalar
from simkernels.functions.base import SetFunction
from simkernels.ops.class_pairs import PairFunction, pair_matrix, pair_sum
from simkernels.ops.entry import through_autograd
from simkernels.ops.logdet import Namer
from simkernels.ops.unions import union_total, unions_of_rows


class UnionFunction(SetFunction):
    """I(A; B) = f(A) + f(B) - f(A and B together)"""

    @abstractmethod
    def per_class(self, batch: Batch, name: Namer | None = None) -> Tensor: ...

    @abstractmethod
    def class_total(self, batch: Batch, weight: float, name: Namer | None = None) -> Scalar:
        """weight * the sum of f(C_c), as a term of an objective."""

    @abstractmethod
    def has_shortcut(self, batch: Batch) -> bool:
        """Whether `shortcut` beats building each union from its rows."""

    @abstractmethod
    def shortcut(self, batch: Batch) -> PairFunction: ...

    def per_pair(self, batch: Batch) -> Tensor:
        together = pair_matrix(
            self.shortcut(batch)
            if self.has_shortcut(batch)
            else unions_of_rows(batch, self.per_class)
        )
        alone = self.per_class(batch)
        return alone[:, None] + alone - together

    def total(self, batch: Batch, ti_weight: float, mi_weight: float = 0.0) -> Scalar:
        others = len(batch.groups) - 1
        if not (mi_weight and others):
            return self.class_total(batch, ti_weight) if ti_weight else 0.0
        together: Scalar
        if self.has_shortcut(batch):
            together = through_autograd(
                batch, lambda batch: -mi_weight * pair_sum(self.shortcut(batch))
            )
        else:
            together = union_total(
                batch, lambda unions, name: self.class_total(unions, -mi_weight, name)
            )
        return together + self.class_total(batch, ti_weight + mi_weight * others)
