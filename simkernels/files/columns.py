"""Which columns of a table are its ids, its labels and its features."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from simkernels.files import names
from simkernels.files.arrays import Array, check_no_missing_label, is_whole
from simkernels.files.doubts import doubtful_column
from simkernels.files.layout import is_number
from simkernels.files.source import listed
from simkernels.files.tables import Table


@dataclass(frozen=True)
class Choices:
    """What the user has said about the columns."""

    id_column: str | None = None
    label_column: str | None = None
    ignore_columns: Sequence[str] = ()
    feature_columns: Sequence[str] = ()

    def titles(self) -> list[str]:
        given = [self.id_column, self.label_column, *self.ignore_columns, *self.feature_columns]
        return [title for title in given if title is not None]


@dataclass(frozen=True)
class Roles:
    id: int | None
    label: int | None
    rest: list[int]
    index: int | None  # an unnamed column that only counts the rows
    spare_ids: list[int]  # named like ids, but not the id

    def with_id(self, column: int) -> "Roles":
        former = [] if self.id is None else [self.id]
        return replace(
            self,
            id=column,
            rest=[other for other in self.rest if other != column],
            spare_ids=[other for other in [*self.spare_ids, *former] if other != column],
        )


def check_titles(tables: Sequence[Table], choices: Choices) -> None:
    for title in choices.titles():
        if all(table.find(title) is None for table in tables):
            raise ValueError(f"there is no column {title!r}. {tables[0].describe()}")


def assign_roles(table: Table, choices: Choices, any_id: bool = False) -> Roles:
    """The id and the label are the columns that the user names, or whose own names say so.

    With `any_id`, the first of several possible ids is taken.
    """
    taken = {table.find(title) for title in choices.titles()}
    free = [column for column in table.columns if column not in taken]

    def choose(argument: str, candidates: list[int]) -> int | None:
        if (title := getattr(choices, argument)) is not None:
            return table.find(title)
        if len(candidates) > 1:
            raise ValueError(
                f"the {argument.replace('_', ' ')} could be any of "
                f"{listed(repr(table.title(c)) for c in candidates)}. Name it with {argument}."
            )
        return candidates[0] if candidates else None

    # An index column says where a row lay in some other table, so nothing is joined on it.
    indexes = [column for column in free if _is_index(table, column)]
    free = [column for column in free if column not in indexes]
    ids = [c for c in free if _is_id(table, c)]
    best = [c for c in ids if names.words(table.name(c)) == "id"]
    best = best or [c for c in ids if not is_unnamed(table, c)] or ids
    id_ = choose("id_column", best[:1] if any_id else best)
    label = choose("label_column", [c for c in free if names.means_label(table.name(c))])
    unused = {id_, label, *ids, *indexes, *map(table.find, choices.ignore_columns)}
    return Roles(
        id_,
        label,
        [column for column in table.columns if column not in unused],
        min(indexes, default=None),
        [column for column in ids if column != id_],
    )


def read_ids(table: Table, column: int | None) -> NDArray[np.str_] | None:
    if column is None:
        return None
    ids = _filled_text(table, column, "an id")
    repeats = np.flatnonzero(pd.Index(ids).duplicated())
    if len(repeats):
        first = int(np.argmax(ids == ids[repeats[0]]))
        raise ValueError(
            f"rows {table.row_number(first)} and {table.row_number(repeats[0])} have the same id, "
            f"{str(ids[first])!r}, in column {table.handle(column)!r}. If that is not the id, "
            f"name it with ignore_columns or feature_columns."
        )
    return ids


def read_labels(table: Table, column: int) -> Array:
    labels = _filled_text(table, column, "a label")
    check_no_missing_label(labels, lambda position: table.cell(position, column))
    distinct, firsts = np.unique(labels, return_index=True)
    seen: dict[str, int] = {}
    for label, position in zip(distinct.tolist(), firsts.tolist(), strict=True):
        # Single letters are exempt: in character recognition, a and A are two classes.
        other = seen.setdefault(names.key(label) if len(label) > 1 else label, position)
        if other != position:
            raise ValueError(
                f"the labels {str(labels[other])!r} (row {table.row_number(other)}) and {label!r} "
                f"(row {table.row_number(position)}) differ only in letter case, width or "
                "spaces. Spell them alike, or if they are two classes, rename one."
            )
    return as_classes(labels)


def as_classes(labels: NDArray[np.str_]) -> Array:
    """Integers if every label is a whole number written plainly, and otherwise text as typed."""
    distinct, codes = np.unique(labels, return_inverse=True)
    plain = pd.Series(distinct).str.fullmatch(r"(0|-?[1-9][0-9]{0,14})(\.0+(e\+00)?)?")
    saved_by_numpy = all(is_number(label) and "e+" in label for label in distinct)
    if plain.all() or (saved_by_numpy and is_whole(distinct.astype(float))):
        return distinct.astype(float).astype(np.int64)[codes]
    return labels


def read_features(
    table: Table, roles: Roles, choices: Choices, labels: Array | None
) -> NDArray[np.float64]:
    """The numbers in `roles.rest`, refused if a column of them looks like an id or a label."""
    if not roles.rest:
        raise ValueError(f"there is no column of features. {table.describe()}")
    values = table.numbers(roles.rest)
    named = set(map(table.find, choices.feature_columns))
    vouched = {place for place, column in enumerate(roles.rest) if column in named}
    unnamed = (
        (place, "it has no name, like an index")
        for place, column in enumerate(roles.rest)
        if place not in vouched and is_unnamed(table, column) and is_whole(values[:, place])
    )
    titles = [table.handle(column) for column in roles.rest]
    doubt = next(unnamed, None) or doubtful_column(
        values, labels, vouched, titles, lacks_id=roles.id is None, lacks_label=labels is None
    )
    if doubt:
        arguments = ["id_column"] * (roles.id is None) + ["label_column"] * (labels is None)
        raise ValueError(
            f"column {titles[doubt[0]]!r} may not be a feature: {doubt[1]}. Name it with "
            f"{' or '.join([*arguments, 'ignore_columns'])}, or if it is a feature, with "
            "feature_columns."
        )
    return values


def is_unnamed(table: Table, column: int) -> bool:
    """Whether the header passes it over, or has the name that pandas then makes up."""
    return bool(table.layout.header and re.fullmatch(r"(Unnamed: [\d.]+)?", table.name(column)))


def _is_index(table: Table, column: int) -> bool:
    """Whether it is the row number that pandas or R writes before the table."""
    cells = table.frame[column].to_numpy()
    if not (is_unnamed(table, column) and is_whole(cells)):
        return False
    return bool(cells[0] in (0, 1) and (np.diff(cells) == 1).all())


def _is_id(table: Table, column: int) -> bool:
    name, cells = table.name(column), table.frame[column].dropna()
    if not (names.means_id(name) or is_unnamed(table, column)):
        return False
    if names.words(name) == "id":
        return True
    # A refractive index has fractions, and a name that many rows share is a label.
    return not table.has_fractions(column) and cells.nunique() > len(cells) / 2


def _filled_text(table: Table, column: int, what: str) -> NDArray[np.str_]:
    cells = table.text(column)
    if (cells == "").any():
        position = int(np.argmax(cells == ""))
        raise ValueError(f"{table.cell(position, column)} is empty, but each row needs {what}.")
    return cells
