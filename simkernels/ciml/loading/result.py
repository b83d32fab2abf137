"""What `load_views` returns, and what it promises of every view."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from simkernels.batch import Floats
from simkernels.ciml.loading.reading import Reading
from simkernels.files.arrays import Array


@dataclass(frozen=True, eq=False, repr=False)
class Views:
    views: list[Floats]  # each [n, d_i]; a sample that lacks the view has a row of NaN
    labels: Array | None  # [n], integers or text
    ids: NDArray[np.str_] | None  # [n]
    view_names: list[str]
    feature_names: list[list[str] | None]
    reading: Reading = field(default_factory=Reading)

    @property
    def view_sizes(self) -> list[int]:
        return [view.shape[1] for view in self.views]

    def __repr__(self) -> str:
        sizes = dict(zip(self.view_names, self.view_sizes, strict=True))
        classes = "no labels" if self.labels is None else f"{len(np.unique(self.labels))} classes"
        return f"Views({len(self.views[0])} samples, {classes}, widths {sizes})"


def check_whole_rows(view: Floats, place: Callable[[int, int], str]) -> None:
    """`place` words a row and a column, counted from 0, for the message."""
    finite = np.isfinite(view)
    partial = ~finite.all(axis=1) & ~np.isnan(view).all(axis=1)
    if partial.any():
        row = int(partial.argmax())
        raise ValueError(
            f"{place(row, int(finite[row].argmin()))} has no finite value, so the row is partly "
            "empty. Fill it in, or empty the whole row to mark the view as missing."
        )


def check_some_view(views: Sequence[Floats], sample: Callable[[int], str]) -> None:
    bare = np.all([np.isnan(view[:, 0]) for view in views], axis=0)
    if bare.any():
        raise ValueError(f"{sample(int(bare.argmax()))} has no values in any view. Remove it.")
