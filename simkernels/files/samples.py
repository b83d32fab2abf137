"""What the user says of the files, and what they hold once their roles are settled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from simkernels.files.arrays import Array, Matrix
from simkernels.files.source import Refusal

#: What a file is read for. Embeddings are one view, beside which anything else is left out.
type Purpose = Literal["views", "embeddings", "labels"]


@dataclass(frozen=True)
class Choices:
    """The arguments of `load_views`."""

    id_column: str | None = None
    label_column: str | None = None
    ignore_columns: Sequence[str] = ()
    feature_columns: Sequence[str] = ()
    views: Sequence[str] = ()
    labels: str | Literal[False] | None = None
    mask: str | Literal[False] | None = None
    samples_in: str | None = None

    @property
    def label(self) -> str | None:
        return self.labels or self.label_column

    def titles(self) -> list[str]:
        given = [self.id_column, self.label, *self.ignore_columns, *self.feature_columns]
        return [title for title in given if title is not None]


class View(NamedTuple):
    path: Path
    name: str
    values: Matrix  # [n, d]
    titles: list[str]  # what a user would call each column
    is_titled: bool = False  # whether a header gave the titles
    dropped: Sequence[int] = ()  # the places of an array's ignored columns


def array_view(path: Path, name: str, values: Matrix, choices: Choices) -> View:
    """Its columns have no names, so a user calls the third of `X` `X:3`."""
    titles = np.array([f"{name}:{place + 1}" for place in range(values.shape[-1])])
    ignored = {title for title in choices.ignore_columns if title.startswith(f"{name}:")}
    if not ignored < set(titles):
        raise Refusal(f"{name} has {len(titles)} columns.", "Name others with {ignore_columns}.")
    kept = ~np.isin(titles, list(ignored))
    values = values[..., np.flatnonzero(kept)] if ignored else values
    return View(path, name, values, titles[kept].tolist(), False, np.flatnonzero(~kept).tolist())


@dataclass(eq=False)
class Samples:
    """Those of one file, or of several that are joined."""

    path: Path
    rows: Array  # each one's number in the file
    span: range  # the numbers of all the rows, empty ones included
    views: list[View]
    labels: Array | None = None
    label_title: str = ""
    ids: Array | None = None
    id_title: str = ""
    unused: Sequence[str] = ()
    texts: Mapping[str, Array] = field(default_factory=dict)  # among the unused

    def row(self, position: int) -> str:
        id_ = "" if self.ids is None else f" (id {str(self.ids[position])!r})"
        return f"row {self.rows[position]} of {self.path}{id_}"
