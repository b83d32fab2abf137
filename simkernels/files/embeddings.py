"""Labelled embeddings from a user's file, for the geometry report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from simkernels.files import columns, label_files, matrices
from simkernels.files.arrays import (
    Array,
    Arrays,
    describe,
    holds_arrays,
    is_matrix,
    is_numeric,
    pick,
    read_arrays,
)
from simkernels.files.columns import Choices, Roles
from simkernels.files.join import Rows, share_ids
from simkernels.files.source import listed, naming
from simkernels.files.tables import Table, read_table


@dataclass(frozen=True)
class Labelled:
    embeddings: Array
    labels: Array
    origin: str  # which columns or variables were taken, for the user to check


def read_embeddings(
    path: Path, labels_path: Path | None, variable: str | None, choices: Choices
) -> Labelled:
    is_table = labels_path and not holds_arrays(labels_path)
    source = read_table(labels_path, choices.titles()) if labels_path and is_table else labels_path
    if holds_arrays(path):
        return _from_arrays(path, source, variable, choices)
    if variable:
        raise ValueError(f"{path}: --variable is for files of arrays, but this is a table.")
    return _from_table(read_table(path, choices.titles()), source, choices)


def _from_arrays(
    path: Path, source: Table | Path | None, name: str | None, choices: Choices
) -> Labelled:
    arrays = read_arrays(path)
    with naming(path):
        if source is None:
            labels, origin = label_files.label_array(arrays, choices.label_column)
        name = _embeddings_name(arrays, name)
    z = arrays[name]
    widths = {name: z.shape[1]} if z.ndim == 2 else {}
    for title in replace(choices, label_column=None).titles():
        in_table = isinstance(source, Table) and source.find(title) is not None
        if not (in_table or title in arrays or matrices.names_columns(title, widths, choices)):
            raise ValueError(
                f"{path}: there is no column {title!r}. The first of an array is '{name}:1'. "
                f"{describe(arrays)}"
            )
    if source is not None:
        rows = label_files.array_rows(path, arrays, len(np.atleast_1d(z)), choices)
        if isinstance(source, Table):
            labels, origin = label_files.from_table(rows, source, _roles(source, choices), choices)
        else:
            labels, origin = label_files.from_arrays(rows, source, choices)
    # Other shapes are the report's to take or to refuse.
    if z.ndim == 2 and labels.shape == z.shape[:1]:
        with naming(path):
            z = matrices.features(name, z, labels, choices)
    return Labelled(z, labels, f"Embeddings: {name!r}. Labels: {origin}.")


def _embeddings_name(arrays: Arrays, name: str | None) -> str:
    if name is None:
        found = [
            name
            for name, array in arrays.items()
            if is_matrix(array) or (is_numeric(array) and array.ndim > 1 and len(arrays) == 1)
        ]
        if len(found) != 1:
            raise ValueError(
                f"{'several arrays could be' if found else 'no array looks like'} the embeddings. "
                f"Name them with --variable. {describe(arrays)}"
            )
        (name,) = found
    if not is_numeric(pick(arrays, name)):
        raise ValueError(f"{name!r} does not hold real numbers. {describe(arrays)}")
    return name


def _from_table(table: Table, source: Table | Path | None, choices: Choices) -> Labelled:
    own = choices if source is None else replace(choices, label_column=None)
    tables: Sequence[Table] = [table, source] if isinstance(source, Table) else [table]
    with naming(table.path):
        columns.check_titles(tables, own)
    roles = _roles(table, own)
    if source is None:
        with naming(table.path):
            roles, column = label_files.with_label(table, roles)
            labels, origin = columns.read_labels(table, column), f"column {table.title(column)!r}"
    elif isinstance(source, Table):
        roles, theirs = share_ids(tables, [roles, _roles(source, choices)], choices)
        roles = label_files.with_their_ids(table, roles, source, theirs, choices)
        rows = Rows.of(table, roles)
        labels, origin = label_files.from_table(rows, source, theirs, choices)
    else:
        labels, origin = label_files.from_arrays(Rows.of(table, roles), source, choices)
    roles = replace(roles, rest=[column for column in roles.rest if not table.is_text(column)])
    with naming(table.path):
        values = columns.read_features(table, roles, choices, labels)
        if np.isnan(values).any():
            position, place = np.argwhere(np.isnan(values))[0]
            raise ValueError(f"{table.cell(position, roles.rest[place])} has no value.")
    origin = f"Embeddings: {listed(map(table.title, roles.rest), 4)}. Labels: {origin}."
    if unused := sorted(set(table.columns) - {roles.label, *roles.rest}):
        origin += f" Not used: {listed(table.name(c) or f'column {c + 1}' for c in unused)}."
    return Labelled(values, labels, origin)


def _roles(table: Table, choices: Choices) -> Roles:
    with naming(table.path):
        columns.check_titles([table], Choices(label_column=choices.label_column))
        # The report seldom has a use for the id, and says which it matched on.
        return columns.assign_roles(table, choices, any_id=True)
