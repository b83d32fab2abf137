"""Embeddings of any array type and labels of any kind, checked and grouped."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import issparse
from torch import Tensor

from simkernels import checks
from simkernels.analysis.report.labels import Label, plain
from simkernels.batch import IGNORED_LABEL, Groups, Integers, group, row_labels
from simkernels.files.names import natural

MAX_CLASSES = 2_000  # the result holds four K x K matrices
MAX_WIDTH = 8_192  # the overlap by covariance factors a d x d matrix
_PIECE_ROWS = 1024  # enough for a product to run at full speed


@dataclass(frozen=True)
class LabelledRows:
    """The user's own array, which may be a map of a file, to be read a piece at a time.

    A row's place is its index once the rows are sorted by class.
    """

    source: Tensor | NDArray[Any]  # [B, views, d]
    order: Integers  # [n]: each place's row of source.flatten(0, 1)
    groups: Groups
    names: list[Label]  # [K]
    normalize: bool
    unit: float = 1.0  # divides every row

    def __len__(self) -> int:
        return len(self.order)

    @property
    def views(self) -> int:
        return int(self.source.shape[1])

    @property
    def width(self) -> int:
        return int(self.source.shape[2])

    @cached_property
    def classes(self) -> Tensor:
        return torch.from_numpy(self.groups.classes())

    @cached_property
    def samples(self) -> Integers:
        """[n]: each place's index in the embeddings and in the labels."""
        return self.order // self.views

    def take(self, places: Integers) -> Tensor:
        """A float64 copy."""
        taken = self.source[np.divmod(self.order[places], self.views)]
        is_tensor = isinstance(taken, Tensor)
        rows = torch.as_tensor(taken if is_tensor else np.asarray(taken, np.float64)).double()
        if self.normalize:
            rows = torch.nn.functional.normalize(rows, eps=torch.finfo(rows.dtype).tiny)
        return rows.div_(self.unit)

    def only(self, places: Integers) -> "LabelledRows":
        """They must ascend, and include a row of each class."""
        _, groups = group(self.classes.numpy()[places])
        return replace(self, order=self.order[places], groups=groups)

    def pieces(self) -> Iterator[Integers]:
        """No sample is split."""
        return in_pieces(np.arange(len(self)), -(-_PIECE_ROWS // self.views) * self.views)


def in_pieces(places: Integers, size: int = _PIECE_ROWS) -> Iterator[Integers]:
    return (places[start : start + size] for start in range(0, len(places), size))


def labelled_rows(embeddings: Any, labels: Any, normalize: bool) -> LabelledRows:
    z = _as_array(embeddings)
    codes, distinct = _number(labels)
    if z.ndim == 2 and len(z) != len(codes) == z.shape[1]:
        raise ValueError(
            f"embeddings is {list(z.shape)} but there are {len(codes)} labels. Each sample must "
            "be a row: transpose the embeddings."
        )
    order, groups = group(row_labels(z.shape, codes))
    _check_sizes(groups.counts, z.shape[-1])
    rows = LabelledRows(z if z.ndim == 3 else z[:, None], order, groups, distinct, normalize)
    peaks = torch.empty(len(rows), dtype=torch.float64)
    for places in rows.pieces():
        peaks[places] = rows.take(places).abs_().amax(dim=1)
    bad = rows.samples[~peaks.isfinite().numpy()]
    if len(bad):
        raise ValueError(
            f"embeddings must be finite, but {len(bad)} of the rows hold NaN or infinity; the "
            f"first is at index {bad.min()}. Remove them."
        )
    # Working near 1 keeps fourth powers in range. A power of two rounds nothing.
    return replace(rows, unit=2.0 ** (math.frexp(peaks.max())[1] - 1))


def _as_array(embeddings: Any) -> Tensor | NDArray[Any]:
    if isinstance(embeddings, Tensor):
        z = embeddings.detach().cpu()
        return checks.embeddings(z if z.is_floating_point() or z.is_complex() else z.double())
    if issparse(embeddings):
        raise TypeError("embeddings must be dense, but got a sparse matrix. Use toarray().")
    try:
        array = np.asarray(embeddings)
        if array.dtype.kind == "O":  # a column of vectors, or pandas' nullable numbers
            array = np.array(array.tolist())
    except ValueError as error:
        raise ValueError("each row of embeddings must be a vector of one length.") from error
    if array.dtype.kind not in "biuf":
        kind = {"O": "missing or mixed", "U": "text"}.get(array.dtype.kind, array.dtype)
        raise TypeError(f"embeddings must hold real numbers only, but got {kind} values.")
    checks.embeddings(torch.zeros(()).expand(array.shape))
    return array


def _number(labels: Any) -> tuple[Integers, list[Label]]:
    """Each row's class, from 0 in natural order or else -100, and the classes' labels."""
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise TypeError(f"labels must hold one class for each row, but got {labels!r}.")
    if not isinstance(labels, Tensor) and hasattr(labels, "__array__"):
        labels = np.asarray(labels)
    if (shape := getattr(labels, "shape", None)) is not None:
        if not shape or tuple(shape[1:]) not in ((), (1,)):
            raise ValueError(
                f"labels must be [N] or [N, 1], one class for each row, but got shape "
                f"{list(shape)}. For one-hot labels, pass labels.argmax(1)."
            )
        labels = labels.flatten().tolist() if isinstance(labels, Tensor) else np.ravel(labels)
    kinds: Integers | slice = slice(None)
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "biuU":
        labels, kinds = np.unique(labels, return_inverse=True)
    values = [plain(label, index) for index, label in enumerate(labels)]
    distinct = sorted(set(values) - {IGNORED_LABEL}, key=_natural)
    codes = {label: code for code, label in enumerate(distinct)}
    numbers = np.array([codes.get(value, IGNORED_LABEL) for value in values], np.int64)
    return numbers[kinds], distinct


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
