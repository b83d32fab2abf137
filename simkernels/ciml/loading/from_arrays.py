"""Views from the variables of a .mat or .npz file."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from simkernels.batch import Floats
from simkernels.ciml.loading import masks, variables
from simkernels.ciml.loading.reading import Reading
from simkernels.ciml.loading.result import Views, check_some_view, check_whole_rows
from simkernels.ciml.loading.variables import Ambiguous
from simkernels.files import matrices
from simkernels.files.arrays import Array, Arrays, describe, find_ids, is_matrix, read_arrays
from simkernels.files.names import means_y
from simkernels.files.source import listed, naming

_SPLITS = ("train", "val", "test")
_SPLIT = re.compile(r"[_.]?(?:(train)(?:ing)?|(val)(?:id(?:ation)?)?(?!u)|(test)(?:ing)?)_?", re.I)


def load(path: Path, given: Reading, earlier: Reading) -> Views:
    arrays = read_arrays(path)
    first = _parts(arrays, given if given.views else earlier)[0]
    if _has_views_of(earlier, first, given):
        given = given.with_variables_of(earlier, lambda name: bool(variables.members(first, name)))
        given = given.with_columns_of(
            earlier, lambda title: matrices.names_columns(title, earlier.widths, earlier)
        )
    with naming(path):
        try:
            data = _stacked([_read(part, given) for part in _parts(arrays, given)])
            return _with_chosen_columns(data, given)
        except Ambiguous as error:
            raise ValueError(f"{error} {describe(arrays)}") from None


def _has_views_of(earlier: Reading, arrays: Arrays, given: Reading) -> bool:
    """Whether the views to be read have the names and the widths of the earlier ones."""
    named = {name for wanted in given.views for name in variables.members(arrays, wanted)}
    if not earlier.widths or named not in (set(), set(earlier.widths)):
        return False
    return all(
        name in arrays and width in np.atleast_2d(arrays[name]).shape
        for name, width in earlier.widths.items()
    )


def _with_chosen_columns(data: Views, given: Reading) -> Views:
    widths = dict(zip(data.view_names, data.view_sizes, strict=True))
    for title in given.titles():
        if not matrices.names_columns(title, widths, given):
            raise Ambiguous(
                f"there is no column {title!r}. The first of a view is '{data.view_names[0]}:1'."
            )
    named = zip(data.view_names, data.views, strict=True)
    views = [matrices.features(*view, data.labels, given) for view in named]
    return replace(data, views=views, reading=replace(given, widths=widths))


def _parts(arrays: Arrays, given: Reading) -> list[Arrays]:
    """The training, validation and test parts under common names, or else the file as one part."""
    parts: dict[str, Arrays] = {split: {} for split in _SPLITS}
    shared = {}
    for name, array in arrays.items():
        if found := _SPLIT.search(name):
            plain = (name[: found.start()] + name[found.end() :]).strip("_.")
            parts[_SPLITS[(found.lastindex or 1) - 1]][plain] = array
        else:
            shared[name] = array
    filled = [part for part in parts.values() if any(a.ndim > 1 for a in part.values())]
    names_a_part = any(_SPLIT.search(name) for name in [*given.views, given.labels or ""])
    return [arrays] if len(filled) < 2 or names_a_part else [shared | part for part in filled]


def _stacked(parts: list[Views]) -> Views:
    first = parts[0]
    if len(parts) == 1:
        return first
    if len({(*p.view_names, *p.view_sizes, p.labels is None) for p in parts}) > 1:
        raise Ambiguous(
            "its training and test parts do not hold the same views and labels. Name the "
            "variables of one part with views=NAME and labels=NAME."
        )

    def joined(vectors: list[Array | None]) -> Array | None:
        present = [vector for vector in vectors if vector is not None]
        return np.concatenate(present) if len(present) == len(vectors) else None

    return replace(
        first,
        views=[np.vstack(pieces) for pieces in zip(*(part.views for part in parts), strict=True)],
        labels=joined([part.labels for part in parts]),
        ids=joined([part.ids for part in parts]),
    )


def _read(arrays: Arrays, given: Reading) -> Views:
    axis = int(given.samples_in == "columns")
    single = {name for name, a in arrays.items() if a.ndim == 2 and a.shape[axis] == 1}
    longer = [a for name, a in arrays.items() if a.ndim > 1 and name not in single]
    only_labels = all(means_y(name) or name == given.labels for name in single)
    if given.samples_in is None or only_labels or longer:
        return _read_part(arrays, given)
    # One sample's views have the shape of vectors. Given twice, they are found as matrices are.
    twice = {name: np.repeat(arrays[name], 2, axis) for name in single}
    for name, array in arrays.items():
        if array.size == 1 and (means_y(name) or name == given.labels):
            twice[name] = np.repeat(array, 2)
    data = _read_part(twice, given)
    ids = find_ids({name: array for name, array in arrays.items() if name not in twice}, 1)
    labels = None if data.labels is None else data.labels[:1]
    views = [view[:1] for view in data.views]
    return replace(data, views=views, labels=labels, ids=ids[1] if ids else None)


def _read_part(arrays: Arrays, given: Reading) -> Views:
    named = [name for wanted in given.views for name in variables.expand(arrays, wanted)]
    free = {name: array for name, array in arrays.items() if name not in {*named, given.mask}}
    labels, label_names = variables.find_labels(arrays, free, given.labels)
    free = {name: array for name, array in free.items() if name not in label_names}
    mask = masks.find_mask(arrays, free, named, given.mask)
    free = {name: array for name, array in free.items() if name != mask and name not in named}
    names = named or variables.find_views(free, labels)
    turned = _oriented({name: arrays[name] for name in names}, labels, given.samples_in)
    size = len(turned[0])
    if mask:
        views = dict(zip(names, turned, strict=True))
        others = [name for name, array in free.items() if is_matrix(array) and size in array.shape]
        family = variables.in_order({*names, *others})
        present = masks.presence(
            arrays, mask, views, family, mask_given=bool(given.mask), views_given=bool(named)
        )
        for view, here in zip(turned, present.T, strict=True):
            view[~here] = np.nan
    for name, view in zip(names, turned, strict=True):
        _check_view(name, view)
    check_some_view(turned, lambda sample: f"sample {sample + 1}")
    ids = find_ids(free, size)
    return Views(turned, labels, ids[1] if ids else None, names, [None] * len(names))


def _oriented(views: Arrays, labels: Array | None, samples_in: str | None) -> list[Floats]:
    """Each view with its samples in rows. Only the labels or the other views can tell which."""
    shapes = [view.shape for view in views.values()]
    axes = {None: slice(None), "rows": slice(0, 1), "columns": slice(-1, None)}[samples_in]
    sizes = set.intersection(*(set(shape[axes]) for shape in shapes))
    if labels is not None:
        sizes &= {len(labels)}
    if not sizes:
        others = "" if labels is None else f" and the {len(labels)} labels"
        raise Ambiguous(
            f"the views {listed(views)}{others} differ in their number of samples. Name the "
            "variables with views=NAME and labels=NAME."
        )
    size = min(sizes)
    ways = {shape[0] == size for shape in shapes if len(set(shape)) == 2}
    has_square = (size, size) in shapes
    if samples_in is None and (len(sizes) > 1 or (has_square and len(ways) != 1)):
        raise Ambiguous(
            "the samples could be the rows or the columns of the views. Say which with "
            "samples_in='rows' or samples_in='columns'."
        )
    turn_squares = samples_in == "columns" or ways == {False}

    def turned(view: Array) -> Array:
        if view.ndim == 1:
            return view.reshape(size, 1)
        return view.T if view.shape[0] != size or (turn_squares and view.shape[1] == size) else view

    return [np.array(turned(view), np.float64, order="C") for view in views.values()]


def _check_view(name: str, view: Floats) -> None:
    check_whole_rows(view, lambda row, column: f"sample {row + 1}, feature {column + 1} of {name}")
