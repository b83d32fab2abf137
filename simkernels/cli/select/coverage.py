"""How near the picks lie to the rows, as more are taken. It is the same for every set function."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simkernels.batch import Floats, Integers
from simkernels.files.arrays import Array
from simkernels.functions.gains import pieces
from simkernels.ops import pairwise_distances

_POINTS = 50  # enough for a smooth curve, if they are closer where it is steep


class Coverage(NamedTuple):
    """1 - (mean squared distance to the nearest pick) / (that between two rows)."""

    counts: Integers  # the values of k
    picked: Floats
    random: Floats


def usual_distance(rows: Array) -> float:
    """The root of the mean squared distance between two rows."""
    mean = rows.mean(0, dtype=np.float64)
    scatter = sum(np.square(rows[piece] - mean).sum() for piece in pieces(len(rows)))
    return float(np.sqrt(2 * scatter / len(rows)))


def coverage(
    rows: Array, picks: Integers, covered: Array, given: Array | None, distance: float, seed: int
) -> Coverage:
    """Of the rows `covered`, by the given rows with the first k picks, or with k random rows."""
    counts = np.unique(np.square(np.linspace(1, len(picks) ** 0.5, _POINTS)).round()).astype(int)
    random = np.random.default_rng(seed).choice(len(rows), len(picks), replace=False)
    mean = rows.mean(0, dtype=np.float64)

    def scaled(part: Array) -> Tensor:
        return torch.from_numpy((part - mean) / distance).float()

    steps = [
        [scaled(rows[step]) for step in np.split(order, counts[:-1])] for order in (picks, random)
    ]
    known = scaled(rows[:0] if given is None else given)
    sums = np.zeros((2, len(counts)))
    for piece in pieces(len(covered)):
        part = scaled(covered[piece])
        start = _nearer(torch.full((len(part),), torch.inf), part, known)
        for curve, additions in zip(sums, steps, strict=True):
            least = start
            for place, added in enumerate(additions):
                least = _nearer(least, part, added)
                curve[place] += least.double().sum().item()
    return Coverage(counts, *(1 - sums / len(covered)))


def _nearer(least: Tensor, rows: Tensor, added: Tensor) -> Tensor:
    """Each row's least squared distance, once these rows are added."""
    for piece in pieces(len(added)):
        least = least.minimum(pairwise_distances(added[piece], rows, squared=True).amin(0))
    return least
