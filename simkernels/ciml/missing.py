"""Views that some samples lack."""

from collections.abc import Sequence

import torch
from torch import Tensor


def fill_missing(views: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """The views with each all-NaN row replaced by a real one, and present [V, B].

    The model gives a stand-in row no weight. Unlike a row of zeros, it leaves the statistics of
    batch norm as they are, in the user's own encoders too.
    """
    filled, masks = [], []
    for number, view in enumerate(views, start=1):
        holes = view.isnan().reshape(len(view), -1)
        absent = holes.all(dim=1)
        _refuse(
            holes.any(dim=1) & ~absent,
            f"has NaN in only some columns of view {number}. Fill them in, or make all of that "
            "view's row NaN to mark it as missing.",
        )
        donors = (~absent).nonzero().squeeze(1)
        if not len(donors):
            view = torch.zeros_like(view)
        elif len(donors) < len(view):
            turns = (absent.cumsum(dim=0) - 1) % len(donors)
            view = view[donors[turns].where(absent, torch.arange(len(view), device=view.device))]
        filled.append(view)
        masks.append(~absent)
    present = torch.stack(masks)
    _refuse(~present.any(dim=0), "is NaN in every view. A sample needs at least one view.")
    return filled, present


def _refuse(faulty: Tensor, problem: str) -> None:
    if faulty.any():
        raise ValueError(f"The sample at index {int(faulty.nonzero()[0])} {problem}")
