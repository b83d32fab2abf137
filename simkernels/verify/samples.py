"""A few hundred rows of a call's arguments, as arguments of the same call."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from simkernels.batch import Integers, Labels, group, sample_labels

ROWS = 300  # more than two blocks of any kernel, and a ragged last one


def labelled_rows(z: Tensor, labels: Labels | None) -> tuple[Tensor, Integers | None]:
    """Taken class by class, since rows picked at random from many classes would have no pairs."""
    count = max(2, ROWS // z.shape[1]) if z.dim() == 3 else ROWS
    ids = sample_labels(z.shape, labels)
    order, groups = group(ids)
    ranks = np.arange(len(order)) - groups.offsets[groups.classes()]
    per_class = max(1, count // max(1, min(len(groups), 8)))
    chosen = np.sort(order[ranks < per_class][:count])
    return z[torch.from_numpy(chosen)], None if labels is None else ids[chosen]


def sets_of_rows(
    sets: Sequence[Tensor], labels: Sequence[Labels | None], ids: Callable[[], list[Integers]]
) -> list[Tensor | Integers | None]:
    """The sets, and then their labels. `ids` gives class numbers that several sets share."""
    known = ids() if len(sets) > 1 else labels
    rows, numbers = zip(*map(labelled_rows, sets, known), strict=True)
    return [*rows, *numbers]


def leading_rows(*sides: Tensor) -> list[Tensor]:
    return [side[:ROWS] for side in sides]


def leading_blocks(stack: Tensor) -> tuple[Tensor]:
    """Of [B, n, n]. The corner of a positive definite matrix is positive definite."""
    return (stack[: max(1, ROWS // max(1, stack.shape[1])), :ROWS, :ROWS],)
