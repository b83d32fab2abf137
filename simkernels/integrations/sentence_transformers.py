"""The adapter for the trainer of sentence-transformers."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from simkernels import checks
from simkernels.batch import IGNORED_LABEL
from simkernels.losses import InfoNCELoss, MemoryBank
from simkernels.settings import Configured, refuse_stray


class SentenceTransformerLoss(nn.Module):
    """Any of our losses, for `SentenceTransformerTrainer`.

    The data set has one text column and a "label", or an anchor, its positive and any number of
    negatives. With `views`, all text columns are views of their sample, with or without a label.
    With `mini_batch_size`, the model holds the activations of only that many texts at a time.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module,
        mini_batch_size: int | None = None,
        views: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(model, Configured):
            raise TypeError(f"The model comes first and the loss second, but model is {model!r}.")
        if not isinstance(loss, nn.Module):
            raise TypeError(f"loss must be a module such as sk.GraphCutLoss(), but got {loss!r}.")
        self.model = model  # the trainer replaces this with its distributed or compiled wrapper
        self.loss = loss
        self.mini_batch_size = mini_batch_size
        self.views = views

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "views":
            value = checks.flag(name, value)
        elif name == "mini_batch_size":
            value = None if value is None else checks.count(name, value)
            if name in vars(self) and (value is not None) != self.uses_gradient_cache:
                raise ValueError(
                    "mini_batch_size cannot change to or from None, since a MatryoshkaLoss around "
                    "the adapter would not notice. Build a new SentenceTransformerLoss."
                )
        elif name not in ("model", "loss"):
            refuse_stray(self, name, ("model", "loss", "mini_batch_size", "views"))
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An adapter that release 0.1.0 stored took every column as a view."""
        state = {"mini_batch_size": None, "views": True} | state
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    @property
    def uses_gradient_cache(self) -> bool:
        """Tells MatryoshkaLoss to wrap `calculate_loss`, and not the model."""
        return self.mini_batch_size is not None

    def forward(self, sentence_features: Iterable[dict[str, Any]], labels: Tensor | None) -> Tensor:
        columns = list(sentence_features)
        self._check_columns(len(columns), labels is not None)
        if self.mini_batch_size is None:
            embeddings = [self.model(features)["sentence_embedding"] for features in columns]
            return self._of_embeddings(embeddings, labels)
        from simkernels.integrations.two_passes import TwoPasses  # imports that library

        return TwoPasses(self.model, self.mini_batch_size, self.calculate_loss).run(columns, labels)

    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None, with_backward: bool = False
    ) -> Tensor:
        """The loss of each column's mini-batches. `with_backward` gives those their `grad`.

        The result keeps its graph to the loss's own parameters, but not to the mini-batches.
        """
        columns = [torch.cat(mini_batches) for mini_batches in reps]
        leaves = [column.detach().requires_grad_(with_backward) for column in columns]
        value = self._of_embeddings(leaves, labels)
        if with_backward:
            torch.autograd.backward(columns, torch.autograd.grad(value, leaves, retain_graph=True))
        return value

    def get_config_dict(self) -> dict[str, Any]:
        """What the model card says of the loss."""
        return {
            "loss": repr(self.loss),
            "mini_batch_size": self.mini_batch_size,
            "views": self.views,
        }

    @property
    def _takes_pairs(self) -> bool:
        return any(isinstance(part, InfoNCELoss) for part in self.loss.modules())

    def _check_columns(self, count: int, has_labels: bool) -> None:
        if count < 2 and not has_labels:
            raise ValueError(
                'The data set needs a "label" column or at least two text columns, but it has '
                f"{count} text column and no labels."
            )
        if self._takes_pairs and (count < 2 or (self.views and (has_labels or count > 2))):
            raise ValueError(
                "InfoNCELoss takes an anchor, a positive and any negatives, but no labels or "
                f"further views. For these {'classes' if has_labels else 'views'}, use "
                "sk.SupConLoss()."
            )
        if count > 1 and has_labels and not self.views:
            raise ValueError(
                f"The data set has {count} text columns and a label, which may be a class, or may "
                "say whether the texts match. If it is the class of all its texts, pass views=True"
                f"{' and sk.SupConLoss()' if self._takes_pairs else ''}. If it is 1 for a match, "
                'train on data.filter(lambda row: row["label"] == 1).remove_columns("label"). For '
                "graded scores, use that library's CoSENTLoss."
            )

    def _of_embeddings(self, columns: list[Tensor], labels: Tensor | None) -> Tensor:
        arguments: tuple[Tensor | None, ...]
        if self._takes_pairs:
            negatives = [torch.cat(columns[2:])] if len(columns) > 2 else []
            arguments = (*columns[:2], *negatives)
        elif self.views or len(columns) <= 2:
            arguments = torch.stack(columns, 1), labels
        else:
            arguments = torch.cat(columns)[:, None], self._classes(columns)
        with _evaluating_without_grad(self.loss):
            value: Tensor = self.loss(*arguments)
        if value.dim():
            raise ValueError(
                f"The trainer needs a single number, but the loss gave shape {list(value.shape)}. "
                'Use reduction="mean".'
            )
        return value

    def _classes(self, columns: list[Tensor]) -> Tensor:
        """An anchor and its positive share a class, and each negative has one to itself.

        No class is also on another rank, in a bank already, or among the usual labels.
        """
        pairs, device = len(columns[0]), columns[0].device
        ids = torch.arange(pairs * (len(columns) - 1), device=device)
        for part in self.loss.modules():
            if isinstance(part, MemoryBank):
                ids += part.seen.to(device)
        if dist.is_available() and dist.is_initialized():
            ids = ids * dist.get_world_size() + dist.get_rank()
        return IGNORED_LABEL - 1 - torch.cat([ids[:pairs], ids])


@contextlib.contextmanager
def _evaluating_without_grad(loss: nn.Module) -> Iterator[None]:
    """The trainer calls `eval` on the model alone, so a bank would store the evaluation's rows."""
    paused = [] if torch.is_grad_enabled() else [part for part in loss.modules() if part.training]
    for part in paused:
        part.training = False
    try:
        yield
    finally:
        for part in paused:
            part.training = True
