"""Which rows of several files belong to one sample: by id, or else by position."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from simkernels.files import columns, names
from simkernels.files.arrays import Array
from simkernels.files.columns import Choices, Roles
from simkernels.files.source import listed, naming
from simkernels.files.tables import Table


@dataclass(frozen=True)
class Rows:
    """The rows of one file. Those of an array have no table."""

    path: Path
    count: int
    ids: Array | None = None
    id_title: str = ""
    table: Table | None = None
    index: int | None = None

    @staticmethod
    def of(table: Table, roles: Roles) -> "Rows":
        with naming(table.path):
            ids = columns.read_ids(table, roles.id)
        title = "" if roles.id is None else table.handle(roles.id)
        return Rows(table.path, len(table), ids, title, table, roles.index)

    def row(self, position: int) -> str:
        number = self.table.row_number(position) if self.table else position + 1
        return f"row {number} of {self.path}"


@dataclass(frozen=True)
class Join:
    size: int
    ids: Array | None  # None if the rows were matched by position
    places: list[Array]  # for each file, each row's sample, or -1 if it is of none


def share_ids(tables: Sequence[Table], roles: Sequence[Roles], choices: Choices) -> list[Roles]:
    """Make the id a column that all the tables have, whatever its name, if one tells rows apart."""
    pairs = list(zip(tables, roles, strict=True))
    own = {"" if r.id is None else names.key(t.name(r.id)) for t, r in pairs}
    if choices.id_column is not None or len(pairs) < 2 or (len(own) == 1 and "" not in own):
        return list(roles)
    keys = [{names.key(t.name(c)): c for c in key_columns(t, r, choices)} for t, r in pairs]
    shared = [[found[key] for found in keys] for key in keys[0] if all(key in k for k in keys)]
    sure = [group for group in shared if is_sure_key(tables[0], group[0])]
    if len(sure) == 1:
        return [role.with_id(column) for role, column in zip(roles, sure[0], strict=True)]
    # The same whole numbers in each file may be ids, or a rank that each view measures anew.
    unsure = sure or [
        group
        for group in shared
        if any(role.id is None for role in roles)
        and len({frozenset(t.frame[c]) for t, c in zip(tables, group, strict=True)}) == 1
    ]
    if unsure:
        titles = " or ".join(repr(tables[0].name(group[0])) for group in unsure)
        raise ValueError(
            f"{listed(str(table.path) for table in tables)}: the rows might be matched on "
            f"{titles}. Name the id with id_column, and what is none with ignore_columns or "
            "feature_columns."
        )
    return list(roles)


def key_columns(table: Table, roles: Roles, choices: Choices) -> list[int]:
    """The named columns that have another word or whole number in each row."""
    vouched = set(map(table.find, choices.feature_columns))
    found = []
    for column in [*([] if roles.id is None else [roles.id]), *roles.spare_ids, *roles.rest]:
        name, cells = table.name(column), table.frame[column]
        if column in vouched or not name or names.means_remark(name):
            continue
        if not table.has_fractions(column) and cells.notna().all() and cells.is_unique:
            found.append(column)
    return [c for c in found if len(table) > 2 or is_sure_key(table, c)]


def is_sure_key(table: Table, column: int) -> bool:
    """Whether one of `key_columns` can be nothing but an id."""
    return names.ends_in_id(table.name(column)) or table.is_text(column)


def join(files: Sequence[Rows], leading: int) -> Join:
    """The samples are those of the first `leading` files, in the order in which they appear."""
    files = with_index_ids(files)
    lacking = [file for file in files if file.ids is None]
    if lacking and len(lacking) < len(files):
        table = lacking[0].table
        raise ValueError(
            f"{lacking[0].path}: it has no id column, though another file has, so its rows cannot "
            "be matched. Add one, or name it with id_column. "
            f"{table.describe() if table else ''}"
        )
    if lacking:
        _check_indexes_agree(files)
        keys = _positions(files)
        samples = np.unique(np.concatenate(keys[:leading]))
    else:
        _check_ids_meet(files)
        keys = [np.asarray(file.ids) for file in files]
        samples = pd.unique(np.concatenate(keys[:leading])).astype(str)
    places = [np.asarray(pd.Index(samples).get_indexer(key)) for key in keys]
    return Join(len(samples), None if lacking else samples, places)


def with_index_ids(files: Sequence[Rows]) -> list[Rows]:
    """A saved index with gaps or out of order shows that the indexes are the ids."""
    if not any(file.id_title.startswith("Unnamed: ") for file in files):
        return list(files)
    return [
        replace(file, ids=file.table.text(file.index), id_title=file.table.handle(file.index))
        if file.ids is None and file.table and file.index is not None
        else file
        for file in files
    ]


def _check_indexes_agree(files: Sequence[Rows]) -> None:
    """One from 0 and one from 1 may be two parts of a table, or come from pandas and from R."""
    indexed = [(file.table, file.index) for file in files if file.table and file.index is not None]
    spans = [(int(table.frame[index].iloc[0]), len(table)) for table, index in indexed]
    if len(set(spans)) > 1:
        runs = (
            f"{table.path} from {first} to {first + count - 1}"
            for (table, _), (first, count) in zip(indexed, spans, strict=True)
        )
        raise ValueError(
            f"the files number their rows differently: {listed(runs)}. Name the column "
            f"{indexed[0][0].handle(indexed[0][1])!r} with id_column to join on it, or with "
            "ignore_columns to match the rows by position."
        )


def _positions(files: Sequence[Rows]) -> list[Array]:
    """An empty row is a sample that lacks the view if the files then agree, or else a gap."""
    if len(files) == 1:
        return [np.arange(files[0].count)]
    slots = [f.table.slots() if f.table else (np.arange(f.count), f.count) for f in files]
    filled = [places for places, _ in slots]
    if len({total for _, total in slots}) == 1 or len({p.max(initial=-1) for p in filled}) == 1:
        return filled
    gapped = [(f, p) for f, p in zip(files, filled, strict=True) if (p >= f.count).any()]
    advice = "To join them, give each an id column, named by id_column."
    if len({file.count for file in files}) > 1:
        advice = advice if all(file.table for file in files) else "Each sample must be one row."
        raise ValueError(f"{listed(f'{f.path} has {f.count} rows' for f in files)}. {advice}")
    if len({places.tobytes() for _, places in gapped}) > 1:
        raise ValueError(
            f"{listed(str(file.path) for file, _ in gapped)}: their empty rows lie in different "
            f"places, and may be gaps or samples that lack a view. {advice}"
        )
    return [np.arange(file.count) for file in files]


def _check_ids_meet(files: Sequence[Rows]) -> None:
    """Ids that a spreadsheet has respelt would otherwise pass for samples that lack a view."""
    lists = [np.asarray(file.ids).tolist() for file in files]
    sets = [set(ids) for ids in lists]
    spellings: dict[str, tuple[str, int, int]] = {}
    for number, ids in enumerate(lists):
        for position, id_ in enumerate(ids):
            loose = re.sub(r"^0+(?=\d)|[.,]0+$", "", names.key(id_))
            other, its_file, its_position = spellings.setdefault(loose, (id_, number, position))
            if other not in sets[number] and id_ not in sets[its_file]:
                raise ValueError(
                    f"the id {id_!r} in {files[number].row(position)} is spelt {other!r} in "
                    f"{files[its_file].row(its_position)}. Ids are text: spell them alike."
                )
    for file, ids, own in zip(files, lists, sets, strict=True):
        if len(sets) > 1 and all(own.isdisjoint(other) for other in sets if other is not own):
            raise ValueError(
                f"{file.path}: none of its ids, such as {ids[0]!r}, is in another file. "
                "Name the column that the files share with id_column."
            )
