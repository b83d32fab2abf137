"""A file's record of which samples have which views."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from simkernels.batch import Floats
from simkernels.ciml.loading.variables import Ambiguous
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
            raise Ambiguous(f"mask names {given!r}, but that is no matrix of zeros and ones.")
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
            "views and mask."
        )
    return found[0] if found else None


def presence(
    arrays: Arrays, name: str, views: Mapping[str, Floats], family: list[str], given: bool
) -> Array:
    """[n, views]: True where present. `family` is all the file's views, in the file's order."""
    size = len(next(iter(views.values())))
    mask = (arrays[name] if len(arrays[name]) == size else arrays[name].T).astype(bool)
    if mask.shape == (size, len(family)):
        mask = mask[:, [family.index(view) for view in views]]
    elif mask.shape != (size, len(views)):
        raise Ambiguous(
            f"{name} looks like a mask, but lacks an entry for each sample and view. Name the "
            "variables with views, and with mask or mask=False."
        )
    if given:
        return mask
    # Rows of zeros or NaN show which way round it is meant.
    blank = np.column_stack([~np.nan_to_num(view).any(axis=1) for view in views.values()])
    readings = [reading for reading in (mask, ~mask) if blank[~reading].all() and reading.any()]
    if readings and (blank.any() or mask.all() or not mask.any()):
        return readings[0]
    # With the values still in place, it takes a name, and a sample that has every view.
    for pattern, reading in ((_ABSENCE, ~mask), (_PRESENCE, mask)):
        if _is_named(name, pattern) and reading.any(axis=1).all() and reading.all(axis=1).any():
            return reading
    raise Ambiguous(
        f"{name} could be a view, or say which views are present. Pass mask={name!r} if 1 means "
        "present, or else mask=False and the names of the views with views."
    )


def _is_named(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, names.words(name)))
