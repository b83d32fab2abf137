"""The adapter for the trainer of sentence-transformers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from simkernels.settings import Configured, refuse_stray


class SentenceTransformerLoss(nn.Module):
    """Any of our losses, for `SentenceTransformerTrainer`.

    Every text column is a view of its sample, so a column of negatives must not be passed. A
    "label" column gives the classes; without one, each sample's views form a class.
    """

    def __init__(self, model: nn.Module, loss: nn.Module) -> None:
        super().__init__()
        if isinstance(model, Configured):
            raise TypeError(f"The model comes first and the loss second, but model is {model!r}.")
        if not isinstance(loss, nn.Module):
            raise TypeError(f"loss must be a module such as sk.GraphCutLoss(), but got {loss!r}.")
        self.model = model  # the trainer replaces this with its distributed or compiled wrapper
        self.loss = loss

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("model", "loss"):
            refuse_stray(self, name, ("model", "loss"))
        super().__setattr__(name, value)

    def forward(self, sentence_features: Iterable[dict[str, Any]], labels: Tensor | None) -> Tensor:
        views = [self.model(features)["sentence_embedding"] for features in sentence_features]
        if labels is None and len(views) < 2:
            raise ValueError(
                'The data set needs a "label" column or at least two text columns, but it has '
                f"{len(views)} text column and no labels."
            )
        value: Tensor = self.loss(torch.stack(views, 1), labels)
        return value

    def get_config_dict(self) -> dict[str, Any]:
        """What the model card says of the loss."""
        return {"loss": repr(self.loss)}
