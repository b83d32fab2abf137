"""The samples of a file of arrays: its parts stacked, and each view with its samples in rows."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from simkernels.files import masks, names, variables
from simkernels.files.arrays import Array, Arrays, Matrix, is_matrix, is_numeric, is_vector
from simkernels.files.samples import Choices, Purpose, Samples, array_view
from simkernels.files.source import Refusal, listed
from simkernels.files.variables import NAME_THEM

_SPLIT = re.compile(r"[_.]?(?:(train)(?:ing)?|(val)(?:id(?:ation)?)?(?!u)|(test)(?:ing)?)_?", re.I)


def split(arrays: Arrays, choices: Choices) -> list[Arrays]:
    """The training, validation and test parts under common names, or else the file as one part."""
    parts: list[Arrays] = [{}, {}, {}]
    shared: Arrays = {}
    for name, array in arrays.items():
        if found := _SPLIT.search(name):
            plain = (name[: found.start()] + name[found.end() :]).strip("_.")
            parts[(found.lastindex or 1) - 1][plain] = array
        else:
            shared[name] = array
    parts = [part for part in parts if any(array.ndim > 1 for array in part.values())]
    if len(parts) < 2 or any(map(_SPLIT.search, [*choices.views, choices.label or ""])):
        return [arrays]
    # A view or labels that fit every part would be read once with each: those are no parts.
    sizes = set.intersection(*({*a.shape} for part in parts for a in part.values() if a.ndim))
    whole = [a for n, a in shared.items() if is_matrix(a) or names.means(names.Y, n)]
    is_split = not any((sizes - {1}).intersection(array.shape) for array in whole)
    return [shared | part for part in parts] if is_split else [arrays]


def array_samples(path: Path, arrays: Arrays, choices: Choices, purpose: Purpose) -> Samples:
    pieces = split(arrays, choices) if purpose == "views" else [arrays]
    file, *others = parts = [_part(path, piece, choices, purpose) for piece in pieces]
    if len({(p.labels is None, *(view.titles[-1] for view in p.views)) for p in parts}) > 1:
        raise Refusal("its parts do not hold the same views and labels.", NAME_THEM)
    for part in others:
        pairs = zip(file.views, part.views, strict=True)
        file.views = [own._replace(values=_stacked(own.values, more.values)) for own, more in pairs]
        file.labels, file.ids = _stacked(file.labels, part.labels), _stacked(file.ids, part.ids)
        file.span, file.texts = range(1, file.span.stop + len(part.span)), {}
    return replace(file, rows=np.array(file.span))


def _stacked(first: Matrix | None, second: Matrix | None) -> Matrix | None:
    if sparse.issparse(first) or sparse.issparse(second):
        return sparse.vstack([sparse.csr_array(first), sparse.csr_array(second)])
    return None if first is None or second is None else np.concatenate([first, second])


def _part(path: Path, arrays: Arrays, choices: Choices, purpose: Purpose) -> Samples:
    named = [name for wanted in choices.views for name in variables.members(arrays, wanted)]
    spoken = {*named, choices.mask, choices.id_column, *choices.ignore_columns}
    free = {name: array for name, array in arrays.items() if name not in spoken}
    matrices = {name: arrays[name] for name in named or filter(lambda n: is_matrix(free[n]), free)}
    is_list = purpose == "labels" and len(free) == 1
    found = list(free) if is_list else variables.find_labels(free, matrices, choices)
    labels = variables.read_labels(free, found) if found and choices.labels is not False else None
    free = {name: array for name, array in free.items() if name not in found}
    mask = masks.find_mask(arrays, free, named, choices.mask) if purpose == "views" else None
    free.pop(mask or "", None)
    if purpose == "embeddings":
        named = named or variables.find_embeddings(free)
    elif purpose == "views" and not choices.views:
        named = variables.find_views(free, labels, choices.samples_in)
    views, size = {name: arrays[name] for name in named}, 0 if labels is None else len(labels)
    if views:
        size, in_columns = _orientation(views, labels, free, choices.samples_in)
        views = {name: _turned(view, size, in_columns, purpose) for name, view in views.items()}
    if mask and views:
        others = [name for name, array in free.items() if is_matrix(array) and size in array.shape]
        views = masks.applied(mask, arrays[mask], views, {*views, *others}, choices)
    file = Samples(path, np.arange(1, size + 1), range(1, size + 1), [], labels, "".join(found[:1]))
    file.views = [array_view(path, name, values, choices) for name, values in views.items()]
    left = {*free, choices.id_column} - {*views}
    rest = {name: array for name, array in arrays.items() if name in left}
    if id_ := variables.find_ids(rest, size, choices.id_column):
        file.ids, file.id_title = variables.as_text(rest.pop(id_).ravel()), id_
    words = [name for name, a in rest.items() if a.dtype.kind in "US" and a.shape == (size,)]
    return replace(file, texts={name: variables.as_text(rest[name]) for name in words})


def _orientation(
    views: Arrays, labels: Array | None, free: Arrays, samples_in: str | None
) -> tuple[int, bool]:
    """The number of samples, and whether a square view has them in columns."""
    for name, view in views.items():
        if not (is_numeric(view) and view.ndim and all(view.shape)):
            raise Refusal(f"{name} is not a matrix of real numbers.", NAME_THEM)
    ends = [(view.shape[0], view.shape[-1]) for view in views.values()]
    side = {None: slice(None), "rows": slice(1), "columns": slice(1, None)}[samples_in]
    sizes = set.intersection(*(set(end[side]) for end in ends))
    if not (sizes := sizes if labels is None else sizes & {len(labels)}):
        others = "" if labels is None else f" and the {len(labels)} labels"
        cause = f"{listed(views)}{others} differ in their number of samples."
        advice = "Each sample must be a row: transpose if need be. " * (samples_in == "rows")
        raise Refusal(cause, advice + NAME_THEM)
    if samples_in:
        return min(sizes), samples_in == "columns"
    size, in_columns = min(sizes), {first not in sizes for first, last in ends if first != last}
    has_square = any(v.ndim > 1 and v.shape[0] == v.shape[-1] == size for v in views.values())
    if len(sizes) > 1 or (has_square and len(in_columns) != 1):
        raise Refusal("the samples could be the rows or the columns.", "Pass {rows} or {columns}.")
    # The parts of a data set share their width, as views in columns share their samples.
    counts = {a.size for name, a in free.items() if is_vector(a) and names.means(names.Y, name)}
    like_parts = counts & {first for first, _ in ends} or 1 not in map(ends.count, ends)
    if labels is None and in_columns == {True} and size not in counts and like_parts:
        cause = f"{listed(views)} could be parts of one data set, or views of {size} samples."
        raise Refusal(cause, "Name the views of one part with {views}, or pass {columns}.")
    return size, in_columns == {True}


def _turned(view: Matrix, size: int, in_columns: bool, purpose: Purpose) -> Matrix:
    if view.shape[0] != size or (in_columns and view.shape[-1] == size):
        view = view.T if view.ndim < 3 else np.moveaxis(view, -1, 0)
    # The report takes [n, views, d], for several embeddings of each sample.
    is_ready = view.ndim == 2 or (view.ndim == 3 and purpose == "embeddings")
    return view if is_ready else view.reshape(size, -1)
