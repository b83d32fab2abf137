"""What the measures ask of a set function."""

from abc import ABC, abstractmethod
from typing import ClassVar, NoReturn

from torch import Tensor

from simkernels.batch import Batch, Scalar
from simkernels.ops.entry import through_autograd
from simkernels.settings import Value
from simkernels.similarity import Similarity


class SetFunction(Value, ABC):
    """f(A) for sets A of a batch's rows.

    `per_class` and `per_pair` are written with differentiable ops. The scalar methods are terms of
    an objective, which add their gradient to `batch.grad`; a subclass overrides them where it has
    a faster way.
    """

    similarity: Similarity
    #: The ready-made loss that stands on this function, if there is one.
    loss_name: ClassVar[str | None] = None

    @property
    def unit_length(self) -> bool:
        return self.similarity.unit_length

    @abstractmethod
    def per_class(self, batch: Batch) -> Tensor:
        """f(C_c) for each class, [K]."""

    @abstractmethod
    def per_pair(self, batch: Batch) -> Tensor:
        """I(C_a; C_b) for each pair of classes, [K, K]. Only the upper triangle is read."""

    def total(self, batch: Batch, ti_weight: float, mi_weight: float = 0.0) -> Scalar:
        """ti_weight * the sum of f(C_c) + mi_weight * the sum over a < b of I(C_a; C_b)."""

        def both(batch: Batch) -> Tensor:
            value = batch.rows.new_zeros(())
            if ti_weight:
                value = value + ti_weight * self.per_class(batch).sum()
            if mi_weight:
                value = value + mi_weight * self.per_pair(batch).triu(1).sum()
            return value

        return through_autograd(batch, both)

    def correlation(self, batch: Batch) -> Scalar:
        """The sum of f(C_c), less f(V)."""
        # V comes first, so that a batch past a size limit is refused before any work.
        return self.total(batch.merged(), -1.0) + self.total(batch, 1.0)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        ready_made = f"sk.{self.loss_name}() to train, or " if self.loss_name else ""
        raise TypeError(
            f"{type(self).__name__} is a set function, not a loss. Use {ready_made}"
            "sk.SIMLoss(f) for its literal total information."
        )


def check_set_function(name: str, value: object) -> SetFunction:
    if not isinstance(value, SetFunction):
        raise TypeError(
            f"{name} must be a set function such as sk.GraphCut(sk.RBF()), but got {value!r}."
        )
    return value
