"""The loss of two towers: each query has to pick out its own key."""

from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.backends.contract import Matching
from simkernels.batch import Scalar
from simkernels.objectives.base import Objective
from simkernels.objectives.call import Call
from simkernels.objectives.sides import Sides
from simkernels.ops.autograd import Grads, Result
from simkernels.ops.entry import flat


class InfoNCELoss(Objective, nn.Module):
    """The cross-entropy of each query's cosines with all keys and negatives, over `temperature`.

    Key i is the right answer for query i. With `symmetric`, that is averaged with the loss of the
    keys against the queries, as in CLIP. With reduction="none" the result has a term for each pair.
    """

    settings: ClassVar = {
        "temperature": checks.learnable,
        "symmetric": checks.flag,
        "reduction": checks.one_of("mean", "none"),
    }
    learnable = "temperature"
    unit_length = True

    def __init__(
        self,
        temperature: float | Tensor = 0.05,
        symmetric: bool = False,
        reduction: Literal["mean", "none"] = "mean",
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.symmetric = symmetric
        self.reduction = reduction

    def forward(self, queries: Tensor, keys: Tensor, negatives: Tensor | None = None) -> Tensor:
        """Queries and keys are [B, d]. Each query meets all negatives, [M, d] or [B, m, d]."""
        return self.run(paired_call(self, queries, keys, negatives))

    @property
    def is_by_row(self) -> bool:
        return self.reduction == "none"

    def row_terms(self, batch: Sides, weights: Tensor | None) -> Tensor:
        contrast, gain = backend_for(batch.rows).contrast, 1 / float(self.temperature)
        if not self.symmetric:
            terms = contrast(batch, batch.columns, gain, weights)
        elif not batch.peers:
            halves = None if weights is None else weights.repeat(2) / 2
            terms = contrast(batch, batch.columns, gain, halves, True).view(2, -1).mean(0)
        else:  # the keys meet the other shards' queries too
            half = None if weights is None else weights / 2
            terms = contrast(batch, batch.columns, gain, half) / 2
            terms += contrast(batch.others[0], [batch, batch.peers[0]], gain, half) / 2
        batch.note_slope(-gain / 2)
        return terms

    def evaluate(self, batch: Sides) -> Scalar:
        if not (pairs := len(batch.row_classes)):
            return 0.0
        weights = batch.rows.new_full((len(batch.groups),), 1 / pairs)
        return batch.total(self.row_terms(batch, weights if batch.grads else None).dot(weights))

    def take_whole(
        self, call: Call, grad_dtype: torch.dtype, wants_grad: bool, *inputs: Tensor
    ) -> Result | None:
        sets, learned = inputs[: len(call.labels)], inputs[len(call.labels) :]
        backend, gain = backend_for(sets[0]), 1.0 if learned else 1 / float(self.temperature)
        recipe = Matching(gain, sets[0].shape[0], self.symmetric)
        # Asking with the queries first spares a backend with no such kernels the copy.
        if self._is_overridden or not backend.whole_loss(sets[0], recipe):
            return None
        z = torch.cat([flat(rows) for rows in sets])
        if not (whole := backend.whole_loss(z, recipe)):
            return None
        grad_dtype = grad_dtype if grad_dtype == z.dtype else torch.float32
        learned = tuple(temperature.to(z.device) for temperature in learned)
        value, to_rows, saved = whole(None, grad_dtype, wants_grad, z, *learned)
        shapes = [rows.shape for rows in sets]

        def pullback(upstream: Tensor, *saved: Tensor | None) -> Grads:
            grad, *slope = to_rows(upstream, *saved)
            grads = grad.split_with_sizes([shape[:-1].numel() for shape in shapes])
            return [*grads[:2], *(part.view(shapes[2]) for part in grads[2:]), *slope]

        return value, pullback, saved


def paired_call(
    loss: InfoNCELoss, queries: Tensor, keys: Tensor, negatives: Tensor | None = None
) -> Call:
    sets = (queries, keys) if negatives is None else (queries, keys, negatives)
    return Call(sets, (None,) * len(sets), "paired", loss.learnable_tensor())
