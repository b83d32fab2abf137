"""The labels for the geometry report, put in the order of the embeddings."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from simkernels.files import columns, names
from simkernels.files.arrays import (
    Array,
    Arrays,
    check_no_missing_label,
    describe,
    find_ids,
    is_vector,
    label_candidates,
    pick,
    read_arrays,
)
from simkernels.files.columns import Choices, Roles
from simkernels.files.join import Rows, is_sure_key, join, key_columns, with_index_ids
from simkernels.files.source import naming
from simkernels.files.tables import Table


def label_array(arrays: Arrays, name: str | None) -> tuple[Array, str]:
    if name is None:
        sizes = {size for array in arrays.values() if array.ndim > 1 for size in array.shape}
        found = label_candidates(arrays, sizes or None)
        found = [name for name in found if not names.means_bookkeeping(name)]
        if len(found) != 1:
            raise ValueError(
                f"{'several arrays could be' if found else 'no array looks like'} the labels. Name "
                f"them with --label-column, or give their file with --labels. {describe(arrays)}"
            )
        (name,) = found
    labels = pick(arrays, name)
    if is_vector(labels):
        labels = labels.ravel()
        check_no_missing_label(labels, lambda sample: f"sample {sample + 1} of {name}")
    return labels, repr(name)


def with_label(table: Table, roles: Roles) -> tuple[Roles, int]:
    """Where no name marks the labels, they are the only column, or the only words that repeat."""
    if roles.label is not None:
        return roles, roles.label
    found = [
        c for c in roles.rest if table.is_text(c) and table.frame[c].dropna().duplicated().any()
    ]
    found = roles.rest if len(roles.rest) == 1 else found
    if len(found) != 1 or names.means_bookkeeping(table.name(found[0])):
        raise ValueError(
            "it is not clear which column holds the labels. Name it with --label-column, or give "
            f"their file with --labels. {table.describe()}"
        )
    return replace(roles, label=found[0], rest=[c for c in roles.rest if c != found[0]]), found[0]


def array_rows(path: Path, arrays: Arrays, count: int, choices: Choices) -> Rows:
    free = {name: array for name, array in arrays.items() if name not in choices.ignore_columns}
    found = find_ids(free, count, choices.id_column)
    return Rows(path, count, found[1], found[0]) if found else Rows(path, count)


def with_their_ids(
    table: Table, roles: Roles, source: Table, theirs: Roles, choices: Choices
) -> Roles:
    """Take as the id a column that holds the label file's ids under another name."""
    their_id = _with_lone_id(source, theirs, choices).id
    if roles.id is not None or their_id is None:
        return roles
    ids = set(source.text(their_id))
    keys = [column for column in key_columns(table, roles, choices) if is_sure_key(table, column)]
    found = [column for column in keys if not ids.isdisjoint(table.text(column))]
    return roles.with_id(found[0]) if found else roles


def from_arrays(rows: Rows, path: Path, choices: Choices) -> tuple[Array, str]:
    arrays = read_arrays(path)
    with naming(path):
        name = choices.label_column or (next(iter(arrays)) if len(arrays) == 1 else None)
        labels = np.atleast_1d(label_array(arrays, name)[0])
        others = {other: array for other, array in arrays.items() if other != name}
        theirs = array_rows(path, others, len(labels), choices)
    return _in_order_of(rows, theirs, labels, choices)


def from_table(rows: Rows, table: Table, roles: Roles, choices: Choices) -> tuple[Array, str]:
    with naming(table.path):
        roles, column = with_label(table, _with_lone_id(table, roles, choices))
        labels = columns.read_labels(table, column)
    return _in_order_of(rows, Rows.of(table, roles), labels, choices)


def _with_lone_id(table: Table, roles: Roles, choices: Choices) -> Roles:
    """Beside the labels, a column that tells the rows apart is their id, whatever its name."""
    if roles.id is not None or (roles.label is None and len(roles.rest) < 2):
        return roles
    found = [column for column in key_columns(table, roles, choices) if is_sure_key(table, column)]
    return roles.with_id(found[0]) if found else roles


def _in_order_of(ours: Rows, theirs: Rows, labels: Array, choices: Choices) -> tuple[Array, str]:
    ours, theirs = with_index_ids([ours, theirs])
    if ours.ids is None and theirs.ids is not None:
        theirs, ours = _one_sided(theirs, ours, choices, of_labels=True)
    elif theirs.ids is None and ours.ids is not None:
        ours, theirs = _one_sided(ours, theirs, choices, of_labels=False)
    joined = join([ours, theirs], 1)
    sources = np.full(joined.size, -1)
    wanted = np.flatnonzero(joined.places[1] >= 0)
    sources[joined.places[1][wanted]] = wanted
    if (sources < 0).any():
        position = int(sources.argmin())
        id_ = "" if joined.ids is None else f" (id {str(joined.ids[position])!r})"
        raise ValueError(f"{ours.row(position)}{id_} has no label in {theirs.path}.")
    if joined.ids is not None:
        return labels[sources], f"{theirs.path}, matched by id ({theirs.id_title or ours.id_title})"
    _check_text_agrees(ours, theirs, sources, choices)
    return labels[sources], f"{theirs.path}, matched by position"


def _one_sided(named: Rows, bare: Rows, choices: Choices, of_labels: bool) -> tuple[Rows, Rows]:
    """Only one file has ids. Out of order, they suggest that it was shuffled and the other not."""
    ids = np.asarray(named.ids).tolist()
    numbers = np.array([int(id_) for id_ in ids if id_.isdecimal() and len(id_) < 16])
    first = min(numbers, default=-1)
    counts_rows = first in (0, 1) and sorted(numbers) == list(range(first, first + bare.count))
    if choices.id_column is not None and counts_rows:
        return named, replace(bare, ids=np.array(ids)[np.argsort(numbers)])
    if choices.id_column is not None:
        raise ValueError(
            f"{bare.path}: it has no column {choices.id_column!r}, and those ids are not its row "
            "numbers. Add the ids to it, or name them with --ignore-column to match by position."
        )
    in_order = ids in (sorted(ids), sorted(ids, key=names.natural))
    if not in_order and (of_labels or counts_rows):
        raise ValueError(
            f"{named.path}: its ids in {named.id_title!r} are not in order, and {bare.path} has "
            "none. If the rows of the two correspond, name that column with --ignore-column."
            + " If the ids are row numbers, name it with --id-column."
            * bool(counts_rows)
        )
    return replace(named, ids=None, id_title=""), bare


def _check_text_agrees(ours: Rows, theirs: Rows, sources: Array, choices: Choices) -> None:
    """A column that both tables have cannot join them if it repeats, but it shows a shuffle."""
    if not (ours.table and theirs.table):
        return
    ignored = set(map(theirs.table.find, choices.ignore_columns))
    for column in theirs.table.columns:
        name = theirs.table.name(column)
        own = ours.table.find(name) if name and column not in ignored else None
        if own is None or names.means_label(name) or names.means_remark(name):
            continue
        if not (theirs.table.is_text(column) or names.ends_in_id(name)):
            continue
        differ = ours.table.text(own) != theirs.table.text(column)[sources]
        if differ.any() and theirs.table.find(choices.label_column or "") != column:
            position = int(differ.argmax())
            raise ValueError(
                f"{ours.row(position)} and {theirs.row(sources[position])} differ in {name!r}, so "
                "the rows may be in another order. Name a column of ids with --id-column, or "
                "this one with --ignore-column to match by position."
            )
