"""Each row's nearest rows, from one tile of distances at a time.

Among many rows, the space is divided into cells, and a row looks only at those that lie in
its own cell or near it. Rows that are nearly equal are near the same cells, and so still meet.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simkernels.analysis.report.inputs import LabelledRows, in_pieces
from simkernels.batch import Floats, Integers, group
from simkernels.ops import pairwise_distances

NEIGHBOURS = 32
EXACT_ROWS = 2048
_LEADING_OUTLIERS = 100
_LEAST_CELL = 96  # rows, on average
_CELLS_OF_A_ROW = 5
_ROWS_OF_A_CENTRE = 16
_TILE, _LEAST_TILE_ROWS = 2**19, 256  # entries, and rows enough to repay packing the columns
_KEPT_ENTRIES = 2**25  # Each row is read several times, but a larger array gets no copy.
_RECHECKED = 256, 256, 512  # A further round is for when the last leaves other rows in the lead.


class Neighbours(NamedTuple):
    """Nearest first. Another view of a row's own sample is no neighbour."""

    places: Tensor  # [n, k] int32
    distances: Tensor  # [n, k] float32, squared

    def reduce_to(self, kept: Integers) -> "Neighbours":
        """The lists of these places, numbered anew, in which any other is last and infinitely far.

        They overwrite the old lists, which are among the report's largest arrays.
        """
        numbers = np.full(len(self.places), -1, np.int32)
        numbers[kept] = np.arange(len(kept))
        all_places, all_distances = self.places.numpy(), self.distances.numpy()
        for lists in in_pieces(kept):
            places, distances = numbers[all_places[lists]], all_distances[lists]
            distances[places < 0] = np.inf
            holed = np.flatnonzero(places.min(axis=1) < 0)
            order = holed[:, None], distances[holed].argsort(axis=1, kind="stable")
            places[holed], distances[holed] = places[order].clip(0), distances[order]
            all_places[numbers[lists]], all_distances[numbers[lists]] = places, distances
        return Neighbours(self.places[: len(kept)], self.distances[: len(kept)])


