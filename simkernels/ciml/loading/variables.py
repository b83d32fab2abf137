"""Which variables of a file are its labels, its views and its ids.

Shape and type decide. A name only chooses among variables that fit, or raises a doubt.
"""

import re
from collections.abc import Iterable
from typing import Literal

import numpy as np

from simkernels.files import names
from simkernels.files.arrays import (
    Array,
    Arrays,
    as_text,
    check_no_missing_label,
    is_binary,
    is_matrix,
    is_numeric,
    is_vector,
    is_whole,
    label_candidates,
)
from simkernels.files.source import listed


class Ambiguous(ValueError):
    """The file's variables and their shapes are added to the message."""


def in_order(variables: Iterable[str]) -> list[str]:
    """By name, since some formats keep no order."""
    return sorted(variables, key=names.natural)


def are_numbered(variables: Iterable[str]) -> bool:
    """Whether they are the cells of an array, or like X1, X2, X3: names that give an order."""
    ordered = in_order(variables)
    numbers = [int(last) for name in ordered for last in re.findall(r"\d+", name)[-1:]]
    counts = [list(range(first, first + len(ordered))) for first in (0, 1)]
    return len(set(map(_stem, ordered))) == 1 and numbers in counts


def members(arrays: Arrays, wanted: str) -> list[str]:
    """The variable of this name, or those in the cell array of this name."""
    return in_order(name for name in arrays if wanted in (name, _cell(name)))


def expand(arrays: Arrays, wanted: str) -> list[str]:
    """The `members`, which must be views."""
    found = members(arrays, wanted)
    if not found:
        raise Ambiguous(f"there is no variable for views={wanted!r}.")
    for name in found:
        if not (is_numeric(arrays[name]) and arrays[name].ndim in (1, 2) and arrays[name].size):
            raise Ambiguous(
                f"the view {name} is not a matrix of real numbers. Name others with views=NAME."
            )
    return found


def find_labels(
    arrays: Arrays, free: Arrays, given: str | Literal[False] | None
) -> tuple[Array | None, list[str]]:
    """The labels, and the variables that hold them. Some files repeat them for each view."""
    if given is False:
        return None, []
    if given is not None:
        found = members(arrays, given)
        if not found:
            raise Ambiguous(f"there is no variable for labels={given!r}.")
    else:
        sizes = {size for array in arrays.values() if array.ndim == 2 for size in array.shape}
        found = label_candidates(free, sizes)
        # X and Y are also common names for two views, so a matrix must hold zeros and ones.
        coded = [n for n in free if is_matrix(free[n]) and is_binary(free[n]) and names.means_y(n)]
        found = [name for name in found if names.means_y(name)] or coded or found
        if found and not names.means_y(found[0]):
            _check_unnamed_labels(found[0], arrays)
    candidates = [_classes(name, arrays[name]) for name in found]
    if any(not np.array_equal(other, candidates[0]) for other in candidates):
        raise Ambiguous(f"the labels could be any of {listed(found)}. Name them with labels=NAME.")
    return (candidates[0] if found else None), found


def find_views(free: Arrays, labels: Array | None) -> list[str]:
    """The one cell array of matrices, or else all the matrices."""
    matrices = in_order(name for name in free if is_matrix(free[name]))
    if not matrices or any(array.ndim > 2 and is_numeric(array) for array in free.values()):
        raise Ambiguous(
            "each view must be a matrix of numbers. Name the views with views=NAME, or for a "
            "single sample, pass samples_in='rows'."
        )
    in_cells = [name for name in matrices if _cell(name)]
    sizes = set(free[(in_cells or matrices)[0]].shape) if labels is None else {len(labels)}
    fitting = [name for name in matrices if sizes.intersection(free[name].shape)]
    if in_cells:
        groups = list(dict.fromkeys(_cell(name) or name for name in fitting or in_cells))
        if len(groups) > 1 or not _cell((fitting or in_cells)[0]):
            raise Ambiguous(
                f"the views could be in any of {listed(groups)}. Name them with views=NAME."
            )
        found = expand(free, groups[0])
    else:
        # A view of one feature is stored as a vector.
        vectors = [n for n, a in free.items() if is_vector(a) and is_numeric(a) and a.size in sizes]
        found = in_order([*matrices, *(n for n in vectors if not names.hints_at_no_feature(n))])
    for name in found:
        if doubt := _doubt(name, free[name], found):
            raise Ambiguous(
                f"{name} could be a view, or {doubt}. Name the variables with views=NAME and "
                "labels=NAME."
            )
    return found


def _cell(name: str) -> str:
    return name.rpartition("{")[0] if name.endswith("}") else ""


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _is_one_hot(array: Array, axis: int) -> bool:
    return is_matrix(array) and is_binary(array) and bool((array.sum(axis=axis) == 1).all())


def _classes(name: str, array: Array) -> Array:
    axes = [axis for axis in (0, 1) if _is_one_hot(array, axis)]
    if len(axes) == 1:
        return np.asarray(array.argmax(axis=axes[0]))
    if is_vector(array) and array.dtype.kind in "US":
        text = as_text(array.ravel())
        check_no_missing_label(text, lambda sample: f"sample {sample + 1} of {name}")
        return text
    if is_vector(array) and is_whole(array):
        return array.ravel().astype(np.int64)
    raise Ambiguous(
        f"{name} does not hold one class for each sample, as a whole number or as text. Name the "
        "labels with labels=NAME, or pass labels=False."
    )


def _check_unnamed_labels(name: str, arrays: Arrays) -> None:
    matrices = {other: array.shape for other, array in arrays.items() if is_matrix(array)}
    like_a_view = _stem(name) in map(_stem, matrices)
    # If every matrix has this many columns or rows, and more the other way, it may list features.
    shapes = set(matrices.values())
    of_features = len(shapes) == 1 and arrays[name].size < max(max(shapes))
    if like_a_view or of_features or names.means_bookkeeping(name):
        raise Ambiguous(
            f"{name} could be the labels, or something else. Pass labels={name!r} or labels=False."
        )


def _doubt(name: str, array: Array, views: list[str]) -> str | None:
    """What else a variable that has the shape of a view might be."""
    has_siblings = sum(_stem(other) == _stem(name) for other in views) > 1
    if is_vector(array):
        return None if has_siblings and not is_whole(array) else "ids, labels or weights"
    if names.means_label(name) or _is_one_hot(array, 0) or _is_one_hot(array, 1):
        return "the labels"
    if has_siblings:
        return None
    if is_binary(array) and min(array.shape) == len(views) - 1:
        return "a mask"
    if is_whole(array) and (names.means_id(name) or names.means_bookkeeping(name)):
        return "a list of samples"
    is_symmetric = array.shape[0] == array.shape[1] and np.array_equal(array, array.T)
    return "a graph of the samples" if is_symmetric else None
