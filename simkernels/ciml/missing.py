"""Views that some samples lack."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from simkernels.files.arrays import Array, Matrix


def nan_rows(view: Matrix) -> Array:
    """[n]: the rows that hold a NaN. A missing sparse row need store only one."""
    if not sparse.issparse(view):
        return np.asarray(np.isnan(view).any(axis=1))
    return _any_by_row(view, np.isnan(view.data))


def zero_rows(view: Matrix) -> Array:
    return np.asarray((view != 0).sum(axis=1) == 0)


def presence(views: Sequence[Matrix]) -> Array:
    """[V, n]: which views each sample has."""
    return _presence([torch.from_numpy(_holes(view)) for view in views]).numpy()


def stand_ins(present: Tensor) -> Tensor:
    """[n]: each row's own index if it has the view, and otherwise that of a row that does.

    The model gives a stand-in row no weight. Unlike a row of zeros, it leaves the statistics of
    batch norm as they are, in the user's own encoders too.
    """
    own, donors = torch.arange(len(present), device=present.device), present.nonzero().squeeze(1)
    if not len(donors):
        return own
    return own.where(present, donors[((~present).cumsum(dim=0) - 1) % len(donors)])


def fill_missing(views: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """The views with each all-NaN row replaced by a stand-in, and present [V, B]."""
    if any(view.is_sparse for view in views):
        raise ValueError("With a sparse view, pass present, a bool [V, B].")
    present = _presence([view.isnan().reshape(len(view), -1) for view in views])
    filled = [
        view if has.all() else view[stand_ins(has)] if has.any() else torch.zeros_like(view)
        for view, has in zip(views, present, strict=True)
    ]
    return filled, present


def _holes(view: Matrix) -> Array:
    """A missing row is all True, and a partly empty one partly so."""
    if not sparse.issparse(view):
        return np.asarray(np.isnan(view))
    marked, has_number = nan_rows(view), _any_by_row(view, np.abs(view.data) > 0)
    return np.column_stack([marked, marked & ~has_number])


def _any_by_row(view: Matrix, by_entry: Array) -> Array:
    return np.asarray(np.diff(np.append(0, by_entry.cumsum())[view.indptr]) > 0)


def _presence(holes_by_view: list[Tensor]) -> Tensor:
    present = ~torch.stack([holes.all(dim=1) for holes in holes_by_view])
    for number, (holes, has) in enumerate(zip(holes_by_view, present, strict=True), start=1):
        _refuse(
            holes.any(dim=1) & has,
            f"has NaN in only some columns of view {number}. Fill them in, or make all of that "
            "view's row NaN to mark it as missing.",
        )
    _refuse(~present.any(dim=0), "is NaN in every view. A sample needs at least one view.")
    return present


def _refuse(faulty: Tensor, problem: str) -> None:
    if faulty.any():
        raise ValueError(f"The sample at index {int(faulty.nonzero()[0])} {problem}")