class Search:
    def __init__(self, rows: LabelledRows) -> None:
        self.rows = rows
        # By medians, so that one corrupt row leaves the others their digits in float32.
        some = rows.take(np.arange(0, len(rows), -(-len(rows) // 256)))
        self.centre = some.median(dim=0).values
        reaches = (some - self.centre).abs().amax(dim=1)
        self.unit = 2.0 ** math.frexp(reaches[reaches > 0].median())[1]
        self.count = min(NEIGHBOURS, len(rows) - rows.views)
        self.wanted = self.count + rows.views
        self._kept: Tensor | None = None
        if len(rows) * rows.width <= _KEPT_ENTRIES:
            self._kept = self._points(np.arange(len(rows)))
        self.lengths = torch.empty(len(rows), dtype=torch.float32)  # from the centre
        self.columns = self._without_surplus_copies()
        self.is_exact = len(self.columns) <= EXACT_ROWS

    def sample(self, count: int) -> Integers:
        """At most so many places. Which rows they hold does not depend on the order of rows."""
        return self.columns[:: -(-len(self.columns) // count)]

    def neighbours(self) -> Neighbours:
        shape = len(self.rows), self.count
        places = torch.empty(shape, dtype=torch.int32)
        return self.completed(Neighbours(places, torch.full(shape, torch.inf, dtype=torch.float32)))

    def completed(self, found: Neighbours) -> Neighbours:
        """Fills in, in place, each list that ends infinitely far."""
        found = Neighbours(*(each[:, : self.count] for each in found))
        is_short = found.distances[:, -1].isinf().numpy()
        cells = [(np.arange(len(self.rows)), self.columns)] if self.is_exact else self._cells()
        for members, columns in cells:
            if not len(members := members[is_short[members]]):
                continue
            others = self._points(columns)
            for places in in_pieces(members, max(_LEAST_TILE_ROWS, _TILE // len(columns))):
                distances = pairwise_distances(self._points(places), others, squared=True)
                least, picks = _least(distances, self.wanted)
                self._store(found, places, least, torch.from_numpy(columns).take(picks))
        return Neighbours(*(each.contiguous() for each in found))

    def nearest(self, found: Neighbours) -> Floats:
        """[n]: the distance to another row, in the user's unit.

        A cell can only overstate it. So the rows that seem farthest are compared with all, until
        the lead is held by rows that have been.
        """
        squares = found.distances[:, 0].clone()
        is_known = (squares == 0) | self.is_exact
        for count in _RECHECKED:
            if is_known[squares.topk(min(_LEADING_OUTLIERS, len(squares))).indices].all():
                break
            places = squares.masked_fill(is_known, -1).topk(count).indices
            squares[places], is_known[places] = self._nearest_of_all(places.numpy()), True
        return (squares.double().sqrt() * self.unit * self.rows.unit).numpy()

    def distances_among(self, places: Integers) -> Tensor:
        """Squared, and ascending in each row."""
        return pairwise_distances(self._points(places), squared=True).sort().values

    def _points(self, places: Integers) -> Tensor:
        if self._kept is not None:
            return self._kept.index_select(0, torch.from_numpy(places))
        points = torch.empty(len(places), self.rows.width, dtype=torch.float32)
        for piece, part in zip(in_pieces(places, 256), points.split(256), strict=True):
            part.copy_(self.rows.take(piece).sub_(self.centre).div_(self.unit))
        return points.clamp_(-1e16, 1e16)  # Squared distances then fit.

    def _without_surplus_copies(self) -> Integers:
        """The places in the order of a projection, with no more equal rows than a list can hold.

        No cells can divide equal rows, so the time would be quadratic in their number.
        """
        random = np.random.default_rng(0)
        direction = torch.from_numpy(random.normal(size=self.rows.width))
        shadows = np.empty(len(self.rows))
        for places in self.rows.pieces():
            points = self._points(places)
            self.lengths[places] = points.norm(dim=1)
            shadows[places] = points.double().mul_(direction).sum(dim=1)
        # Shuffled, so that the copies that stay have the labels of all.
        order = random.permutation(len(shadows))
        order = order[shadows[order].argsort(kind="stable")]
        ranks = np.arange(len(order)) - shadows[order].searchsorted(shadows[order])
        columns: Integers = order[ranks < self.wanted]
        return columns

    def _centres(self, count: int) -> Tensor:
        """Each is the mean of the sampled rows nearest to one of them.

        Under k-means in many dimensions, a mean of more rows is nearer to all, and so takes more.
        """
        sample = self._points(self.sample(count * _ROWS_OF_A_CENTRE))
        centres = []
        for seeds in sample[_ROWS_OF_A_CENTRE // 2 :: _ROWS_OF_A_CENTRE].split(_LEAST_TILE_ROWS):
            _, picks = _least(pairwise_distances(seeds, sample, squared=True), _ROWS_OF_A_CENTRE)
            centres.append(sample[picks].mean(dim=1))
        return torch.cat(centres)

    def _cells(self) -> Iterator[tuple[Integers, Integers]]:
        """The rows of each cell, and the rows that they look at."""
        size = max(_LEAST_CELL, math.isqrt(len(self.columns)) // 2)
        centres = self._centres(len(self.columns) // size)
        cells = np.empty((len(self.rows), _CELLS_OF_A_ROW), np.int64)
        margins = np.empty(cells.shape, np.float32)  # how much farther than the row's own cell
        for places in self.rows.pieces():
            distances = pairwise_distances(self._points(places), centres, squared=True)
            least, cells[places] = _least(distances, _CELLS_OF_A_ROW)
            margins[places] = least - least[:, :1]
        by_home, homes = group(cells[:, 0])
        by_cell, near = group(cells[self.columns].ravel())
        for home, cell in enumerate(homes.places_in(near)):
            members = by_home[homes.offsets[home] : homes.offsets[home + 1]]
            pairs = by_cell[near.offsets[cell] : near.offsets[cell + 1]]
            columns, ranks = self.columns[pairs // _CELLS_OF_A_ROW], pairs % _CELLS_OF_A_ROW
            # A central cell is near to most rows. It takes those that lie nearest to its border.
            room = np.count_nonzero(ranks == 0) + _CELLS_OF_A_ROW * size
            if len(columns) > room:
                columns = columns[margins[columns, ranks].argsort(kind="stable")[:room]]
            if len(columns) < self.wanted:  # Any rows will fill a lone row's list.
                columns = np.union1d(columns, self.sample(2 * self.wanted))
            yield members, columns

    def _nearest_of_all(self, places: Integers) -> Tensor:
        points, samples = self._points(places), self.rows.samples
        least = points.new_full((len(places),), torch.inf)
        for columns in in_pieces(np.sort(self.columns), _TILE // len(places)):
            distances = pairwise_distances(points, self._points(columns), squared=True)
            here = np.flatnonzero(np.isin(samples[places], samples[columns]))
            which, own = np.nonzero(samples[places[here], None] == samples[columns])
            distances.numpy()[here[which], own] = np.inf
            least = least.minimum(distances.amin(dim=1))
        return least

    def _store(self, found: Neighbours, places: Integers, least: Tensor, picks: Tensor) -> None:
        distances, voters = least.numpy(), picks.numpy()
        distances[self.rows.samples[voters] == self.rows.samples[places, None]] = np.inf
        order = torch.from_numpy(distances.argsort(axis=1)[:, : self.count])
        found.distances.numpy()[places] = least.gather(1, order)
        found.places.numpy()[places] = picks.gather(1, order)


def _least(distances: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's least entries and their columns, ascending but for the last few digits.

    NumPy selects plain integers with SIMD, several times faster than `topk` or `argpartition`. So
    each entry's last bits give way to its column. Floats over 0 have the order of their bits.
    """
    columns = np.arange(distances.shape[1], dtype=np.int32)
    mask = 2 ** len(columns).bit_length() - 1
    keys = distances.numpy().view(np.int32) & ~mask
    keys |= columns
    keys.partition(count - 1)
    picks = torch.from_numpy(np.sort(keys[:, :count]) & mask).long()
    return distances.gather(1, picks), picks
