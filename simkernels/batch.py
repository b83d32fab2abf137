"""Labels checked and rows grouped by them.

Grouping runs on the host for every device. It is quicker there at training sizes, and it lets a
backend plan its launches from the class sizes without waiting for the GPU again.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Labels = Tensor | NDArray[Any] | Sequence[int] | Sequence[float] | Sequence[str]
type Integers = NDArray[np.int64]
type Floats = NDArray[np.float64]
#: A float where the value is on the host already, since adding up tensors costs microseconds.
type Scalar = Tensor | float


IGNORED_LABEL = -100
_FIT_INT64 = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


@dataclass(slots=True)
class Groups:
    """The classes of rows that are sorted by label: class c is rows offsets[c]:offsets[c + 1]."""

    labels: Integers  # [K], ascending
    counts: Integers  # [K], none zero
    offsets: Integers  # [K + 1]

    @classmethod
    def of_sizes(cls, counts: Integers, labels: Integers | None = None) -> "Groups":
        offsets = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=offsets[1:])
        return cls(np.arange(len(counts)) if labels is None else labels, counts, offsets)

    @classmethod
    def union(cls, parts: Sequence["Groups"]) -> "Groups":
        """The classes of all their rows together."""
        if len(parts) == 1:
            return parts[0]
        labels, places = np.unique(np.concatenate([g.labels for g in parts]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([g.counts for g in parts]))
        return cls.of_sizes(counts.astype(np.int64), labels)

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def largest(self) -> int:
        # argmax takes a third of the time of max.
        return self.counts.item(self.counts.argmax()) if len(self.counts) else 0

    def classes(self) -> Integers:
        """Each row's class index, [n]."""
        return np.arange(len(self)).repeat(self.counts)

    def places_in(self, other: "Groups") -> Integers:
        """Each class's index in `other`, [K], or -1 if that has no class with its label."""
        if other is self:
            return np.arange(len(self))
        if not len(other):
            return np.full(len(self), -1)
        places = other.labels.searchsorted(self.labels).clip(max=len(other) - 1)
        return np.where(other.labels[places] == self.labels, places, -1)

    def select[ByClass: NDArray[Any] | float](self, by_class: ByClass, other: "Groups") -> ByClass:
        """These classes' values for the classes of `other`, with 0 for one that is not here."""
        if other is self or not isinstance(by_class, np.ndarray):
            return by_class
        return cast(ByClass, np.append(by_class, 0)[other.places_in(self)])

    def members(self, classes: Integers) -> Integers:
        """The rows of the listed classes, one class after another."""
        counts = self.counts[classes]
        shifts = self.offsets[classes] - (counts.cumsum() - counts)
        members: Integers = np.arange(counts.sum()) + shifts.repeat(counts)
        return members


@dataclass(slots=True, eq=False)
class Batch:
    """One side of a comparison: rows sorted by class. Terms add their gradients to `grad`."""

    rows: Tensor  # [n, d], float32 or float64
    groups: Groups
    grad: Tensor | None = None  # [n, d], or None for a side that needs no gradient
    kept: dict[str, Tensor] = field(default_factory=dict)  # a backend's own notes on these rows
    scales: Tensor | None = None  # [n], if each row is this multiple of a row of bfloat16

    def merged(self) -> "Batch":
        """The same rows as a single class."""
        size = self.rows.shape[0]
        # No class can have the ignored label, so errors can tell this one from a real class.
        whole = Groups(np.array([IGNORED_LABEL]), np.array([size]), np.array([0, size]))
        return Batch(self.rows, whole, self.grad, self.kept)


