"""The supervised contrastive loss."""

from typing import ClassVar

from simkernels import checks
from simkernels.backends.contract import Contrast
from simkernels.batch import Batch, Scalar, upload
from simkernels.losses.base import Loss
from simkernels.ops.reductions import contrast


class SupConLoss(Loss):
    """The loss of "Supervised Contrastive Learning" (Khosla et al.), on cosine similarity s.

    An anchor is a row with another row in its class. Its term is the logsumexp of s / temperature
    over all other rows, less the mean of s / temperature over the rest of its class. The loss is
    the mean over anchors, or 0 if there are none.
    """

    settings: ClassVar = {"temperature": checks.positive}
    unit_length = True

    def __init__(self, temperature: float = 0.1) -> None:
        super().__init__()
        self.temperature = temperature

    def recipe(self) -> Contrast:
        return Contrast(1 / self.temperature)

    def evaluate(self, batch: Batch) -> Scalar:
        counts = batch.groups.counts
        is_anchor = counts > 1
        anchors = counts @ is_anchor
        if not anchors:
            return 0.0
        weights = upload((is_anchor / anchors).repeat(counts), batch.rows)
        wanted = None if batch.grad is None else weights
        return contrast(batch, [batch], 1 / self.temperature, wanted).dot(weights)
