"""Set functions whose mutual information needs f of each union of two classes."""

from abc import abstractmethod

from torch import Tensor

from simkernels.batch import Batch, Scalar
from simkernels.functions.base import SetFunction
from simkernels.functions.pairs.class_pairs import PairFunction, pair_matrix, pair_sum
from simkernels.functions.pairs.unions import union_total, unions_of_rows
from simkernels.ops.entry import through_autograd
from simkernels.ops.logdet import Namer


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

    def sets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """f of each class, [K], and of each union, in the upper triangle of [K, K]."""
        if self.has_shortcut(batch):
            alone, unions = self.shortcut(batch)
        else:
            alone, unions = self.per_class(batch), unions_of_rows(batch, self.per_class)
        return alone, pair_matrix(unions)

    def set_totals(
        self, batch: Batch, class_weight: float, union_weight: float
    ) -> tuple[Scalar, Scalar]:
        """The weighted sums of f over the classes and over the unions, as two terms."""
        if not self.has_shortcut(batch):
            together = union_total(
                batch, lambda unions, name: self.class_total(unions, union_weight, name)
            )
            return self.class_total(batch, class_weight), together
        parts: list[Tensor] = []

        def by_shortcut(batch: Batch) -> Tensor:
            alone, unions = self.shortcut(batch)
            parts.extend([class_weight * alone.sum(), union_weight * pair_sum(unions)])
            return parts[0] + parts[1]

        through_autograd(batch, by_shortcut)
        return parts[0].detach(), parts[1].detach()

    def per_pair(self, batch: Batch) -> Tensor:
        alone, unions = self.sets(batch)
        return alone[:, None] + alone - unions

    def total(self, batch: Batch, ti_weight: float, mi_weight: float = 0.0) -> Scalar:
        others = len(batch.groups) - 1
        if not (mi_weight and others):
            return self.class_total(batch, ti_weight) if ti_weight else 0.0
        alone, together = self.set_totals(batch, ti_weight + mi_weight * others, -mi_weight)
        return alone + together
