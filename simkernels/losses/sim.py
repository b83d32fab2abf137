"""The literal measures as a loss."""

from typing import ClassVar

from simkernels import checks
from simkernels.batch import Batch, Scalar
from simkernels.functions.base import SetFunction, check_set_function
from simkernels.losses.base import Loss


class SIMLoss(Loss):
    """ti_weight * total information + mi_weight * mutual information, with no averaging."""

    settings: ClassVar = {
        "f": check_set_function,
        "ti_weight": checks.number,
        "mi_weight": checks.number,
    }

    def __init__(self, f: SetFunction, ti_weight: float = 1.0, mi_weight: float = 0.0) -> None:
        super().__init__()
        self.f = f
        self.ti_weight = ti_weight
        self.mi_weight = mi_weight

    @property
    def unit_length(self) -> bool:
        return self.f.unit_length

    def evaluate(self, batch: Batch) -> Scalar:
        if not (self.ti_weight or self.mi_weight):
            return 0.0
        return self.f.total(batch, self.ti_weight, self.mi_weight)
