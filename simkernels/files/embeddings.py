"""Embeddings from a user's file, with their labels and ids, for `report` and `select`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from simkernels.files import columns, label_files, matrices, names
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
from simkernels.files.join import Rows, key_columns, share_ids
from simkernels.files.source import listed, naming
from simkernels.files.tables import Table, read_table


@dataclass(frozen=True)
class Embeddings:
    embeddings: Array  # [n, d] in the file's own type, and perhaps a read-only map of the file
    labels: Array | None  # [n]
    origin: str  # which columns or variables were taken, for the user to check
    #: Reads the ids, and so refuses bad ones only where they matter.
    rows: Callable[[], Rows]
    variable: str = ""  # of an array
    features: Sequence[str] = ()  # the names in a table's header
    unused: Sequence[str] = ()
    #: The short columns of text that are neither the ids nor the labels, each [n], by name.
    texts: Mapping[str, Array] = field(default_factory=dict)

    @property
    def ids(self) -> Array | None:
        """[n] text, as it went in."""
        return self.rows().ids

    @property
    def id_title(self) -> str:
        return self.rows().id_title


def read_embeddings(
    path: Path,
    labels_path: Path | None,
    variable: str | None,
    choices: Choices,
    needs_labels: bool = True,
) -> Embeddings:
    """Labels that are not needed may be absent or incomplete. They are still no feature."""
    is_table = labels_path and not holds_arrays(labels_path)
    source = read_table(labels_path, choices.titles()) if labels_path and is_table else labels_path
    if holds_arrays(path):
        return _from_arrays(path, source, variable, choices, needs_labels)
    if variable:
        raise ValueError(f"{path}: --variable is for files of arrays, but this is a table.")
    return _from_table(read_table(path, choices.titles()), source, choices, needs_labels)


def _excusing(is_optional: bool) -> AbstractContextManager[None]:
    return suppress(ValueError) if is_optional else nullcontext()


def _from_arrays(
    path: Path, source: Table | Path | None, name: str | None, choices: Choices, needs_labels: bool
) -> Embeddings:
    arrays = read_arrays(path)
    labels, origin = None, "none"
    with naming(path):
        if source is None:
            with _excusing(not (needs_labels or choices.label_column)):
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
    fitting = labels if labels is not None and labels.shape == z.shape[:1] else None
    if z.ndim == 2 and (fitting is not None or not needs_labels):
        with naming(path):
            z = matrices.features(name, z, fitting, choices, lacks_label=fitting is None)
    with_ids = partial(label_files.array_rows, path, arrays, len(np.atleast_1d(z)), choices)
    return Embeddings(z, labels, f"Embeddings: {name!r}. Labels: {origin}.", with_ids, name)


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


def _from_table(
    table: Table, source: Table | Path | None, choices: Choices, needs_labels: bool
) -> Embeddings:
    own = choices if source is None else replace(choices, label_column=None)
    tables: Sequence[Table] = [table, source] if isinstance(source, Table) else [table]
    with naming(table.path):
        columns.check_titles(tables, own)
    roles = _roles(table, own)
    labels, origin = None, "none"
    if source is None:
        with naming(table.path), _excusing(not needs_labels):
            labelled, column = label_files.with_label(table, roles)
            if needs_labels or labelled.rest:
                roles, labels = labelled, columns.read_labels(table, column)
                origin = f"column {table.title(column)!r}"
    elif isinstance(source, Table):
        roles, theirs = share_ids(tables, [roles, _roles(source, choices)], choices)
        roles = label_files.with_their_ids(table, roles, source, theirs, choices)
        rows = Rows.of(table, roles)
        labels, origin = label_files.from_table(rows, source, theirs, choices)
    else:
        labels, origin = label_files.from_arrays(Rows.of(table, roles), source, choices)
    with_ids = partial(_with_typed_ids, table, roles, choices)
    roles = replace(roles, rest=[column for column in roles.rest if not table.is_text(column)])
    with naming(table.path):
        values = columns.read_features(table, roles, choices, labels)
        check_filled(table, roles.rest, values)
    origin = f"Embeddings: {listed(map(table.title, roles.rest), 4)}. Labels: {origin}."
    others = sorted(set(table.columns) - set(roles.rest))
    if unused := [column for column in others if labels is None or column != roles.label]:
        origin += f" Not used: {listed(table.name(c) or f'column {c + 1}' for c in unused)}."
    features = [table.name(column) for column in roles.rest if table.layout.header]
    texts = {table.title(c): table.text(c) for c in unused if c != roles.id and table.is_text(c)}
    unused_names = list(map(table.name, others))
    return Embeddings(values, labels, origin, with_ids, "", features, unused_names, texts)


def check_filled(table: Table, taken: Sequence[int], values: Array) -> None:
    if np.isnan(values).any():
        position, place = np.argwhere(np.isnan(values))[0]
        raise ValueError(f"{table.cell(position, taken[place])} has no value.")


def _with_typed_ids(table: Table, roles: Roles, choices: Choices) -> Rows:
    """With no accents recomposed, which would make a file's name another's."""
    if roles.id is None:
        named = [c for c in roles.rest if names.ends_in_id(table.name(c))]
        found = key_columns(table, replace(roles, rest=named), choices)
        roles = roles.with_id(found[0]) if found else roles
    rows = Rows.of(table, roles)
    return rows if roles.id is None else replace(rows, ids=table.text(roles.id, normalized=False))


def _roles(table: Table, choices: Choices) -> Roles:
    with naming(table.path):
        columns.check_titles([table], Choices(label_column=choices.label_column))
        # The report seldom has a use for the id, and says which it matched on.
        return columns.assign_roles(table, choices, any_id=True)
