"""The arguments of `select`, checked, with the rows in the form that the kernels take."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.batch import Floats, Groups, Integers, Labels, group, is_text, sample_labels
from simkernels.functions import SetFunction
from simkernels.functions.gains import pieces
from simkernels.selection.peers import Peers

type Rows = Tensor | NDArray[Any] | Sequence[Any]
type _Source = Tensor | NDArray[Any]


class Inputs(NamedTuple):
    rows: Tensor  # sorted by class
    order: Integers  # each one's number in the user's rows
    classes: Groups
    k: int
    query: Tensor | None
    given: Tensor | None  # other rows
    taken: Integers  # the user's rows that are given
    scores: Floats  # in the user's order
    rounding: float
    names: NDArray[Any] | None  # the labels as they came, which ranks must number together

    def joined(self, peers: Peers, how: str) -> "Inputs":
        """The inputs of one process that holds every rank's rows. `how` is the other settings."""
        if peers.size == 1:
            return self
        rows, has_labels = self.rows, self.names is not None
        shared = [part.numpy(force=True) for part in (self.query, self.given) if part is not None]
        sums = [zlib.crc32(part.data) for part in (*shared, self.taken)]
        terms = self.k, rows.shape[1], rows.dtype, has_labels, how, *sums
        everyone = peers.gather_objects((terms, self.scores, self.names))
        all_terms, scores, names = zip(*everyone, strict=True)
        if len(set(all_terms)) > 1:
            raise ValueError(
                "Every rank must pass the same k, f, query and given, rows of one width and dtype, "
                "and labels or none. Rank by rank, k and the width are "
                f"{[each[:2] for each in all_terms]}."
            )
        rows = peers.join(rows, [len(own) for own in scores])
        labels = np.concatenate([own for own in names if len(own)] or names) if has_labels else None
        order, classes = _grouped(len(rows), labels)
        return self._replace(
            rows=rows[torch.from_numpy(order)] if has_labels else rows,
            order=order,
            classes=classes,
            scores=np.concatenate(scores),
        )


def read(
    f: SetFunction,
    rows: Rows,
    k: int,
    query: Rows | None,
    given: Rows | None,
    labels: Labels | None,
    scores: Rows | None,
    peers: Peers,
) -> Inputs:
    source = _matrix("rows", _source("rows", rows))
    count, k = source.shape[0], checks.whole_number("k", k)
    is_double = source.dtype in (torch.float64, np.float64)
    dtype = torch.float64 if is_double or f.selects_in_float64 else torch.float32
    like = torch.empty(
        0, dtype=dtype, device=source.device if isinstance(source, Tensor) else "cpu"
    )

    def working(name: str, value: _Source, order: Integers | None = None) -> Tensor:
        if _matrix(name, value).shape[1] != source.shape[1]:
            raise ValueError(
                f"{name} must be as wide as rows, which has {source.shape[1]} columns, but it has "
                f"{value.shape[1]}."
            )
        return _working(name, value, order, like, f.unit_length)

    order, classes = _grouped(count, labels)
    is_sorted_later = labels is None or peers.size > 1
    names = None
    if labels is not None and peers.size > 1:
        names = np.asarray(labels, str) if is_text(labels) else sample_labels((count,), labels)
    others, taken = None, np.empty(0, np.int64)
    if given is not None and (known := _source("given", given)).shape[:1] != (0,):
        if known.ndim == 1:
            taken = _indices(known)
        else:
            others = working("given", known)
    wanted = None if query is None else working("query", _source("query", query))
    if wanted is not None and not len(wanted):
        raise ValueError("query has no rows. Pass at least one, or leave it out.")
    return Inputs(
        working("rows", source, None if is_sorted_later else order),
        order,
        classes,
        k,
        wanted,
        others,
        taken,
        np.zeros(count) if scores is None else _scores(_source("scores", scores), count),
        2.0**-44 if is_double else 2.0**-23,  # in float64, sums round more than their terms
        None if names is None else names.ravel(),
    )


def _grouped(count: int, labels: Labels | None) -> tuple[Integers, Groups]:
    if labels is None:
        return np.arange(count), Groups.of_sizes(np.array([count] if count else [], np.int64))
    return group(sample_labels((count,), labels, names=("rows", "labels")))


def _source(name: str, value: Rows) -> _Source:
    """Numbers, and no copy of a tensor or an array."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_complex():
            raise TypeError(f"{name} must be dense and real. For a sparse tensor use to_dense().")
        return value.detach()
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Leave out their rows, or use filled().")
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be a tensor or a dense array of numbers, but got "
            f"{type(value).__name__} with entries of {array.dtype}."
            + " For a sparse matrix use toarray()."
            * hasattr(value, "toarray")
        )
    return array


def _matrix(name: str, value: _Source) -> _Source:
    if value.ndim != 2 or not value.shape[1]:
        advice = f" For one row, pass {name}[None]." if value.ndim == 1 and name != "rows" else ""
        raise ValueError(
            f"{name} must be [N, d] with d >= 1, but got shape {list(value.shape)}.{advice}"
        )
    return value


def _working(
    name: str, source: _Source, order: Integers | None, like: Tensor, unit_length: bool
) -> Tensor:
    """source[order] as the kernels take it. This is the one whole copy."""
    count, gather = source.shape[0] if order is None else len(order), backend_for(like).gather
    rows = like.new_empty(count, source.shape[1])
    for piece in pieces(count):
        part = source[piece] if order is None else source[order[piece]]
        if isinstance(part, np.ndarray):  # torch refuses one that is read-only, or reversed
            part = torch.from_numpy(np.array(part, "f8" if like.itemsize == 8 else "f4", order="C"))
        part = part.to(like)
        gathered = gather(part, None, unit_length)
        if gathered.guard is not None and gathered.guard.isnan():
            place = piece.start + int(part.isfinite().all(1).byte().argmin())
            raise ValueError(
                f"Row {place if order is None else order[place]} of {name} is not finite in "
                f"{like.dtype}. Remove it, or fill it in."
            )
        rows[piece] = gathered.rows
    return rows


def _on_host(value: _Source) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value
    return (value.double() if value.is_floating_point() else value).numpy(force=True)


def _indices(given: _Source) -> Integers:
    indices = _on_host(given)
    if indices.dtype.kind not in "iu":
        advice = "a mask, pass given.nonzero()[0]" if isinstance(given, np.ndarray) else ""
        advice = advice or "a mask, pass given.nonzero()[:, 0]"
        raise TypeError(
            f"A vector as given must hold indices, but its entries are {indices.dtype}. For "
            + (advice if indices.dtype.kind == "b" else "one row, pass given[None]")
            + "."
        )
    return np.unique(indices.astype(np.int64))


def _scores(source: _Source, count: int) -> Floats:
    if source.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"scores must have one number for each of the {count} rows, but got shape "
            f"{list(source.shape)}."
        )
    scores = _on_host(source).astype(np.float64).ravel()
    if len(bad := np.flatnonzero(~np.isfinite(scores))):
        raise ValueError(f"scores must be finite, but that of row {bad[0]} is {scores[bad[0]]}.")
    return scores
