"""The calling convention that every loss shares."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from simkernels.batch import Batch, Labels
from simkernels.ops.entry import scalar
from simkernels.settings import Configured


class Loss(Configured, nn.Module, ABC):
    """A scalar of embeddings and labels. It has no parameters and stores no device."""

    @property
    @abstractmethod
    def unit_length(self) -> bool: ...

    @abstractmethod
    def evaluate(self, batch: Batch) -> Tensor: ...

    def forward(
        self, embeddings: Tensor, labels: Labels | None = None, indices_tuple: None = None
    ) -> Tensor:
        """The loss of embeddings [N, d] or [B, views, d].

        `labels` has one integer for each sample, and -100 drops the sample. Without labels, the
        views of each sample form a class.
        """
        if indices_tuple is not None:
            raise ValueError(
                f"indices_tuple must be None, but got {type(indices_tuple).__name__}. "
                f"{type(self).__name__} scores whole classes, so it cannot use mined pairs or "
                "triplets: remove the miner."
            )
        return scalar(self, embeddings, labels)
