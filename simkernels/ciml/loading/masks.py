"""A file's record of which samples have which views."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from simkernels.batch import Floats
from simkernels.ciml.loading.variables import Ambiguous, are_numbered, in_order
from simkernels.files import names
from simkernels.files.arrays import Array, Arrays, is_binary, is_matrix
from simkernels.files.source import listed

_PRESENCE = r"(.* )?(masks?|ind|indicators?|presen(t|ce)|observed|available)( .*)?"
_ABSENCE = r".*(miss|absen).*"


def find_mask(
    arrays: Arrays, free: Arrays, views: Sequence[str], given: str | Literal[False] | None
) -> str | None:
    """The matrix of zeros and ones that has a column for each view, or is named as a mask."""
    if given is False:
        return None
    if given:
        if given not in arrays or not (is_matrix(arrays[given]) and is_binary(arrays[given])):
            raise Ambiguous(f"mask={given!r} is no matrix of zeros and ones.")
        return given
    others = [name for name in free if is_matrix(free[name])]
    in_cells = sum(name.endswith("}") for name in arrays)
    counts = {len(views), len(views) + len(others) - 1, in_cells}
    found = [
        name
        for name in others
        if not name.endswith("}")
        and is_binary(free[name])
        and (min(free[name].shape) in counts or _is_named(name, f"{_PRESENCE}|{_ABSENCE}"))
    ]
    if len(found) > 1:
        raise Ambiguous(
            f"any of {listed(found)} could say which views are present. Name the variables with "
            "views=NAME and mask=NAME."
        )
    return found[0] if found else None


def presence(
    arrays: Arrays,
    name: str,
    views: Mapping[str, Floats],
    family: list[str],
    *,
    mask_given: bool,
    views_given: bool,
) -> Array:
    """[n, views]: True where present. `family` is all that could be views, sorted by name."""
    size = len(next(iter(views.values())))
    mask = (arrays[name] if len(arrays[name]) == size else arrays[name].T).astype(bool)
    if mask.shape not in ((size, len(family)), (size, len(views))):
        raise Ambiguous(
            f"{name} looks like a mask, but lacks an entry for each sample and view. Name the "
            "variables with views=NAME and mask=NAME, or pass mask=False."
        )
    order = _stated_order(list(views), family, mask.shape[1], views_given)
    # Rows of zeros or NaN show whose each column is, and which way round it is meant.
    blank = np.column_stack([~np.nan_to_num(view).any(axis=1) for view in views.values()])
    if (matched := _matched(mask, blank, order)) is not None:
        return matched
    if (matched := _matched(~mask, blank, order)) is not None:
        if mask_given:
            raise Ambiguous(
                f"mask={name!r} takes 1 as present, but it has 1 where the views are empty. Leave "
                "that argument out, or invert the mask."
            )
        return matched
    reading = mask if mask_given else _reading_by_name(name, mask)
    if order is None:
        raise Ambiguous(
            f"nothing says which column of {name} belongs to which view. Name all the views in "
            "the order of its columns, with views=NAME."
        )
    fits = _fits(reading, blank)
    for view, column in zip(views, order, strict=True):
        if fits[:, column].any() and not fits[list(views).index(view), column]:
            raise Ambiguous(
                f"column {column + 1} of {name} should belong to {view}, but marks the empty rows "
                "of another view. Name the views in the order of its columns with views=NAME, or "
                "pass mask=False."
            )
    return reading[:, order]


def _stated_order(views: list[str], family: list[str], width: int, given: bool) -> list[int] | None:
    """Each view's column by the names' numbers or the user's list. The alphabet says nothing."""
    for group in (family, in_order(views)):
        if len(group) == width and are_numbered(group):
            return [group.index(view) for view in views]
    return list(range(width)) if given and len(views) == width else None


def _fits(present: Array, blank: Array) -> Array:
    """[views, columns]: whether every row that the column marks as absent is blank in the view."""
    return np.array([(present | rows[:, None]).all(axis=0) for rows in blank.T])


def _matched(present: Array, blank: Array, order: list[int] | None) -> Array | None:
    """[n, views]: the columns in an order in which they take out only blank rows, if any."""
    fits, views = _fits(present, blank), np.arange(blank.shape[1])
    if order is not None and fits[views, order].all():
        return present[:, order]
    best = np.where(fits, (~present).sum(axis=0), -1).argmax(axis=1)
    chosen: Array = present[:, best]
    if len(views) == present.shape[1]:
        is_whole_mask = sorted(map(bytes, chosen.T)) == sorted(map(bytes, present.T))
        return chosen if is_whole_mask and fits[views, best].all() else None
    return chosen if (chosen != blank).all() and (blank.any() or present.all()) else None


def _reading_by_name(name: str, mask: Array) -> Array:
    """With the values still in place, it takes a name, and a sample that has every view."""
    for pattern, reading in ((_ABSENCE, ~mask), (_PRESENCE, mask)):
        if _is_named(name, pattern) and reading.any(axis=1).all() and reading.all(axis=1).any():
            return reading
    raise Ambiguous(
        f"{name} could be a view, or say which views are present. Pass mask={name!r} if 1 means "
        "present, or else mask=False and the views with views=NAME."
    )


def _is_named(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, names.words(name)))
