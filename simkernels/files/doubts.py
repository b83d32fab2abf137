"""Whether a column of a table or of an array is an id or a label, rather than a feature."""

from collections.abc import Collection, Sequence

import numpy as np

from simkernels.files import names
from simkernels.files.arrays import Array, is_whole
from simkernels.files.source import listed

_GLANCE = 256  # rows: enough to clear nearly every real feature, before a pass over all of them


def doubtful_column(
    values: Array,
    labels: Array | None,
    vouched: Collection[int],
    titles: Sequence[str],
    *,
    lacks_id: bool = True,
    lacks_label: bool = False,
) -> tuple[int, str] | None:
    """A column of [n, d] that is in doubt, and why. A row of NaN is a missing sample.

    `lacks_id` and `lacks_label` say that the file's own were not found, and so may be here.
    """
    present = ~np.isnan(values).all(axis=1)
    if not present.all():
        values, labels = values[present], None if labels is None else labels[present]
    count, width = values.shape
    wholes = [is_whole(column[:_GLANCE]) and is_whole(column) for column in values.T]
    fractional = np.flatnonzero(np.logical_not(wholes))
    copies = {} if labels is None else _copies_of_labels(values, labels, titles)
    for place in range(width if count else 0):
        if place in vouched:
            continue
        # Ids and labels are put before or after the measurements, not among them.
        apart = len(fractional) > 0 and not fractional[0] < place < fractional[-1]
        # Among many columns one fits a few rows by chance, so there it takes more rows.
        proof = count - (0 if apart or place in (0, width - 1) else np.log2(width))
        if place in copies and proof >= 10:
            return place, copies[place]
        if not wholes[place]:
            continue
        column = values[:, place].astype(np.float64)
        if names.hints_at_no_feature(titles[place]) and np.ptp(column):
            return place, "its name suggests an id or a label"
        if _all_differ(column[:_GLANCE]) and _all_differ(column):
            if proof > 4 and numbers_rows(column):
                return place, "it numbers the rows"
            may_be_id = lacks_id and (apart or place == 0)
            if count >= 20 and (may_be_id or (np.diff(column) > 0).all()):
                return place, "it has another whole number in each row, as ids do"
        elif lacks_label and apart and 1 < len(np.unique(column)) <= count / 2:
            return place, "it holds a few whole numbers, as labels do"
    return None


def numbers_rows(values: Array) -> bool:
    """Whether they are consecutive whole numbers, in any order."""
    return is_whole(values) and bool((np.diff(np.sort(values)) == 1).all())


def _all_differ(values: Array) -> bool:
    return len(np.unique(values)) == len(values)


def _copies_of_labels(values: Array, labels: Array, titles: Sequence[str]) -> dict[int, str]:
    """The columns that give the labels in another code, alone or as a one-hot set."""
    _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    classes = len(firsts)
    if not 1 < classes <= len(labels) / 2:
        return {}
    steady = (values[:_GLANCE] == values[firsts[codes[:_GLANCE]]]).all(axis=0)
    copies, marked = {}, {}
    for place in np.flatnonzero(steady).tolist():
        by_class = values[firsts, place]
        if not np.ptp(by_class * 1.0) or (values[:, place] != by_class[codes]).any():
            continue
        if _all_differ(by_class):
            copies[place] = "it repeats the labels as numbers"
        elif np.count_nonzero(by_class) == 1:
            marked[place] = int(np.flatnonzero(by_class)[0])
    # One such column is a trait, as feathers are of birds. A coding may leave out one class.
    if len(set(marked.values())) >= classes - 1:
        together = listed(titles[place] for place in marked)
        copies |= dict.fromkeys(marked, f"{together} together are the labels in one-hot form")
    return copies
