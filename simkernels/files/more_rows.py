"""Further rows with the features of some embeddings, such as a query.

The first file has settled which columns are features. These rows may be too few to judge by.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from simkernels.files import matrices, names
from simkernels.files.arrays import Array, Arrays, describe, holds_arrays, is_numeric, read_arrays
from simkernels.files.columns import Choices, assign_roles
from simkernels.files.embeddings import Embeddings, check_filled
from simkernels.files.source import listed, naming
from simkernels.files.tables import Table, read_table


def read_more_rows(path: Path, like: Embeddings, choices: Choices) -> Array:
    """[M, d]. Columns are matched by name if both files have names, and otherwise by position."""
    width = like.embeddings.shape[1]
    content = read_arrays(path) if holds_arrays(path) else read_table(path, like.features)
    with naming(path):
        if isinstance(content, Table):
            taken = _feature_columns(content, like, choices)
            rows = content.numbers(taken)
            check_filled(content, taken, rows)
        else:
            rows = _matrix(content, like, choices)
        if rows.shape[1] != width:
            raise ValueError(
                f"its rows have {rows.shape[1]} features, but the rows to pick from have {width}. "
                "Save the same features in both files."
            )
    return rows


def _matrix(arrays: Arrays, like: Embeddings, choices: Choices) -> Array:
    width = like.embeddings.shape[1]
    found = {name: a for name, a in arrays.items() if is_numeric(a) and a.ndim in (1, 2)}
    fitting = [name for name, array in found.items() if array.shape[-1] == width]
    tables = [name for name, array in found.items() if array.ndim == 2]
    for candidates in ({like.variable} & found.keys(), tables, fitting, found):
        if len(candidates) == 1:
            (name,) = candidates
            break
    else:
        raise ValueError(
            f"it is not clear which array holds the rows. Save them alone, as [rows, {width}]. "
            f"{describe(arrays)}"
        )
    rows = np.atleast_2d(found[name])
    ignored = matrices.places(choices.ignore_columns, like.variable, rows.shape[1])
    return np.delete(rows, list(ignored), 1) if rows.shape[1] == width + len(ignored) else rows


def _feature_columns(table: Table, like: Embeddings, choices: Choices) -> list[int]:
    numeric = [column for column in table.columns if not table.is_text(column)]
    if not table.layout.header and len(numeric) == like.embeddings.shape[1]:
        return numeric
    labels = [table.name(c) for c in table.columns if names.means_label(table.name(c))]
    ignored = [*choices.ignore_columns, *filter(None, like.unused), *labels]
    rest = assign_roles(table, replace(choices, ignore_columns=ignored), any_id=True).rest
    own = [column for column in rest if column in numeric]
    if not (like.features and table.layout.header):
        return own
    if [table.name(column) for column in own] == like.features:
        return own  # even if names repeat
    found = [table.find(name) for name in like.features]
    lacking = [name for name, column in zip(like.features, found, strict=True) if column is None]
    if lacking:
        raise ValueError(
            f"it lacks {listed(map(repr, lacking), 4)}, which the rows to pick from have. Name "
            f"the features alike in both files. {table.describe()}"
        )
    if extra := [table.title(column) for column in own if column not in found]:
        raise ValueError(
            f"it has numbers in {listed(map(repr, extra), 4)}, which the rows to pick from lack. "
            "Save the same features in both files."
        )
    return [column for column in found if column is not None]
