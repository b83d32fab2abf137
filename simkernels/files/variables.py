"""Which arrays of a file are its labels, its ids and its views.

Shape and type decide. A name only chooses among arrays that fit, or raises a doubt.
"""

import numpy as np

from simkernels.files import names
from simkernels.files.arrays import (
    Array,
    Arrays,
    Matrix,
    dense,
    is_binary,
    is_matrix,
    is_vector,
    is_whole,
    stored,
)
from simkernels.files.cells import check_no_missing_label
from simkernels.files.samples import Choices
from simkernels.files.source import Refusal, listed

NAME_THEM = "Name the variables with {views} and {labels}."


def members(arrays: Arrays, wanted: str | None) -> list[str]:
    """The variable of this name, or those in the cell array of this name."""
    return sorted((n for n in arrays if wanted and wanted in (n, _cell(n))), key=names.natural)


def as_text(array: Array) -> Array:
    """Without the spaces around it, with which MATLAB pads its rows of characters."""
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="backslashreplace")
    return np.char.strip((array.astype(int) if array.dtype.kind == "f" else array).astype(str))


def find_labels(free: Arrays, matrices: Arrays, choices: Choices) -> list[str]:
    """The variables that hold them. Some files repeat them for each view."""
    if choices.label or choices.labels is False:
        return members(free, choices.label)
    sizes = {size for array in matrices.values() for size in array.shape}
    fitting = [n for n, a in free.items() if is_vector(a) and (a.size in sizes or not sizes)]
    repeating = [name for name in fitting if _is_code(free[name]) and not _all_differ(free[name])]
    named = [name for name in free if names.means(names.Y, name)]
    # If every matrix has this many columns or rows, and more the other way, it may list features.
    is_clear = choices.samples_in or len({array.shape for array in matrices.values()}) != 1
    of_samples = [name for name in fitting if is_clear or free[name].size == max(sizes)]
    # X and Y are also common names for two views, so a matrix must hold zeros and ones.
    for pool in (repeating, of_samples, [name for name in named if is_binary(free[name])]):
        if found := [name for name in named if name in pool]:
            return found
    if not (pool := repeating or [name for name in named if name in fitting]):
        # Labels that fit nothing are still returned, to report the mismatch.
        return [name for name in named if is_vector(free[name]) and free[name].size > 1]
    found = [name for name in pool if not names.means(names.BOOKKEEPING, name)]
    is_pair = choices.samples_in and len(matrices) == 1  # such as arr_0 and arr_1
    like_a_view = not is_pair and names.stem(pool[0]) in map(names.stem, matrices)
    if not found or pool[0] not in of_samples or like_a_view:
        cause = f"{pool[0]} could be the labels, or something else."
        raise Refusal(cause, "Name the labels with {labels}, or pass {no_labels}.")
    return found


def read_labels(arrays: Arrays, found: list[str]) -> Array:
    labels = dense(arrays[found[0]])
    if any(not np.array_equal(dense(arrays[name]), labels) for name in found[1:]):
        raise Refusal(f"the labels could be any of {listed(found)}.", NAME_THEM)
    if len(axes := _one_hot_axes(labels)) == 1:
        return np.asarray(labels.argmax(axis=axes[0]))
    if not is_vector(labels):
        raise Refusal(f"{found[0]} does not hold one class for each sample.", NAME_THEM)
    if labels.dtype.kind in "US":
        labels = as_text(labels)
        check_no_missing_label(labels, lambda sample: f"sample {sample + 1} of {found[0]}")
    return labels.ravel()


def find_ids(free: Arrays, size: int, given: str | None) -> str | None:
    """The one vector that names each sample: any such text, or numbers under a name like `id`."""
    found = [n for n, a in free.items() if is_vector(a) and a.size == size and _is_code(a)]
    if given in free:
        if given not in found:
            raise Refusal(f"{given} does not hold {size} ids.", "Name them with {id_column}.")
        return given
    found = [n for n in found if not names.means(".*(feature|column|class|label).*", n)]
    words = [name for name in found if not is_whole(free[name]) and _all_differ(free[name])]
    found = [n for n in found if names.means(names.ANY_ID, n) and _all_differ(free[n])] or words
    return found[0] if len(found) == 1 else None


def find_embeddings(free: Arrays) -> list[str]:
    found = [name for name, array in free.items() if array.ndim > 1 and array.dtype.kind in "biuf"]
    found = [name for name in found if is_matrix(free[name])] or found
    found = [name for name in found if free[name].ndim == 2] or found
    if len(found) != 1:
        cause = f"{'several arrays could be' if found else 'no array looks like'} the embeddings."
        raise Refusal(cause, "Name one with {views}. It must be [rows, features], not a list.")
    return found


def find_views(free: Arrays, labels: Array | None, samples_in: str | None) -> list[str]:
    """The one cell array of matrices, or else all the matrices."""
    # Sorted, since some formats keep no order.
    numeric = sorted((n for n, a in free.items() if a.dtype.kind in "biuf"), key=names.natural)
    if not (matrices := [name for name in numeric if is_matrix(free[name])]):
        return [name for name in numeric if samples_in and free[name].ndim == 2]  # one sample
    in_cells = list(filter(_cell, matrices))
    sizes = set(free[(in_cells or matrices)[0]].shape) if labels is None else {len(labels)}
    fitting = [name for name in numeric if sizes.intersection(free[name].shape)]
    if in_cells:
        found = members(free, _cell(min(in_cells, key=lambda name: name not in fitting)))
        others = [name for name in fitting if name in matrices and name not in found]
        if any(not any(_are_equal(free[name], free[own]) for own in found) for name in others):
            rivals = dict.fromkeys(_cell(name) or name for name in [*found, *others])
            raise Refusal(f"the views could be in any of {listed(rivals)}.", NAME_THEM)
    else:  # A view of one feature is stored as a vector.
        vectors = [name for name in fitting if not names.means(names.CODE, name)]
        found = [name for name in numeric if name in matrices or name in vectors]
    for name in found:
        if doubt := _doubt(name, free[name], found):
            raise Refusal(f"{name} could be a view, or {doubt}.", NAME_THEM)
    return found


def _doubt(name: str, array: Matrix, views: list[str]) -> str | None:
    """What else a variable that has the shape of a view might be."""
    has_siblings = list(map(names.stem, views)).count(names.stem(name)) > 1
    if is_vector(array):
        return None if has_siblings and not is_whole(array) else "ids, labels or weights"
    if names.means(names.LABEL, name) or _one_hot_axes(array):
        return "the labels"
    if has_siblings:
        return None
    if is_binary(array) and min(array.shape) == len(views) - 1:
        return "a mask"
    if names.means(f"ids?|{names.BOOKKEEPING}", name) and is_whole(array):
        return "a list of samples"
    is_graph = array.shape[::-1] == array.shape and not (array != array.T).sum()
    return "a graph of the samples" if is_graph else None


def _cell(name: str) -> str:
    return name.rpartition("{")[0] if name.endswith("}") else ""


def _is_code(vector: Array) -> bool:
    return vector.dtype.kind in "US" or is_whole(vector)


def _all_differ(vector: Array) -> bool:
    return len(np.unique(vector)) == vector.size


def _one_hot_axes(array: Matrix) -> list[int]:
    return [axis for axis in (0, 1) if is_binary(array) and (array.sum(axis=axis) == 1).all()]


def _are_equal(first: Matrix, second: Matrix) -> bool:
    ways = (way for way in (second, second.T) if way.shape == first.shape)
    return any((first != way).sum() == np.isnan(stored(first)).sum() for way in ways)
