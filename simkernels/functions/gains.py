"""What greedy selection asks of a set function, and the passes over pairs that it offers.

Rows are tensors on their device. Everything with one number for each row is a NumPy array of
float64 on the host, where each pick is decided.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simkernels.backends import backend_for
from simkernels.backends.contract import Reduction
from simkernels.batch import Batch, Floats, Groups, Integers, upload
from simkernels.similarity import Kind, Phi, Similarity

#: The rows of one piece of a pass. Only a piece is ever copied.
PIECE_ROWS = 4096
# Up to this many rows, visiting every pair is quicker than a closed form, or than symmetry.
_FEW_ROWS = 512
#: A pass waits for memory until it has this many columns, or for Python until this many entries.
FEW_COLUMNS, FEW_ENTRIES = 32, 2**16


def pieces(count: int) -> Iterator[slice]:
    return (slice(start, start + PIECE_ROWS) for start in range(0, count, PIECE_ROWS))


def take(rows: Tensor, indices: Integers) -> Tensor:
    return rows.index_select(0, upload(indices, rows))


def largest(values: Floats, count: int) -> Integers:
    """Where so many of the largest are. Among equals the first count, as they are picked first."""
    if count >= len(values):
        return np.arange(len(values))
    last = np.partition(values, -count)[-count]
    return np.append((values > last).nonzero()[0], (values == last).nonzero()[0])[:count]


def usual_size(values: Floats) -> float:
    """A low quartile, since huge terms of a few far rows round no gain but their own."""
    sizes = np.abs(values[:: 1 + len(values) // 64])
    sizes.sort()
    return float(sizes[len(sizes) // 4]) if len(sizes) else 0.0


def overflow(what: str) -> ValueError:
    return ValueError(
        f"{what}, because the similarities overflow. Scale the rows down, or pass them as float64."
    )


def on_host(values: Tensor) -> Floats:
    return values.numpy(force=True).astype(np.float64)


@dataclass
class Task:
    """One greedy run. Its passes see the similarity's `phi`, without its shift."""

    similarity: Similarity
    picks: int
    rows: Tensor  # V
    candidates: Tensor  # the rows of V that this process keeps gains for
    query: Tensor | None
    given: Tensor | None
    rounding: float  # the relative error of one similarity
    #: Hears of each pair that is visited.
    report: Callable[[int], None]
    #: What is added to the gain of each row of V, if anything is.
    scores: Floats | None = None
    #: likely(pick, count) gives up to so many rows of V that may be picked soon, `pick` first.
    likely: Callable[[int, int], Integers] = lambda pick, _: np.array([pick])
    #: The picks that other gains would lead to from here. The caller adds each to those gains.
    rehearse: Callable[["Gains"], Iterator[int]] = lambda _: iter(())
    #: Whether all processes say so. All must ask.
    agree: Callable[[bool], bool] = bool

    def similarities(self, x: Tensor, y: Tensor, phi: Phi | None = None) -> Tensor:
        """[R, M], for a few rows x. `phi` may stand in for the similarity's."""
        self.report(x.shape[0] * y.shape[0])
        return backend_for(x).pairwise_streamed(x, y, phi or self.similarity.phi)

    def has_few_pairs_with(self, others: Tensor) -> bool:
        """Whether all of V are candidates, and a table of their pairs with these rows is small."""
        side = max(self.rows.shape[0], others.shape[0])
        return side * side <= FEW_ENTRIES and self.candidates.is_set_to(self.rows)

    def own_similarities(self, rows: Tensor) -> Floats:
        """Each row's with itself."""
        phi = self.similarity.phi
        if phi.kind != Kind.DOT:
            return np.full(len(rows), phi.gain * (phi.kind == Kind.RBF))
        squares = [on_host(rows[piece].double().square().sum(1)) for piece in pieces(len(rows))]
        return phi.gain * np.concatenate([np.empty(0), *squares])

    def sums(self, x: Tensor) -> Floats:
        """Each candidate's summed similarity to the rows x."""
        count, phi = len(x), self.similarity.phi
        if count <= _FEW_ROWS or not phi.has_closed_sums:
            highest = np.full(count, np.inf)
            return self.excess_sums(x, np.arange(count), -highest, highest)
        mean = torch.stack([x[piece].double().sum(0) for piece in pieces(count)]).sum(0) / count

        def with_mean(rows: Tensor) -> Floats:
            pairwise = backend_for(x).pairwise_streamed
            parts = [pairwise(mean[None], rows[p].double(), phi)[0] for p in pieces(len(rows))]
            return on_host(torch.cat([mean[:0], *parts]))

        scatter = 0.0 if phi.kind == Kind.DOT else with_mean(x).sum()
        return count * with_mean(self.candidates) + scatter

    def excess_sums(
        self, x: Tensor, chosen: Integers, low: Floats, high: Floats, y: Tensor | None = None
    ) -> Floats:
        """The backend's, of these ascending rows of x, for each of y or else of the candidates."""
        y = self.candidates if y is None else y
        is_all = len(chosen) == x.shape[0]
        if is_all and len(chosen) > _FEW_ROWS and y.is_set_to(x):
            return self._symmetric_sums(x, low, high)
        sums, excess_sums = np.zeros(y.shape[0]), backend_for(x).excess_sums
        if is_all and len(chosen) > max(_FEW_ROWS, 4 * y.shape[0]):
            # The kernel copies its first rows, and threads share out the second.
            self.report(x.shape[0] * y.shape[0])
            bounds = np.append(sums, low), np.append(sums, high)
            return excess_sums(y, x, self.similarity.phi, *bounds, True)[: y.shape[0]]
        for piece in pieces(len(chosen)):
            rows = x[piece] if is_all else take(x, chosen[piece])
            sums += excess_sums(rows, y, self.similarity.phi, low[piece], high[piece])
            self.report(rows.shape[0] * y.shape[0])
        return sums

    def _symmetric_sums(self, rows: Tensor, low: Floats, high: Floats) -> Floats:
        sums, phi = np.zeros(len(rows)), self.similarity.phi
        excess_sums, step = backend_for(rows).excess_sums, PIECE_ROWS // 4
        for start in range(0, len(rows), step):
            piece, rest = slice(start, start + step), slice(start, None)
            own, later = rows[piece], rows[piece.stop :]
            sums[piece] += excess_sums(own, own, phi, low[piece], high[piece])
            sums[rest] += excess_sums(own, later, phi, low[rest], high[rest], True)
            self.report(len(own) * (len(own) + len(later)))
        return sums

    def nearest(self, x: Tensor, y: Tensor, phi: Phi | None = None) -> tuple[Floats, Integers]:
        """Each row of x's largest similarity, or `phi`, to a row of y, and which row that is."""
        phi = phi or self.similarity.phi
        # A small table is quicker, but an RBF that underflows would hide the winner in it.
        if x.shape[0] * y.shape[0] <= FEW_ENTRIES and phi.kind != Kind.RBF:
            pairs = on_host(self.similarities(y, x, phi))
            return pairs.max(0), pairs.argmax(0)
        values, winners = np.empty(len(x)), np.empty(len(x), np.int64)
        reduce, columns = backend_for(x).class_reduce, _one_class(y)
        for piece in pieces(len(x)):
            rows = _one_class(x[piece])
            count = rows.rows.shape[0]
            table = reduce(rows, columns, phi, Reduction.MAX, range(count))
            assert table.winners is not None
            values[piece] = table.values.numpy(force=True)
            winners[piece] = table.winners.numpy(force=True)
            self.report(count * len(y))
        return values, winners


