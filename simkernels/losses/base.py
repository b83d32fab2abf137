"""The calling convention of the losses with labels, which is pytorch-metric-learning's."""

from typing import ClassVar

from torch import Tensor, nn

from simkernels.batch import Labels
from simkernels.objectives.base import Objective
from simkernels.objectives.call import Call


class Loss(Objective, nn.Module):
    """A scalar of embeddings and labels. It stores no device."""

    #: Whether `evaluate` reads the further sets of its batch.
    takes_columns: ClassVar[bool] = False

    def forward(
        self,
        embeddings: Tensor,
        labels: Labels | None = None,
        indices_tuple: None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Labels | None = None,
    ) -> Tensor:
        """The loss of embeddings [N, d] or [B, views, d].

        `labels` has one class for each sample, and -100 drops the sample. Without labels, the views
        of each sample form a class. With `ref_emb`, the rows are compared with those rows alone.
        """
        return self.run(labelled_call(self, embeddings, labels, indices_tuple, ref_emb, ref_labels))


def labelled_call(
    loss: object,
    embeddings: Tensor,
    labels: Labels | None = None,
    indices_tuple: None = None,
    ref_emb: Tensor | None = None,
    ref_labels: Labels | None = None,
) -> Call:
    if indices_tuple is not None:
        raise ValueError(
            f"indices_tuple must be None, but got {type(indices_tuple).__name__}. This loss "
            "scores whole classes, so it cannot use mined pairs, triplets or a mask: pass labels "
            "with no miner. For CrossBatchMemory use sk.MemoryBank(loss, size), and for mined "
            "negatives sk.InfoNCELoss()(anchors, positives, negatives)."
        )
    temperature = loss.learnable_tensor() if isinstance(loss, Loss) else None
    if ref_emb is None and ref_labels is None:
        return Call((embeddings,), (labels,), "within", temperature)
    if not (isinstance(loss, Loss) and loss.takes_columns):
        raise ValueError(
            f"ref_emb and ref_labels must be None, since {type(loss).__name__} cannot use "
            f"reference embeddings here. {LOSSES_WITH_COLUMNS} can."
        )
    if ref_emb is None:
        raise ValueError("ref_labels needs ref_emb, the rows that it labels, but that is None.")
    return Call((embeddings, ref_emb), (labels, ref_labels), "across", temperature)


LOSSES_WITH_COLUMNS = "SupConLoss, GraphCutLoss, FacilityLocationLoss and LogDetLoss"
