"""Which rows are equal or nearly so."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from simkernels.analysis.report.inputs import LabelledRows
from simkernels.analysis.report.search import Neighbours, Search
from simkernels.batch import Integers

NEARLY_EQUAL = 0.25  # of the typical spread, at most
_CLUMP = 0.1  # of the typical spread. Many rows that are farther apart are a mode of their class.
_CHANCE_PAIRS = 0.01  # how many duplicates a whole set of distinct rows may be expected to show
_COARSE_ROWS, _COARSE_NEIGHBOURS = 512, 16
_BULK = 0.25  # of a class. A larger group is what the class looks like, not a repeated row.


class Copies(NamedTuple):
    numbers: Integers  # [n]: the same for samples that a chain of short steps joins
    distance: float  # the longest such step, in the unit of the user's rows

    def originals(self, rows: LabelledRows) -> Integers:
        """[n]: the place that stands for each, so that a row repeated with its label counts once.

        Where the labels of a group differ, their numbers are evidence, and every row stays.
        """
        classes, places = rows.classes.numpy(), np.arange(len(rows))
        _, firsts, groups, sizes = np.unique(
            self.numbers, return_index=True, return_inverse=True, return_counts=True
        )
        is_mixed = np.bincount(groups, classes != classes[firsts[groups]]) > 0
        stays = is_mixed | (sizes > _BULK * rows.groups.counts[classes[firsts]])
        # A sample's views have consecutive places.
        return np.where(stays[groups], places, firsts[groups] + places % rows.views)


def find_copies(search: Search, neighbours: Neighbours, spread: float) -> Copies:
    rows, spread = search.rows, spread / search.unit
    radius = _nearer_than_chance(neighbours.distances, len(rows), len(rows), rows.width)
    radius = min(radius, NEARLY_EQUAL * spread)
    # Where most rows have dozens of near copies, the neighbours show only the noise among those.
    # A thin sample still shows how far apart the distinct rows lie.
    usual = math.sqrt(neighbours.distances[:, (search.count - 1) // 2].median())
    if usual < _CLUMP * spread and len(sample := search.sample(_COARSE_ROWS)) > _COARSE_NEIGHBOURS:
        distances = search.distances_among(sample)[:, 1 : 1 + _COARSE_NEIGHBOURS]
        coarse = _nearer_than_chance(
            distances, len(sample), 2 * len(rows) / search.count, rows.width
        )
        coarse = min(coarse, _CLUMP * spread)
        radius = max(radius, coarse) if usual < coarse else radius
    # Short rows, such as the word counts of short texts, are near each other without being alike.
    reaches = (NEARLY_EQUAL * search.lengths).clamp(radius / 8, radius)
    is_near = neighbours.distances <= reaches[:, None].square()
    samples = rows.samples.astype(np.int32)
    starts = np.repeat(samples, torch.count_nonzero(is_near, dim=1).numpy())
    ends = samples[neighbours.places.numpy()[is_near.numpy()]]
    links = coo_array((np.ones(len(ends), bool), (starts, ends)), shape=(len(rows.source),) * 2)
    numbers = connected_components(links, directed=False)[1].astype(np.int64)
    return Copies(numbers[samples], radius * search.unit * rows.unit)


def _nearer_than_chance(distances: Tensor, searched: int, distinct: float, width: int) -> float:
    """A distance within which so many distinct rows seldom fall. In few dimensions it is tiny.

    `distances` [R, k] are squared, to the nearest of `searched` rows. The number of rows within r
    of a row grows as r^m, and two of its neighbours give m.
    """
    count = distances.shape[1]
    inner, outer = (distances[:, rank].double() for rank in ((count - 1) // 2, -1))
    inner, outer = inner[inner > 0], outer[inner > 0]
    if not len(inner):
        return 0.0
    inverse_dimension = max(math.log2((outer / inner).median()) / 2, 1 / width)
    pairs = distinct**2 * count / searched
    return float(outer.median().sqrt() * (_CHANCE_PAIRS / pairs) ** inverse_dimension)
