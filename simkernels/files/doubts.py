"""The checks of a view's values: that they are all there, and that none is an id or a label."""

import numpy as np
from scipy.sparse import issparse

from simkernels.files import names
from simkernels.files.arrays import Array, Matrix, dense, is_whole, row_sums, stored
from simkernels.files.samples import Choices, Samples, View
from simkernels.files.source import Refusal, listed

_GLANCE = 256  # rows: enough to clear nearly every real feature, before a pass over all of them


def check_values(file: Samples, view: View, may_be_absent: bool) -> None:
    for row in np.flatnonzero(~np.isfinite(row_sums(view.values))):
        entries = stored(view.values[[row]])
        if np.isfinite(entries).all() or (may_be_absent and np.isnan(entries).all()):
            continue
        values = dense(view.values[[row]])[0]
        place = int(np.isfinite(values).argmin())
        cause = "is infinite." if np.isinf(values[place]) else "has no value."
        if may_be_absent:
            cause += " Fill in a partly empty row, or empty it to mark the view as missing."
        raise Refusal(f"{view.path}: row {file.rows[row]}, column {view.titles[place]!r} {cause}")


def check_features(view: View, labels: Array | None, choices: Choices) -> None:
    """Refuses a column that is an id or a label, unless the user has vouched for it."""
    vouched = set(map(names.key, choices.feature_columns))
    if view.values.ndim != 2 or (view.name in choices.feature_columns and not view.is_titled):
        return
    rows = np.flatnonzero(~np.isnan(row_sums(view.values)))
    doubts = _codes(view, rows, labels is None) if len(rows) and not issparse(view.values) else {}
    doubts |= {} if labels is None else _copies_of_labels(view, rows, labels[rows])
    for place, doubt in sorted(doubts.items()):
        if names.key(view.titles[place]) not in vouched:
            roles = "{id_column} or " + "{label_column} or " * (labels is None)
            raise Refusal(
                f"{view.path}: column {view.titles[place]!r} may not be a feature: {doubt}.",
                f"Name it with {roles * (':' not in view.titles[place])}"
                "{ignore_columns}, or if it is a feature, with {feature_columns}.",
            )


def _column(values: Matrix, place: int, rows: Array) -> Array:
    return np.asarray(dense(values[:, [place]])[rows, 0], np.float64)


def _spread(count: int) -> Array:
    return np.unique(np.linspace(0, count - 1, _GLANCE).astype(int))


def _evidence(count: int, place: int, width: int) -> float:
    """In rows. Among many columns one fits a few rows by chance, so there it takes more."""
    return float(count - (0 if place in (0, width - 1) else np.log2(width)))


def _codes(view: View, rows: Array, lacks_labels: bool) -> dict[int, str]:
    """The columns of whole numbers that are no measurements."""
    glance, width = view.values[rows[_spread(len(rows))]], len(view.titles)
    wholes = np.flatnonzero([is_whole(column) for column in glance.T]).tolist()
    # Where all are whole, as quantised embeddings are, an id would stand at an edge.
    suspects = wholes if 2 * len(wholes) <= width else {0, width - 1}.intersection(wholes)
    hinted = {p for p in wholes if view.is_titled and names.means(names.CODE, view.titles[p])}
    doubts = {}
    for place in {*suspects, *hinted}:
        column = _column(view.values, place, rows)
        steps = np.diff(np.unique(column))
        is_alone = wholes == [place] and width > 1 and place in (0, width - 1)
        if not (is_whole(column) and len(steps)):
            continue
        if place in hinted:
            doubts[place] = "its name suggests an id or a label"
        elif len(steps) == len(rows) - 1 and not np.ptp(steps):
            if _evidence(len(rows), place, width) > 4:
                doubts[place] = "it numbers the rows"
        elif lacks_labels and is_alone and (len(steps) + 1) ** 2 <= len(rows):
            doubts[place] = "it holds a few whole numbers, as labels do"
    return doubts


def _copies_of_labels(view: View, rows: Array, labels: Array) -> dict[int, str]:
    """The columns that give the labels in another code, alone or as a one-hot set."""
    _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    if not 1 < len(firsts) <= len(labels) / 2:
        return {}
    values, some = view.values, _spread(len(rows))
    steady = (values[rows[some]] != values[rows[firsts[codes[some]]]]).sum(axis=0) == 0
    copies, marked = {}, {}
    for place in np.flatnonzero(steady & ((values[rows[firsts]] != 0).sum(axis=0) > 0)).tolist():
        column = _column(values, place, rows)
        by_class = column[firsts]
        if _evidence(len(rows), place, len(steady)) < 10 or (column != by_class[codes]).any():
            continue
        if len(set(by_class)) == len(firsts):
            copies[place] = "it repeats the labels as numbers"
        elif np.count_nonzero(by_class) == 1:
            marked[place] = int(np.flatnonzero(by_class)[0])
    # One such column is a trait, as feathers are of birds. A coding may leave out one class.
    if len(set(marked.values())) >= len(firsts) - 1:
        together = listed(view.titles[place] for place in marked)
        copies |= dict.fromkeys(marked, f"{together} together are the labels in one-hot form")
    return copies
