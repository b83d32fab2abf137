"""Labelled embeddings from a user's file, for the geometry report."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from simkernels.files import columns, names
from simkernels.files.arrays import (
    Array,
    Arrays,
    describe,
    holds_arrays,
    is_matrix,
    is_numeric,
    is_vector,
    label_candidates,
    pick,
    read_arrays,
)
from simkernels.files.columns import Choices, Roles
from simkernels.files.source import listed, naming
from simkernels.files.tables import Table, read_table


@dataclass(frozen=True)
class Labelled:
    embeddings: Array
    labels: Array
    origin: str  # which columns or variables were taken, for the user to check


@dataclass(frozen=True)
class _Labels:
    values: Array
    origin: str
    ids: Array | None = None


def read_embeddings(
    path: Path, labels_path: Path | None, variable: str | None, choices: Choices
) -> Labelled:
    labels = None
    if labels_path:
        labels = _read_label_file(labels_path, choices.label_column)
        choices = replace(choices, label_column=None)
    if holds_arrays(path):
        arrays = read_arrays(path)
        with naming(path):
            return _from_arrays(arrays, labels, variable, choices)
    table = read_table(path, choices.titles())
    with naming(path):
        if variable:
            raise ValueError("--variable is for files of arrays, but this is a table.")
        return _from_table(table, labels, choices)


def _read_label_file(path: Path, title: str | None) -> _Labels:
    if holds_arrays(path):
        arrays = read_arrays(path)
        with naming(path):
            title = title or (next(iter(arrays)) if len(arrays) == 1 else None)
            return replace(_label_array(arrays, title), origin=str(path))
    choices = Choices(label_column=title, as_options=True)
    table = read_table(path, choices.titles())
    with naming(path):
        roles = _labelled_roles(table, choices)
        assert roles.label is not None
        ids = columns.read_ids(table, roles.id)
        return _Labels(columns.read_labels(table, roles.label), str(path), ids)


def _label_array(arrays: Arrays, name: str | None) -> _Labels:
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
    return _Labels(labels.ravel() if is_vector(labels) else labels, repr(name))


def _from_arrays(
    arrays: Arrays, labels: _Labels | None, name: str | None, choices: Choices
) -> Labelled:
    if choices.ignore_columns or choices.feature_columns:
        raise ValueError("--ignore-column and --feature-column are for tables, not for arrays.")
    labels = labels or _label_array(arrays, choices.label_column)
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
    return Labelled(arrays[name], labels.values, f"Embeddings: {name!r}. Labels: {labels.origin}.")


def _from_table(table: Table, labels: _Labels | None, choices: Choices) -> Labelled:
    if labels is None:
        roles = _labelled_roles(table, choices)
        assert roles.label is not None
        labels = _Labels(
            columns.read_labels(table, roles.label), f"column {table.title(roles.label)!r}"
        )
    else:
        columns.check_titles([table], choices)
        roles = columns.assign_roles(table, choices)
        labels = replace(labels, values=_in_order_of(table, roles, labels))
    roles = replace(roles, rest=[column for column in roles.rest if not table.is_text(column)])
    values = columns.read_features(table, roles, choices, labels.values)
    if np.isnan(values).any():
        position, place = np.argwhere(np.isnan(values))[0]
        raise ValueError(f"{table.cell(position, roles.rest[place])} has no value.")
    origin = f"Embeddings: {listed(map(table.title, roles.rest), 4)}. Labels: {labels.origin}."
    if unused := sorted(set(table.columns) - {roles.label, *roles.rest}):
        origin += f" Not used: {listed(table.name(c) or f'column {c + 1}' for c in unused)}."
    return Labelled(values, labels.values, origin)


def _labelled_roles(table: Table, choices: Choices) -> Roles:
    """Where no name marks the labels, they are the only column, or the only words that repeat."""
    columns.check_titles([table], choices)
    roles = columns.assign_roles(table, choices)
    if roles.label is not None:
        return roles
    found = [
        c for c in roles.rest if table.is_text(c) and table.frame[c].dropna().duplicated().any()
    ]
    found = roles.rest if len(roles.rest) == 1 else found
    if len(found) != 1 or names.means_bookkeeping(table.name(found[0])):
        raise ValueError(
            "it is not clear which column holds the labels. Name it with --label-column, or give "
            f"their file with --labels. {table.describe()}"
        )
    return replace(roles, label=found[0], rest=[c for c in roles.rest if c != found[0]])


def _in_order_of(table: Table, roles: Roles, labels: _Labels) -> Array:
    ids = None if labels.ids is None else columns.read_ids(table, roles.id)
    if ids is None:
        if len(labels.values) != len(table):
            raise ValueError(
                f"it has {len(table)} rows, but {labels.origin} has {len(labels.values)} labels."
            )
        return labels.values
    places = pd.Index(labels.ids).get_indexer(ids)
    if (places < 0).any():
        position = int(places.argmin())
        raise ValueError(
            f"the id {str(ids[position])!r} in row {table.row_number(position)} has no label in "
            f"{labels.origin}."
        )
    values: Array = labels.values[places]
    return values
