"""Multi-view data from the files that users have."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from scipy import sparse

from simkernels.ciml.loading.reading import Reading
from simkernels.files.arrays import Array, Matrix, is_numeric, is_whole
from simkernels.files.doubts import check_features, check_values
from simkernels.files.formats import describe, plain_name, read_files
from simkernels.files.join import check_ids, join
from simkernels.files.roles import settle
from simkernels.files.samples import View
from simkernels.files.source import Refusal
from simkernels.files.tables import Table

__all__ = ["Views", "load_views"]

type File = str | os.PathLike[str]


@dataclass(frozen=True, eq=False, repr=False)
class Views:
    views: list[Matrix]  # each [n, d_i] float64; a sample that lacks the view has NaN in its row
    labels: Array | None  # [n], integers or text
    ids: Array | None  # [n] text
    view_names: list[str]
    feature_names: list[list[str] | None]
    reading: Reading = field(default_factory=Reading)

    @property
    def view_sizes(self) -> list[int]:
        return [view.shape[1] for view in self.views]

    def __repr__(self) -> str:
        sizes = dict(zip(self.view_names, self.view_sizes, strict=True))
        classes = "no labels" if self.labels is None else f"{len(np.unique(self.labels))} classes"
        return f"Views({self.views[0].shape[0]} samples, {classes}, widths {sizes})"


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
    """Read one file that holds the views, or one file for each view.

    Most files need no other argument. One that could be read in two ways raises a ValueError that
    names the argument which settles it. docs/files.md describes them all.
    """
    columns = id_column, label_column, _listed(ignore_columns), _listed(feature_columns)
    return read(source, Reading(*columns, _listed(views), labels, mask, samples_in))


def read(source: File | Sequence[File], given: Reading, earlier: Reading | None = None) -> Views:
    """`earlier` is that of a fitted model, which needs no labels and has settled its features."""
    if given.samples_in not in (None, "rows", "columns"):
        raise Refusal(f"samples_in is {given.samples_in!r}.", "Pass {rows} or {columns}.")
    contents = read_files(_paths(source), [*given.titles(), *(earlier or given).titles()])
    reading = given.following(earlier, contents.values()) if earlier else given
    # A file of one view has nothing else to show which way it lies.
    choices = replace(
        reading, samples_in=reading.samples_in or ("rows" if len(contents) > 1 else None)
    )
    for content in contents.values():
        if earlier and isinstance(content, Table):
            earlier.widen(content)
    files = settle(contents, dict.fromkeys(contents, "views"), choices, needs_labels=not earlier)
    widths: dict[str, int] = {}
    for file in files:
        content = contents[file.path]
        if not file.views and (file.labels is None or not any(other.views for other in files)):
            advice = "Name the views with {views}, or for one sample's arrays, pass {rows}."
            raise Refusal(f"{file.path}: it has no features.", advice, describe(content))
        if file.labels is not None and is_numeric(file.labels) and not is_whole(file.labels):
            cause = f"{file.path}: {file.label_title} does not hold one class for each sample."
            raise Refusal(cause, "Name the labels with {labels}, or pass {no_labels}.")
        for view in file.views:
            check_values(file, view, may_be_absent=True)
        if isinstance(content, Table) and file.ids is not None:
            check_ids(file)
        if isinstance(content, Table) and not content.has_header:
            widths[plain_name(file.path).stem] = len(content.columns)
        else:
            widths |= {
                v.name: len(v.titles) + len(v.dropped) for v in file.views if not v.is_titled
            }
    data, _ = join(files, choices)
    for view in () if earlier else data.views:
        check_features(view, data.labels, choices)
    labels = data.labels
    return Views(
        [_as_float64(view.values) for view in data.views],
        labels.astype(np.int64) if labels is not None and is_numeric(labels) else labels,
        None if data.ids is None else data.ids.astype(str),
        _distinct_names(data.views),
        [view.titles if view.is_titled else None for view in data.views],
        replace(reading, widths=widths),
    )


def _as_float64(values: Matrix) -> Matrix:
    if sparse.issparse(values):
        return sparse.csr_array(values, dtype=np.float64)
    return np.array(values, np.float64, order="C")


def _distinct_names(views: list[View]) -> list[str]:
    forms = [(v.name, plain_name(v.path).stem, str(v.path), f"{v.path}/{v.name}") for v in views]
    ways = list(zip(*forms, strict=True))
    return list(next((names for names in ways if len(set(names)) == len(views)), ways[0]))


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
