"""Views from one CSV file each, joined on their ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from simkernels.batch import Floats, Integers
from simkernels.ciml.loading.reading import Reading
from simkernels.ciml.loading.result import Views, check_some_view, check_whole_rows
from simkernels.files import columns, names
from simkernels.files.arrays import Array
from simkernels.files.columns import Choices, Roles
from simkernels.files.join import Rows, join, share_ids
from simkernels.files.source import listed, naming
from simkernels.files.tables import Table, read_table


@dataclass(frozen=True)
class _Sheet:
    table: Table
    roles: Roles
    rows: Rows


def load(paths: Sequence[Path], given: Reading, earlier: Reading) -> Views:
    tables = [read_table(path, [*given.titles(), *earlier.titles()]) for path in paths]
    choices = _completed(given, earlier, tables)
    with naming(listed(map(str, paths))):
        columns.check_titles(tables, choices)
    roles = share_ids(tables, [_roles(table, choices) for table in tables], choices)
    sheets = [_sheet(table, role) for table, role in zip(tables, roles, strict=True)]
    with_features = [sheet for sheet in sheets if sheet.roles.rest]
    if not with_features:
        raise ValueError(f"{paths[0]}: there are labels, but no column of features.")
    sheets = with_features + [sheet for sheet in sheets if not sheet.roles.rest]
    joined = join([sheet.rows for sheet in sheets], len(with_features))
    size, ids = joined.size, joined.ids
    placed = list(zip(sheets, joined.places, strict=True))

    def first_row(sample: int) -> str:
        sheet, places = next(pair for pair in placed if sample in pair[1])
        row = sheet.rows.row(int(np.argmax(places == sample)))
        return row if ids is None else f"{row} (id {str(ids[sample])!r})"

    labelled = [(sheet, places) for sheet, places in placed if sheet.roles.label is not None]
    labels = _merged_labels(labelled, size) if labelled else None
    if labels is not None and (labels == "").any():
        files = listed(str(sheet.table.path) for sheet, _ in labelled)
        raise ValueError(f"{first_row(int(np.argmax(labels == '')))} has no label in {files}.")
    views = []
    for sheet, here in placed[: len(with_features)]:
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
        choices,
    )


def _completed(given: Reading, earlier: Reading, tables: Sequence[Table]) -> Reading:
    """With the earlier choices, if the tables have its id and the widths that it counted in."""

    def exists(title: str) -> bool:
        return any(table.find(title) is not None for table in tables)

    widths = {table.path.stem: table.layout.width for table in tables if not table.layout.header}
    given = replace(given, widths=widths)
    has_id = given.id_column or not earlier.id_column or exists(earlier.id_column)
    if has_id and sorted(widths.values()) == sorted(earlier.widths.values()):
        return given.with_columns_of(earlier, exists)
    return given


def _roles(table: Table, choices: Choices) -> Roles:
    with naming(table.path):
        roles = columns.assign_roles(table, choices)
        if choices.id_column is not None and roles.id is None:
            raise ValueError(f"there is no column {choices.id_column!r}. {table.describe()}")
    return roles


def _sheet(table: Table, roles: Roles) -> _Sheet:
    remarks = [c for c in roles.rest if names.means_remark(table.name(c)) and table.is_text(c)]
    rest = [column for column in roles.rest if column not in remarks]
    # Numbers under a name such as `index` may be a feature, so they are doubted, not dropped.
    numeric = [c for c in roles.spare_ids if table.frame[c].dtype.kind in "iuf"]
    rest += [column for column in numeric if not columns.is_unnamed(table, column)]
    roles = replace(roles, rest=sorted(rest))
    if roles.label is not None and table.frame[roles.label].isna().all():
        roles = replace(roles, label=None)  # The samples are yet to be classified.
    with naming(table.path):
        if not roles.rest and roles.label is None:
            raise ValueError(f"there is no column of features. {table.describe()}")
        # With no value at all, the view is missing for every sample.
        for column in roles.rest if table.frame[roles.rest].count().any() else ():
            if table.is_text(column):
                raise ValueError(
                    f"column {table.title(column)!r} holds no numbers. Name it with id_column, "
                    "label_column or ignore_columns."
                )
    return _Sheet(table, roles, Rows.of(table, roles))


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
                f"{sheet.rows.row(position)}, but {merged[sample]!r} in "
                f"{labelled[other_file][0].rows.row(other_position)}."
            )
        merged[samples], origins[samples, 0], origins[samples, 1] = labels, file, positions
    return merged.astype(str)


def _features(sheet: _Sheet, choices: Choices, labels: Array | None) -> Floats:
    table, rest = sheet.table, sheet.roles.rest
    with naming(table.path):
        values = columns.read_features(table, sheet.roles, choices, labels)
        check_whole_rows(values, lambda row, place: table.cell(row, rest[place]))
    return values
