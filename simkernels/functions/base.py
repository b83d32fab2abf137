"""What the measures ask of a set function."""

from abc import ABC, abstractmethod
from typing import ClassVar, NoReturn

from torch import Tensor

from simkernels.batch import Batch, Scalar
from simkernels.functions.gains import Gains, Task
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

    def gains(self, task: Task) -> Gains:
        """What each candidate adds in `select`. Without this, a function cannot select."""
        raise NotImplementedError

    @property
    def selects_in_float64(self) -> bool:
        """Whether its gains need the rows in float64, whatever they came in."""
        return False

    def pairs_to_select(self, task: Task) -> float:
        """About how many pairs of rows that visits, for a progress bar and for `exact=False`."""
        return len(task.rows) * (len(task.rows) + task.picks)

    def check_selection(self) -> None:
        """Raises if `gains` would not be those of this function."""
        kinds = type(self).__mro__
        with_gains = next(at for at, kind in enumerate(kinds) if "gains" in vars(kind))
        # A subclass that changes the value does not have its parent's gains.
        changes = any({"per_class", "per_pair"} & vars(kind).keys() for kind in kinds[:with_gains])
        if changes or kinds[with_gains] is SetFunction:
            raise TypeError(
                f"select cannot maximise {type(self).__name__}, which has no `gains` of its own. "
                "It takes FacilityLocation, GraphCut, LogDet and SaturatedCoverage."
            )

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
