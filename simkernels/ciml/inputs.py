"""The forms that views come in, and lining them up with the views seen in `fit`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from sklearn.utils import check_array

from simkernels.ciml import checks
from simkernels.ciml.loading import Views
from simkernels.files.arrays import Matrix, blanked
from simkernels.files.names import key
from simkernels.files.source import listed, naming

# A longer list whose entries so far are all flat is taken for rows, without a look at the rest.
_MOST_VIEWS = 64

ARRAY_RULES: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": [np.float64, np.float32],
    "ensure_all_finite": "allow-nan",
}


@dataclass(frozen=True)
class Layout:
    """What is known of one view, besides its values."""

    size: int
    name: str | None = None
    columns: list[str] | None = None

    def __str__(self) -> str:
        columns = f": {listed(self.columns, 4)}" if self.columns else ""
        return f"{self.name or 'a view'} ({self.size} columns{columns})"

    def could_be(self, other: Layout) -> bool:
        if self.columns is None or other.columns is None:
            return self.size == other.size
        if len(set(self.columns)) < self.size:  # a repeated name says nothing of the order
            return self.columns == other.columns
        return sorted(self.columns) == sorted(other.columns)


class UnmatchedViews(ValueError):
    """The views given are not, for certain, those that the model was fitted on."""

    def __init__(self, given: list[Layout], fitted: list[Layout]) -> None:
        super().__init__(given, fitted)
        self.given, self.fitted = given, fitted
        #: Whether they may be the right views, with nothing to tell their order.
        self.ambiguous = len(given) == len(fitted) and all(
            any(own.could_be(other) for other in given) for own in fitted
        )

    def __str__(self) -> str:
        text = (
            f"The views cannot be matched: the model was fitted on {listed(map(str, self.fitted))}"
            f", but got {listed(map(str, self.given))}."
        )
        if self.ambiguous:
            return f"{text} Give each view the name, or the place, that it had then."
        known, found = _columns(self.fitted), _columns(self.given)
        for kind, names in [("Missing", known - found), ("Unknown", found - known)]:
            if known and found and names:
                text += f" {kind} columns: {listed(sorted(names))}."
        return text


def is_joined(data: Any) -> bool:
    """Whether `data` is one table of rows, and not a list of views."""
    if isinstance(data, list | tuple) and data:
        return not any(entry is None or np.ndim(entry) > 1 for entry in data[:_MOST_VIEWS])
    return not isinstance(data, Views)


def titles(table: Any) -> list[str] | None:
    """The names of a data frame's columns, unless they are mere numbers."""
    columns = list(getattr(table, "columns", []))
    return list(map(str, columns)) if any(isinstance(name, str) for name in columns) else None


