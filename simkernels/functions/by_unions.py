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
    def shortcut(self, batch: Batch) -> tuple[Tensor, PairFunction]:
        """f of each class, and of each union."""

    def per_pair(self, batch: Batch) -> Tensor:
        if self.has_shortcut(batch):
            alone, unions = self.shortcut(batch)
        else:
            alone, unions = self.per_class(batch), unions_of_rows(batch, self.per_class)
        return alone[:, None] + alone - pair_matrix(unions)

    def total(self, batch: Batch, ti_weight: float, mi_weight: float = 0.0) -> Scalar:
        others = len(batch.groups) - 1
        if not (mi_weight and others):
            return self.class_total(batch, ti_weight) if ti_weight else 0.0
        class_weight = ti_weight + mi_weight * others

        def by_shortcut(batch: Batch) -> Tensor:
            alone, unions = self.shortcut(batch)
            return class_weight * alone.sum() - mi_weight * pair_sum(unions)

        if self.has_shortcut(batch):
            return through_autograd(batch, by_shortcut)
        together = union_total(
            batch, lambda unions, name: self.class_total(unions, -mi_weight, name)
        )
        return together + self.class_total(batch, class_weight)