def _one_class(rows: Tensor) -> Batch:
    return Batch(rows, Groups.of_sizes(np.array([rows.shape[0]])))


class Gains(ABC):
    """What each candidate of a task would add to the picks so far."""

    #: [M]. Some may be upper bounds, if `sharpen` then settles them.
    values: Floats

    def __init__(self, task: Task) -> None:
        self.task = task

    @abstractmethod
    def add(self, pick: int) -> None:
        """Brings `values` up to date after this row of `task.rows` is picked."""

    def sharpen(self, totals: Floats, least: float) -> bool:
        """Whether any candidate with a total of at least `least` had a bound. It settles some."""
        return False

    def slack(self, best: float) -> float:
        """How far below the best gain another may be, for no reason but rounding."""
        return self.task.rounding * abs(best)


class SummedGains(Gains):
    """Gains that are sums of similarities, whose roundings add up like random steps."""

    #: The usual size of one term.
    scale = 0.0

    def slack(self, best: float) -> float:
        scale = max(self.scale, abs(best) / self.task.rows.shape[0])
        return 4 * self.task.rounding * math.sqrt(scale) * math.sqrt(scale + abs(best))


class LazyGains(SummedGains):
    """Gains that are kept as upper bounds, and found only when they are near the top."""

    first_batch = 128

    @abstractmethod
    def exact(self, chosen: Integers) -> Floats:
        """The gains of these candidates."""

    def set_bounds(self, is_bound: NDArray[np.bool_]) -> None:
        """Says which of `values` are bounds, at the start of a step."""
        self.is_bound, self._batch = is_bound, self.first_batch

    def sharpen(self, totals: Floats, least: float) -> bool:
        if not self.is_bound[totals >= least].any():
            return False
        settled = totals.max(where=~self.is_bound, initial=-math.inf)
        rivals = int(np.count_nonzero(self.is_bound & (totals >= min(least, settled))))
        chosen, count = self.is_bound.nonzero()[0], min(self._batch, max(rivals, FEW_COLUMNS))
        chosen = chosen[largest(totals[chosen], count)]
        self.values[chosen] = self.exact(chosen)
        self.is_bound[chosen], self._batch = False, min(2 * self._batch, 2**13)
        return True


class Columns:
    """Each pick's similarities to some rows. One pass gives those of likely picks at no cost."""

    def __init__(self, task: Task, rows: Tensor) -> None:
        self.task, self.rows = task, rows
        self._places: dict[int, int] = {}

    def __getitem__(self, pick: int) -> Floats:
        if pick not in self._places:
            task = self.task
            likely = task.likely(pick, lookahead(task))
            self._values = task.similarities(take(task.rows, likely), self.rows).numpy(force=True)
            self._places = dict(zip(likely.tolist(), range(len(likely)), strict=True))
        column: Floats = self._values[self._places[pick]].astype(np.float64)
        return column


def lookahead(task: Task) -> int:
    """How many picks to prepare for in one pass."""
    return max(FEW_COLUMNS, FEW_ENTRIES // max(task.rows.shape[0], 256))
