"""A loss that also compares each batch with the rows of earlier ones."""

import contextlib
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from simkernels import checks
from simkernels.backends import is_on_trial
from simkernels.batch import IGNORED_LABEL, Labels, sample_labels
from simkernels.losses.base import LOSSES_WITH_COLUMNS, Loss, labelled_call
from simkernels.objectives.call import Call
from simkernels.objectives.compiled import traceable
from simkernels.ops.entry import flat
from simkernels.ops.outside_graph import outside_graph
from simkernels.settings import Configured

# Samples without labels are numbered from here, far below any label in use.
_FIRST_UNLABELLED = -(2**62)


def _check_loss(name: str, value: object) -> Loss:
    if not (isinstance(value, Loss) and value.takes_columns):
        raise TypeError(
            f"{name} must be one of {LOSSES_WITH_COLUMNS}, but got {value!r}. For many processes, "
            "write DistributedLoss(MemoryBank(loss)). InfoNCELoss takes earlier keys as negatives."
        )
    if type(value).forward is not Loss.forward:
        raise TypeError(
            f"{name} has a forward of its own, which MemoryBank would leave out. Give the bank the "
            f"base class of {type(value).__name__}, and wrap the bank instead."
        )
    return value


class MemoryBank(Configured, nn.Module):
    """`loss` of a batch's rows against that batch and the last `size` rows before it.

    A call in training mode stores its rows, detached, after it has taken the loss. Dropped rows are
    never stored, nor is a batch that is not finite. Assigning `size` empties the bank.
    """

    settings: ClassVar = {"loss": _check_loss, "size": checks.count}
    loss: Loss
    rows: Tensor  # [size, d], a ring. Its width is 0 until the first call in training mode
    labels: Tensor  # [size], with -100 in an empty slot
    seen: Tensor  # the number of rows that were ever stored

    def __init__(self, loss: Loss, size: int = 16384) -> None:
        super().__init__()
        self.loss = loss
        self.size = size

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "size":
            self.reset()

    def reset(self) -> None:
        """Empties the bank."""
        device = self.labels.device if hasattr(self, "labels") else None
        self.register_buffer("rows", torch.zeros(self.size, 0, device=device))
        self.register_buffer("labels", torch.full((self.size,), IGNORED_LABEL, device=device))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64, device=device))

    def forward(
        self,
        embeddings: Tensor,
        labels: Labels | None = None,
        indices_tuple: None = None,
        ref_emb: None = None,
        ref_labels: None = None,
    ) -> Tensor:
        labelled_call(self, embeddings, labels, indices_tuple, ref_emb, ref_labels).check()
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling and torch._C._current_graph_task_id() >= 0:
            raise RuntimeError(
                "Activation checkpointing would run MemoryBank again, after its rows have changed. "
                "Checkpoint the encoder alone, and call the bank outside it."
            )
        ids = self._numbered(embeddings, traceable(labels) if is_compiling else labels)
        call = Call([embeddings], [ids], "within", self.loss.learnable_tensor())
        if self.rows.shape[1]:
            sets = [embeddings, self._rows_for(embeddings)]
            call = call._replace(sets=sets, labels=[ids, self.labels])
        value = self.loss.run(call)
        if self.training:
            # Buffers that are made in inference mode could not be changed outside it.
            with contextlib.nullcontext() if is_compiling else torch.inference_mode(False):
                if self.loss.is_by_row or (not is_compiling and is_on_trial(embeddings)):
                    # Then the backward pass may read the bank again, so it must stay as it is.
                    self.rows, self.labels = self.rows.clone(), self.labels.clone()
                self._store(embeddings.detach(), ids)
        return value

    def _numbered(self, embeddings: Tensor, labels: Labels | None) -> Tensor:
        """Class numbers that mean the same in later calls."""
        if labels is None and embeddings.dim() == 3:
            samples = torch.arange(embeddings.shape[0], device=self.seen.device)
            return _FIRST_UNLABELLED + self.seen + samples
        return labels if isinstance(labels, Tensor) else _lasting_numbers(embeddings, labels)

    def _rows_for(self, embeddings: Tensor) -> Tensor:
        if self.rows.shape[1] != embeddings.shape[-1]:
            raise ValueError(
                f"embeddings has width {embeddings.shape[-1]}, but the bank holds rows of width "
                f"{self.rows.shape[1]}. Use a bank for each kind of embedding, or call reset()."
            )
        needs_cast = torch.float64 in (self.rows.dtype, embeddings.dtype)
        return self.rows.to(embeddings.device, embeddings.dtype if needs_cast else self.rows.dtype)

    def _store(self, embeddings: Tensor, ids: Tensor) -> None:
        """With fixed shapes and no branch on the data, so that it compiles and does not wait."""
        rows, device, size = flat(embeddings), embeddings.device, self.size
        ids = ids.to(device, torch.int64).reshape(-1, 1)
        ids = ids.expand(-1, embeddings.shape[1] if embeddings.dim() == 3 else 1).flatten()
        self._make_room(rows)
        is_kept = ids != IGNORED_LABEL
        is_kept = is_kept & (rows.isfinite().all(1) | ~is_kept).all()
        count = is_kept.sum()
        is_kept = is_kept & (is_kept.cumsum(0) > count - size)  # the last, if not all fit
        order = (~is_kept).to(torch.uint8).argsort(stable=True)[:size]  # kept rows first
        first = self.seen + (count - size).clamp_min(0)
        slots, is_new = (first + torch.arange(len(order), device=device)) % size, is_kept[order]
        self.rows[slots] = torch.where(is_new[:, None], rows[order], self.rows[slots])
        self.labels[slots] = torch.where(is_new, ids[order], self.labels[slots])
        self.seen.add_(count)

    def _make_room(self, rows: Tensor) -> None:
        """The buffers follow the rows to their device, and hold them without rounding."""
        if not self.rows.shape[1]:
            self.rows = rows.new_zeros(self.size, rows.shape[1])
        elif self.rows.dtype != rows.dtype:
            self.rows = self.rows.to(torch.promote_types(self.rows.dtype, rows.dtype))
        if self.labels.device != rows.device:
            self.to(rows.device)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any
    ) -> None:
        # torch refuses a bank of another size, and this one must then keep its rows.
        if (rows := state_dict.get(prefix + "rows")) is not None and len(rows) == self.size:
            self.rows = self.rows.new_zeros(self.size, rows.shape[-1], dtype=rows.dtype)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)


@outside_graph
def _lasting_numbers(embeddings: Tensor, labels: Labels | None) -> Tensor:
    return torch.tensor(sample_labels(embeddings.shape, labels, lasting=True), device="cpu")