def upload(array: NDArray[Any], like: Tensor) -> Tensor:
    """`array` on the device of `like`, floats in its working dtype, with no wait for the device."""
    if array.dtype == np.float64 and like.dtype.itemsize != 8:
        array = array.astype(np.float32)
    tensor = torch.from_numpy(array)
    if like.is_cpu:
        return tensor
    refuse_capture(like)
    # A copy from memory that is not pinned may wait for the GPU's earlier work.
    pinned = tensor.contiguous().pin_memory() if like.is_cuda else tensor
    return pinned.to(like.device, non_blocking=True)


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def refuse_capture(tensor: Tensor) -> None:
    """A CUDA graph would replay what the host worked out for its first batch."""
    if is_capturing(tensor):
        raise RuntimeError(
            "This call of simkernels plans its work on the host, which a CUDA graph cannot record. "
            "Call it outside the capture. The four training losses can be captured with their "
            "default settings, on one set of rows with integer labels on the GPU. So can "
            "InfoNCELoss."
        )


def summed(values: Tensor) -> Scalar:
    return sum(values.tolist()) if values.is_cpu else values.sum()


def row_labels(shape: Sequence[int], labels: Labels | None) -> Integers:
    """One checked integer for each row of embeddings.flatten(0, -2)."""
    ids = sample_labels(shape, labels)
    return ids.repeat(shape[1]) if len(shape) == 3 else ids


def device_labels(embeddings: Tensor, labels: Labels | None) -> Tensor | None:
    """One int64 for each sample, beside the embeddings, or None for a class to each sample.

    Integers that are there already need no check of their values, and so no wait.
    """
    shape = embeddings.shape
    if labels is None and len(shape) == 3:
        return None
    if (
        isinstance(labels, Tensor)
        and labels.dtype in _FIT_INT64
        and labels.device == embeddings.device
        and labels.shape in ((shape[0],), (shape[0], 1))
    ):
        return labels.long().contiguous()
    refuse_capture(embeddings)
    return upload(np.array(sample_labels(shape, labels)), embeddings)


def group(ids: Integers) -> tuple[Integers, Groups]:
    """The stable order that sorts rows by label, less the ignored ones, and their classes."""
    # NumPy sorts 16-bit keys by radix, which repays the range check from a few hundred rows up.
    narrow = len(ids) > 512 and ids.min() >= -(2**15) and ids.max() < 2**15
    order = (ids.astype(np.int16) if narrow else ids).argsort(kind="stable")
    ids = ids[order]
    if len(ids) and ids[0] <= IGNORED_LABEL:
        kept = ids != IGNORED_LABEL
        order, ids = order[kept], ids[kept]
    is_edge = np.empty(len(ids) + 1, np.bool_)
    is_edge[0] = is_edge[-1] = True
    np.not_equal(ids[1:], ids[:-1], out=is_edge[1:-1])
    offsets = is_edge.nonzero()[0]
    starts = offsets[:-1]
    return order, Groups(ids[starts], offsets[1:] - starts, offsets)


def sample_labels(
    shape: Sequence[int],
    labels: Labels | None,
    *,
    lasting: bool = False,
    names: tuple[str, str] = ("embeddings", "labels"),
) -> Integers:
    """One checked integer for each sample of embeddings with this shape.

    Class names are numbered in ascending order. With `lasting`, a name has the same number in every
    call and process instead. `names` are the two arguments' own, for errors.
    """
    samples, (rows, name) = shape[0], names
    if labels is None:
        if len(shape) == 2:
            raise ValueError(
                f"{name} is None, but [N, d] {rows} need labels. To make each sample its own "
                f"class, pass {rows} as [B, views, d]."
            )
        return np.arange(samples)
    array = _as_array(labels, name)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        came = f"shape {list(array.shape)}" if array.ndim else f"the single value {array}"
        raise ValueError(
            f"{name} must be [N] or [N, 1], one class for each row, but got {came}."
            + _shape_advice(tuple(shape), array, names)
        )
    if len(array) != samples:
        unit = "rows" if len(shape) == 2 else "samples"
        message = f"{name} has {len(array)} entries but {rows} has {samples} {unit}."
        if len(shape) == 2 and 0 < len(array) < samples and samples % len(array) == 0:
            views = samples // len(array)
            message += (
                f" For {views} views of each sample, pass {rows} as [{len(array)}, {views}, d]."
            )
        raise ValueError(message)
    if array.dtype == np.int64:
        return array
    return _number_names(array, lasting) if array.dtype.kind == "U" else _integers(array, name)


