"""Multi-view data from the files that users have."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from simkernels.ciml.loading import from_arrays, from_tables
from simkernels.ciml.loading.reading import Reading
from simkernels.ciml.loading.result import Views
from simkernels.files.arrays import holds_arrays

__all__ = ["Views", "load_views"]

File: TypeAlias = str | os.PathLike[str]


def load_views(
    source: File | Sequence[File],
    *,
    id_column: str | None = None,
    label_column: str | None = None,
    ignore_columns: str | Sequence[str] = (),
    feature_columns: str | Sequence[str] = (),
    views: str | Sequence[str] = (),
    labels: str | Literal[False] | None = None,
    mask: str | Literal[False] | None = None,
    samples_in: Literal["rows", "columns"] | None = None,
) -> Views:
    """Read one .mat or .npz file, or one CSV file for each view.

    Most files need no other argument. One that could be read in two ways raises a ValueError that
    names the argument which settles it.

    For CSV files, `id_column` is the column to join them on and `label_column` holds the classes.
    `ignore_columns` are left out, and `feature_columns` are kept though they look like ids or
    labels. The labels may have a file of their own.

    For .mat and .npz files, `views` names the variables or the cell array that hold the views,
    `labels` the classes, and `mask` an [n, views] matrix with 1 where a view is present. False
    means that there is none. `samples_in` says which way the views lie. `ignore_columns` and
    `feature_columns` call the third feature of the view X "X:3".
    """
    columns = id_column, label_column, _listed(ignore_columns), _listed(feature_columns)
    return read(source, Reading(*columns, _listed(views), labels, mask, samples_in), Reading())


def read(source: File | Sequence[File], given: Reading, earlier: Reading) -> Views:
    """`earlier` supplies what is not given, if the files have the layout that it was used on."""
    paths = _paths(source)
    array_files = list(filter(holds_arrays, paths))
    if not array_files:
        if given.views or (given.labels, given.mask, given.samples_in) != (None, None, None):
            raise ValueError(
                "the arguments views=NAME, labels=NAME, mask=NAME and samples_in=SIDE are for .mat "
                "and .npz files. For CSV files, use id_column, label_column, ignore_columns and "
                "feature_columns."
            )
        return from_tables.load(paths, given, earlier)
    if len(paths) > 1:
        raise ValueError(
            f"{array_files[0]}: a file of arrays must hold all the views, and come alone. Only "
            "CSV files come one for each view."
        )
    if given.id_column is not None or given.label_column is not None:
        raise ValueError(
            f"{paths[0]}: id_column and label_column are for CSV files. Name this file's variables "
            "with views=NAME, labels=NAME and mask=NAME."
        )
    return from_arrays.load(paths[0], given, earlier)


def _paths(source: File | Sequence[File]) -> list[Path]:
    files = [source] if isinstance(source, str | os.PathLike) else list(source)
    paths = [Path(file).expanduser() for file in files]
    if not paths:
        raise ValueError("source must be a file or a list of files, but the list is empty.")
    resolved = [path.resolve() for path in paths]
    for path in paths:
        if resolved.count(path.resolve()) > 1:
            raise ValueError(f"{path}: this file is given twice.")
    return paths


def _listed(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
