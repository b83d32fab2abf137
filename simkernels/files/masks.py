"""A file's record of which samples have which views."""

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np

from simkernels.files import names
from simkernels.files.arrays import Array, Arrays, Matrix, blanked, dense, is_binary, is_matrix
from simkernels.files.samples import Choices
from simkernels.files.source import Refusal, listed

_PRESENCE = r"(.* )?(masks?|ind|indicators?|presen(t|ce)|observed|available)( .*)?"
_ABSENCE = r".*(miss|absen).*"
_NAME_THEM = "Pass {mask}, or else {no_mask} and the views with {views}."
_IN_ORDER = "Name all the views in the order of its columns, with {views}, or pass {no_mask}."


def find_mask(
    arrays: Arrays, free: Arrays, views: Sequence[str], given: str | Literal[False] | None
) -> str | None:
    """The matrix of zeros and ones that has a column for each view, or is named as a mask."""
    if given is not None:
        if given in arrays and not is_binary(arrays[given]):
            raise Refusal(f"{given} is no matrix of zeros and ones.", _NAME_THEM)
        return given if given and given in arrays else None
    others = [name for name in free if is_matrix(free[name])]
    counts = {len(views), len(views) + len(others) - 1, sum(name.endswith("}") for name in arrays)}
    named = [name for name in others if names.means(f"{_PRESENCE}|{_ABSENCE}", name)]
    found = [name for name in others if name in named or min(free[name].shape) in counts]
    found = [name for name in found if not name.endswith("}") and is_binary(free[name])]
    if len(found) > 1:
        raise Refusal(f"any of {listed(found)} could say which views are present.", _NAME_THEM)
    return found[0] if found else None


def applied(name: str, mask: Matrix, views: Arrays, family: set[str], choices: Choices) -> Arrays:
    """The views with NaN where they are absent. `family` is all that could be views."""
    # Rows of zeros or NaN show whose each column is, and which way round it is meant.
    blank = np.column_stack([(abs(view) > 0).sum(axis=1) == 0 for view in views.values()])
    mask = dense(mask if mask.shape[0] == len(blank) else mask.T).astype(bool)
    if mask.shape not in ((len(blank), len(family)), blank.shape):
        cause = f"{name} looks like a mask, but lacks an entry for each sample and view."
        raise Refusal(cause, _NAME_THEM)
    order = _stated_order(list(views), family, mask.shape[1], bool(choices.views))
    present = _matched(mask, blank, order)
    if present is None and (present := _matched(~mask, blank, order)) is not None and choices.mask:
        cause = f"{name} has 1 where the views are empty."
        raise Refusal(cause, "Leave out {mask}, which takes 1 as present, or invert the mask.")
    if present is None:
        mask = mask if choices.mask else _meant_by_name(name, mask)
        if order is None:
            raise Refusal(f"nothing says which column of {name} belongs to which view.", _IN_ORDER)
        fits = _fits(mask, blank)[:, order]
        if (fits.any(axis=0) & ~fits.diagonal()).any():
            raise Refusal(f"a column of {name} marks the empty rows of another view.", _IN_ORDER)
        present = mask[:, order]
    return {view: blanked(views[view], ~here) for view, here in zip(views, present.T, strict=True)}


def _stated_order(
    views: list[str], family: Collection[str], width: int, is_given: bool
) -> list[int] | None:
    """Each view's column by the names' numbers or the user's list. The alphabet says nothing."""
    for group in (sorted(family, key=names.natural), sorted(views, key=names.natural)):
        numbers = [last for name in group for last in names.numbers(name)[-1:]]
        counts = numbers in ([*range(width)], [*range(1, width + 1)]) and len(group) == width
        if counts and len(set(map(names.stem, group))) == 1:
            return [group.index(view) for view in views]
    return list(range(width)) if is_given and len(views) == width else None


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


def _meant_by_name(name: str, mask: Array) -> Array:
    """With the values still in place, it takes a name, and a sample that has every view."""
    for pattern, present in ((_ABSENCE, ~mask), (_PRESENCE, mask)):
        if names.means(pattern, name) and present.any(axis=1).all() and present.all(axis=1).any():
            return present
    raise Refusal(f"{name} could be a view, or have 1 where a view is present.", _NAME_THEM)
