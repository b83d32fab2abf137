"""Views from one CSV file each, joined on their ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from simkernels.batch import Floats, Integers
from simkernels.ciml.loading.result import Views, check_some_view, check_whole_rows
from simkernels.files import columns, names
from simkernels.files.arrays import Array
from simkernels.files.columns import Choices, Roles
from simkernels.files.source import listed, naming
from simkernels.files.tables import Table, read_table


@dataclass(frozen=True)
class _Sheet:
    table: Table
    roles: Roles
    ids: Array | None

    def row(self, position: int) -> str:
        return f"row {self.table.row_number(position)} of {self.table.path}"


def load(paths: Sequence[Path], choices: Choices) -> Views:
    tables = [read_table(path, choices.titles()) for path in paths]
    with naming(listed(map(str, paths))):
        columns.check_titles(tables, choices)
    sheets = _with_ids([_sheet(table, choices) for table in tables])
    with_features = [sheet for sheet in sheets if sheet.roles.rest]
    ids = _all_ids(sheets, with_features)
    size = len(tables[0] if ids is None else ids)

    def places(sheet: _Sheet) -> Integers:
        """Each row's sample, or -1 for the label of a sample that no view has."""
        return np.arange(size) if ids is None else np.asarray(pd.Index(ids).get_indexer(sheet.ids))

    def first_row(sample: int) -> str:
        sheet = next(sheet for sheet in with_features if sample in places(sheet))
        row = sheet.row(int(np.argmax(places(sheet) == sample)))
        return row if ids is None else f"{row} (id {str(ids[sample])!r})"

    labelled = [(sheet, places(sheet)) for sheet in sheets if sheet.roles.label is not None]
    labels = _merged_labels(labelled, size) if labelled else None
    if labels is not None and (labels == "").any():
        files = listed(str(sheet.table.path) for sheet, _ in labelled)
        raise ValueError(f"{first_row(int(np.argmax(labels == '')))} has no label in {files}.")
    views = []
    for sheet in with_features:
        here = places(sheet)
        views.append(np.full((size, len(sheet.roles.rest)), np.nan))
        views[-1][here] = _features(sheet, choices, None if labels is None else labels[here])
    check_some_view(views, first_row)
    stems = [sheet.table.path.stem for sheet in with_features]
    return Views(
        views,
        None if labels is None else columns.as_classes(labels),
        ids,
        stems if len(set(stems)) == len(stems) else [str(s.table.path) for s in with_features],
        [
            [sheet.table.name(c) for c in sheet.roles.rest] if sheet.table.layout.header else None
            for sheet in with_features
        ],
    )


def _sheet(table: Table, choices: Choices) -> _Sheet:
    with naming(table.path):
        roles = columns.assign_roles(table, choices)
        if choices.id_column is not None and roles.id is None:
            raise ValueError(f"there is no column {choices.id_column!r}. {table.describe()}")
        remarks = [c for c in roles.rest if names.means_remark(table.name(c)) and table.is_text(c)]
        roles = replace(roles, rest=[column for column in roles.rest if column not in remarks])
        if roles.label is not None and table.frame[roles.label].isna().all():
            roles = replace(roles, label=None)  # The samples are yet to be classified.
        if not roles.rest and roles.label is None:
            raise ValueError(f"there is no column of features. {table.describe()}")
        for column in roles.rest:
            if table.is_text(column):
                raise ValueError(
                    f"column {table.title(column)!r} holds no numbers. Name it with id_column, "
                    "label_column or ignore_columns."
                )
        return _Sheet(table, roles, columns.read_ids(table, roles.id))


def _with_ids(sheets: list[_Sheet]) -> list[_Sheet]:
    """A saved index with gaps or out of order shows that the indexes are the ids."""
    if not any(s.roles.id is not None and not s.table.name(s.roles.id) for s in sheets):
        return sheets
    return [
        replace(s, ids=columns.read_ids(s.table, s.roles.index)) if s.ids is None else s
        for s in sheets
    ]


def _all_ids(sheets: Sequence[_Sheet], with_features: Sequence[_Sheet]) -> Array | None:
    """In the order of the first view, and then as they appear. None if no file has ids."""
    if not with_features:
        raise ValueError(f"{sheets[0].table.path}: there are labels, but no column of features.")
    lacking = [sheet.table for sheet in sheets if sheet.ids is None]
    if len(lacking) == len(sheets):
        if len({len(table) for table in lacking}) > 1:
            sizes = listed(f"{table.path} has {len(table)} rows" for table in lacking)
            raise ValueError(f"{sizes}. To join them, give each an id column, named by id_column.")
        return None
    if lacking:
        raise ValueError(
            f"{lacking[0].path}: it has no id column, though another file has, so its rows cannot "
            f"be matched. Add one, or name it with id_column. {lacking[0].describe()}"
        )
    _check_ids_meet(sheets)
    ids = dict.fromkeys(id_ for sheet in with_features for id_ in np.asarray(sheet.ids).tolist())
    return np.array(list(ids))


def _check_ids_meet(sheets: Sequence[_Sheet]) -> None:
    """Ids that a spreadsheet has respelt would otherwise pass for samples that lack a view."""
    lists = [np.asarray(sheet.ids).tolist() for sheet in sheets]
    sets = [set(ids) for ids in lists]
    spellings: dict[str, tuple[str, int, int]] = {}
    for file, ids in enumerate(lists):
        for position, id_ in enumerate(ids):
            loose = re.sub(r"^0+(?=\d)|[.,]0+$", "", id_.casefold())
            other, its_file, its_position = spellings.setdefault(loose, (id_, file, position))
            if other not in sets[file] and id_ not in sets[its_file]:
                raise ValueError(
                    f"the id {id_!r} in {sheets[file].row(position)} is spelt {other!r} in "
                    f"{sheets[its_file].row(its_position)}. Ids are text: spell them alike."
                )
    for sheet, ids, own in zip(sheets, lists, sets, strict=True):
        if len(sets) > 1 and all(own.isdisjoint(other) for other in sets if other is not own):
            raise ValueError(
                f"{sheet.table.path}: none of its ids, such as {ids[0]!r}, is in another file. "
                "Name the column that the files share with id_column."
            )


def _merged_labels(labelled: Sequence[tuple[_Sheet, Integers]], size: int) -> Array:
    """[size] as text, empty where no file gives a label."""
    merged = np.full(size, "", object)
    origins = np.zeros((size, 2), np.int64)  # which file gave it, and where
    for file, (sheet, places) in enumerate(labelled):
        assert sheet.roles.label is not None
        with naming(sheet.table.path):
            labels = columns.read_labels(sheet.table, sheet.roles.label).astype(str)
        positions = np.flatnonzero(places >= 0)
        samples, labels = places[positions], labels[positions]
        clashes = np.flatnonzero((merged[samples] != "") & (merged[samples] != labels))
        if len(clashes):
            sample, position = samples[clashes[0]], positions[clashes[0]]
            other_file, other_position = origins[sample]
            raise ValueError(
                f"conflicting labels for one sample: {str(labels[clashes[0]])!r} in "
                f"{sheet.row(position)}, but {merged[sample]!r} in "
                f"{labelled[other_file][0].row(other_position)}."
            )
        merged[samples], origins[samples, 0], origins[samples, 1] = labels, file, positions
    return merged.astype(str)


def _features(sheet: _Sheet, choices: Choices, labels: Array | None) -> Floats:
    table, rest = sheet.table, sheet.roles.rest
    with naming(table.path):
        values = columns.read_features(table, sheet.roles, choices, labels)
        check_whole_rows(values, lambda row, place: table.cell(row, rest[place]))
    return values
