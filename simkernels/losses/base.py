"""The calling convention that every loss shares, which is pytorch-metric-learning's."""

from torch import Tensor, nn

from simkernels.batch import Labels
from simkernels.ops.entry import Objective


class Loss(Objective, nn.Module):
    """A scalar of embeddings and labels. It has no parameters and stores no device."""

    def forward(
        self,
        embeddings: Tensor,
        labels: Labels | None = None,
        indices_tuple: None = None,
        ref_emb: None = None,
        ref_labels: None = None,
    ) -> Tensor:
        """The loss of embeddings [N, d] or [B, views, d].

        `labels` has one integer for each sample, and -100 drops the sample. Without labels, the
        views of each sample form a class. The other arguments must be None.
        """
        refuse_selections(indices_tuple, ref_emb, ref_labels)
        return self.run(embeddings, labels)


def refuse_selections(indices_tuple: object, ref_emb: object, ref_labels: object) -> None:
    if ref_emb is not None or ref_labels is not None:
        raise ValueError(
            "ref_emb and ref_labels must be None. This loss compares the rows of one batch with "
            "each other, so it cannot use reference embeddings or a memory bank. Join the rows "
            "into one batch, or pass views as [B, views, d]."
        )
    if indices_tuple is not None:
        raise ValueError(
            f"indices_tuple must be None, but got {type(indices_tuple).__name__}. This loss "
            "scores whole classes, so it cannot use mined pairs, triplets or a mask: pass labels "
            "alone."
        )