def is_text(labels: Labels | None) -> bool:
    """Whether labels that `sample_labels` has taken are class names."""
    is_numeric = labels is None or isinstance(labels, Tensor)
    return not is_numeric and _as_array(labels, "labels").dtype.kind == "U"


def _shape_advice(shape: tuple[int, ...], array: NDArray[Any], names: tuple[str, str]) -> str:
    """What to pass instead, for each thing that labels of this shape may have been meant as."""
    if array.ndim != 2 or len(array) != shape[0]:
        return ""
    (rows, name), advice = names, ""
    is_binary = array.dtype.kind in "biuf" and np.isin(array, (0, 1)).all()
    if len(shape) == 3 and array.shape[1] in shape[1:]:
        if array.shape[1] == shape[1]:
            advice = f" For a label to each token of [B, T, d], pass {rows}.flatten(0, 1)"
        else:
            advice = f" For a label to each step of [B, d, T], pass {rows}.mT.flatten(0, 1)"
        advice += f" and {name}.flatten()."
    if is_binary and (array.sum(1) == 1).all():
        return advice + f" For one-hot labels, pass {name}.argmax(1)."
    if array.shape == shape and array.dtype.kind == "f" and not is_binary:
        return (
            " If these are the embeddings of each row's partner, such as texts for images, call "
            "sk.InfoNCELoss(symmetric=True)(images, texts)."
        )
    return advice or (
        " Several labels to a row are not supported. To make each combination of them a class, "
        f"pass [str(row) for row in torch.as_tensor({name}).tolist()]."
    )


def _as_array(labels: Labels | None, name: str) -> NDArray[Any]:
    if isinstance(labels, Tensor):
        # NumPy has no bfloat16.
        return (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)
    try:
        array = np.asarray(labels)
        if array.dtype.kind in "biuf" or (array.dtype.kind == "U" and array is labels):
            return array
        # NumPy would turn a missing name, such as NaN, into a class called "nan".
        entries = np.asarray(labels, object)
        flat = [
            e.decode("utf-8", "surrogateescape") if isinstance(e, bytes) else e
            for e in entries.flat
        ]
        array = np.array(flat).reshape(entries.shape)
    except ValueError as error:
        raise ValueError(
            f"{name} must hold one class for each row, but its entries differ in length. Several "
            "labels to a row are not supported. To make each combination of them a class, pass "
            f"[str(sorted(row)) for row in {name}]."
        ) from error
    if any(isinstance(entry, str) for entry in flat):
        for place, entry in enumerate(flat):
            if str(entry) != str(IGNORED_LABEL) and not isinstance(entry, str):
                raise TypeError(
                    f"{name} holds class names, but entry {place} is {entry!r}. Give that row a "
                    "name, or -100 to drop it."
                )
    return array


def _number_names(array: NDArray[np.str_], lasting: bool) -> Integers:
    names, ids = np.unique(array, return_inverse=True)
    numbers = np.arange(len(names))
    if lasting:
        # Of a million names, two share these 63 bits with a chance of one in 18 million.
        encoded = (name.encode("utf-8", "surrogatepass") for name in names.tolist())
        digests = b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in encoded)
        numbers = (np.frombuffer(digests, "<u8") >> 1).astype(np.int64)
    numbers[names == str(IGNORED_LABEL)] = IGNORED_LABEL
    return numbers[ids]


def _integers(array: NDArray[Any], name: str) -> Integers:
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be integers of at most 64 bits or class names, but got {array.dtype} "
            f"values. To use their text as names, pass [str(label) for label in {name}]."
        )
    with np.errstate(invalid="ignore"):
        ids = array.astype(np.int64)
    if (ids != array).any():
        raise ValueError(
            f"{name} must be integers that fit int64, but got {array[ids != array].flat[0]}."
        )
    return ids