def split(
    joined: Any, sizes: Sequence[int] | None, columns: list[str] | None
) -> tuple[list[Matrix], list[Layout]]:
    """The views of one checked table."""
    if sizes is None:
        raise ValueError(
            "X is one array, so its views are unknown. Pass a list of [n, d_i] arrays, or set "
            "view_sizes to the number of columns of each view."
        )
    sizes = checks.view_sizes(sizes)
    if sum(sizes) != joined.shape[1]:
        raise ValueError(
            f"X has {joined.shape[1]} feature(s), but the views' sizes {list(sizes)} add up to "
            f"{sum(sizes)}."
        )
    spans = [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    layouts = [Layout(span.stop - span.start, None, columns and columns[span]) for span in spans]
    return [_as_matrix(joined[:, span]) for span in spans], layouts


def separate(data: Any, sizes: Sequence[int] | None) -> tuple[list[Matrix], list[Layout]]:
    """The views of a `Views`, or of a list of arrays, tensors or data frames.

    Where `sizes` are known, None in the list stands for a view that every sample lacks.
    """
    views, layouts = [], []
    if not isinstance(data, Views):
        _check_row_order([view for view in data if isinstance(view, pd.DataFrame)])
        if sizes is not None and len(sizes) == len(data):
            rows = max((np.shape(view)[0] for view in data if np.ndim(view)), default=0)
            pairs = zip(data, sizes, strict=True)
            data = [_absent(rows, size) if view is None else view for view, size in pairs]
    for index, view in enumerate(data.views if isinstance(data, Views) else data):
        if isinstance(data, Views):
            name, columns = data.view_names[index], data.feature_names[index]
        else:
            name, columns = None, titles(view)
        if isinstance(view, torch.Tensor):
            view = view.detach().cpu().double().numpy()
        if np.ma.isMaskedArray(view):
            view = np.ma.filled(view.astype(np.float64), np.nan)
        with naming(f"view {index + 1}"):
            views.append(_as_matrix(check_array(view, **ARRAY_RULES)))
        layouts.append(Layout(views[-1].shape[1], name, columns))
    checks.view_sizes(layout.size for layout in layouts)
    if len({view.shape[0] for view in views}) > 1:
        shapes = listed(str(list(view.shape)) for view in views)
        raise ValueError(f"Each view must have one row for each sample, but they are {shapes}.")
    return views, layouts


def _absent(rows: int, size: int) -> Matrix:
    return blanked(scipy.sparse.csr_array((rows, size)), np.ones(rows, bool))


def _check_row_order(frames: list[pd.DataFrame]) -> None:
    for frame in frames[1:]:
        first, other = frames[0].index, frame.index
        if not first.equals(other) and set(first) == set(other):
            raise ValueError(
                "The data frames hold the same rows in different orders, by their indexes. Put "
                "them in the order of the labels, with frame.loc[labels.index]."
            )


def _as_matrix(view: Any) -> Matrix:
    return scipy.sparse.csr_array(view) if scipy.sparse.issparse(view) else view


def row_index(data: Any) -> Any:
    """The index of the first data frame in a list of views, or None."""
    views = data if isinstance(data, list | tuple) else ()
    return next((view.index for view in views if isinstance(view, pd.DataFrame)), None)


def line_up(views: list[Matrix], given: list[Layout], fitted: list[Layout]) -> list[Matrix]:
    """`views` and their columns in the order of `fit`: by name if both have names."""
    known = _columns(fitted)
    spelt = {key(column): column for column in known}  # A header may come in another letter case.

    def respelt(columns: list[str] | None) -> list[str] | None:
        return columns and [c if c in known else spelt.get(key(c), c) for c in columns]

    given = [replace(layout, columns=respelt(layout.columns)) for layout in given]
    order = _order(given, fitted) if len(given) == len(fitted) else None
    if order is None:
        raise UnmatchedViews(given, fitted)
    lined_up = []
    for own, index in zip(fitted, order, strict=True):
        view, columns = views[index], given[index].columns
        if own.columns and columns and own.columns != columns:
            places = {name: place for place, name in enumerate(columns)}
            view = view[:, [places[name] for name in own.columns]]
        lined_up.append(view)
    return lined_up


def _columns(layouts: list[Layout]) -> set[str]:
    return {column for layout in layouts for column in layout.columns or ()}


def _order(given: list[Layout], fitted: list[Layout]) -> list[int] | None:
    """For each fitted view, its place among those given. None unless that is certain."""
    named = all(layout.name for layout in given + fitted)
    order = []
    for place, own in enumerate(fitted):
        matches = [index for index, other in enumerate(given) if own.could_be(other)]
        if named:
            # A view that bears the name of one of the model's can be no other.
            others = {layout.name for layout in fitted} - {own.name}
            same = [index for index in matches if given[index].name == own.name]
            matches = same or [index for index in matches if given[index].name not in others]
        elif len(matches) > 1 or not (own.columns and _columns(given)):
            matches = [place] if place in matches else []
        if len(matches) != 1:
            return None
        order += matches
    return order if len(set(order)) == len(order) else None
