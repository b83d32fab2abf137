"""The supervised contrastive loss."""

from typing import ClassVar, Literal

from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.backends.contract import Contrast
from simkernels.batch import Scalar, upload
from simkernels.losses.base import Loss
from simkernels.objectives.sides import Sides


class SupConLoss(Loss):
    """The loss of "Supervised Contrastive Learning" (Khosla et al.), on cosine similarity s.

    An anchor is a row with another row in its class. Its term is the logsumexp of s / temperature
    over all other rows, less the mean of s / temperature over the rest of its class. The loss is
    the mean over anchors, or 0 if there are none. With reduction="none" it is each row's term, and
    0 for a row that is no anchor.
    """

    settings: ClassVar = {
        "temperature": checks.learnable,
        "reduction": checks.one_of("mean", "none"),
    }
    learnable = "temperature"
    unit_length = takes_columns = True
    reduction = "mean"  # for a loss that release 0.1.0 stored

    def __init__(
        self, temperature: float | Tensor = 0.1, reduction: Literal["mean", "none"] = "mean"
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.reduction = reduction

    @property
    def is_by_row(self) -> bool:
        return self.reduction == "none"

    def recipe(self) -> Contrast:
        return Contrast(1 / self.temperature if isinstance(self.temperature, float) else 1.0)

    def row_terms(self, batch: Sides, weights: Tensor | None) -> Tensor:
        gain = 1 / float(self.temperature)
        terms = backend_for(batch.rows).contrast(batch, batch.columns, gain, weights)
        batch.note_slope(-gain / 2)
        return terms

    def evaluate(self, batch: Sides) -> Scalar:
        rows, columns, own = batch.row_classes, batch.column_classes, batch.groups
        is_anchor = columns.select(columns.counts, rows) > batch.is_within  # not with itself
        anchors = rows.counts @ is_anchor
        if not anchors:
            return 0.0
        weights = upload(rows.select(is_anchor / anchors, own).repeat(own.counts), batch.rows)
        return batch.total(self.row_terms(batch, weights if batch.grads else None).dot(weights))
