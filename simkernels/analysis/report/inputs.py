"""Embeddings of any array type and labels of any kind, checked and grouped."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.analysis.report.labels import Label, plain
from simkernels.batch import IGNORED_LABEL, Batch, Integers, group, row_labels
from simkernels.files.names import natural

MAX_CLASSES = 2_000  # the result holds three K x K matrices
MAX_WIDTH = 8_192  # the overlap by covariance factors a d x d matrix


def labelled_batch(embeddings: Any, labels: Any, normalize: bool) -> tuple[Batch, list[Label], int]:
    """Float64 rows on the CPU, sorted by class; the classes' labels; the rows labelled -100."""
    z = checks.embeddings(_as_tensor(embeddings))
    codes, distinct = _number(labels)
    if z.dim() == 2 and len(z) != len(codes) == z.shape[1]:
        raise ValueError(
            f"embeddings is {list(z.shape)} but there are {len(codes)} labels. Each sample must "
            "be a row: transpose the embeddings."
        )
    order, groups = group(row_labels(z.shape, codes))
    _check_sizes(groups.counts, z.shape[-1])
    rows = z.flatten(0, -2)[torch.from_numpy(order)].double()
    bad = order[~rows.isfinite().all(dim=1).numpy()]
    if len(bad):
        raise ValueError(
            f"embeddings must be finite, but {len(bad)} of the rows hold NaN or infinity; the "
            f"first is at index {bad.min() // z.shape[1:-1].numel()}."
        )
    if normalize:
        rows = torch.nn.functional.normalize(rows, eps=torch.finfo(rows.dtype).tiny)
    return Batch(rows, groups), distinct, z.shape[:-1].numel() - len(order)


def _as_tensor(embeddings: Any) -> Tensor:
    if isinstance(embeddings, Tensor):
        z = embeddings.detach().cpu()
        return z if z.is_floating_point() or z.is_complex() else z.double()
    array = np.asarray(embeddings)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"embeddings must hold real numbers, but got {array.dtype} values.")
    return torch.from_numpy(np.require(array, np.float64, ["C", "W"]))


def _number(labels: Any) -> tuple[Integers, list[Label]]:
    """Each row's class, from 0 in natural order or else -100, and the classes' labels."""
    if labels is None or isinstance(labels, str):
        raise TypeError(f"labels must hold one class for each row, but got {labels!r}.")
    shape = getattr(labels, "shape", None)
    if shape is not None:
        if not shape or tuple(shape[1:]) not in ((), (1,)):
            raise ValueError(
                f"labels must be [N] or [N, 1], one class for each row, but got shape "
                f"{list(shape)}. For one-hot labels, pass labels.argmax(1)."
            )
        labels = labels.flatten().tolist() if isinstance(labels, Tensor) else np.ravel(labels)
    values = [plain(label, index) for index, label in enumerate(labels)]
    distinct = sorted(set(values) - {IGNORED_LABEL}, key=_natural)
    codes = {label: code for code, label in enumerate(distinct)}
    return np.array([codes.get(value, IGNORED_LABEL) for value in values], np.int64), distinct


def _natural(label: Label) -> tuple[Any, ...]:
    return (1, natural(label)) if isinstance(label, str) else (0, label)


def _check_sizes(counts: Integers, width: int) -> None:
    if len(counts) < 2:
        raise ValueError(f"the report compares classes, but the labels name only {len(counts)}.")
    if counts.max() < 2:
        raise ValueError("no two rows have the same label. Are these ids, rather than classes?")
    if len(counts) > MAX_CLASSES:
        raise ValueError(
            f"the report takes at most {MAX_CLASSES:,} classes, but the labels name "
            f"{len(counts):,}. Pass the rows of some of them."
        )
    if width > MAX_WIDTH:
        raise ValueError(
            f"the report takes at most {MAX_WIDTH:,} columns, but the embeddings have {width:,}. "
            "Reduce them first, with PCA for example."
        )
