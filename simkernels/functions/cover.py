"""Facility location's cover of some rows, and the means to visit their pairs only once.

The first picks change the cover of most rows, and each such change costs a pass. So those picks are
guessed from a sample, and one pass then finds every gain at each of their steps. A wrong guess only
costs time. Later, few pairs are above the cover, and they are kept in a list.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from simkernels.backends import backend_for
from simkernels.backends.contract import Bands, PairList
from simkernels.batch import Floats, Integers
from simkernels.functions.gains import PIECE_ROWS, LazyGains, Task, on_host, take, usual_size

# A list has at most this many pairs for each entry of the rows, and 1 GiB of them in float32.
_PAIRS_PER_ENTRY, _MOST_PAIRS = 3, 2**27
# Fewer pairs than this take less time to visit again than to list.
_FEWEST_PAIRS = 2**20
# With fewer rows, guessing takes longer than the passes that it saves.
_FEWEST_ROWS_TO_GUESS = 4096
# A guess samples one row in so many, and at first checks one candidate in so many, at most.
_SAMPLED, _CHECKED = 16, 16
# A candidate is checked if this many standard errors would lift its estimate to the best gain.
_ERRORS = 2.8


class Rise(NamedTuple):
    """What a pick does to the cover."""

    pick: int
    rows: Integers
    old: Floats
    new: Floats


class Cover(NamedTuple):
    """Row i adds to candidate j's gain how far min(s_ij, caps_i) is above reached_i."""

    rows: Tensor
    reached: Floats  # -inf before the first pick
    caps: Floats

    @property
    def is_empty(self) -> bool:
        return bool(self.reached[0] == -math.inf)

    def add(self, pick: int, similarities: Floats) -> Rise:
        rows = (similarities > self.reached).nonzero()[0]
        old, new = self.reached[rows], np.minimum(similarities[rows], self.caps[rows])
        rises = new > old
        rise = Rise(pick, rows[rises], old[rises], new[rises])
        self.reached[rows] = new
        return rise

    def gains(self, task: Task, candidates: Tensor | None = None) -> Floats:
        """Found afresh, and without the similarity's shift."""
        rows = (self.reached < self.caps).nonzero()[0]
        return task.excess_sums(self.rows, rows, self.reached[rows], self.caps[rows], candidates)


class Survey(NamedTuple):
    gains: Floats  # [1 + the rises, M]: now, and after each rise
    pairs: PairList | None  # those above the cover after the last rise, if they fit


class Surveyor:
    def __init__(self, task: Task, cover: Cover) -> None:
        self._task, self._cover = task, cover
        count, candidates = len(cover.reached), len(task.candidates)
        self._pairs = count * candidates
        entries = max(task.rows.numel() * candidates // len(task.rows), 32 * count)
        self._capacity = min(_PAIRS_PER_ENTRY * entries, _MOST_PAIRS, self._pairs // 16)
        #: Whether a survey is possible, and could repay its cost.
        self.is_of_use = self._pairs >= _FEWEST_PAIRS and self._empty_list(0) is not None
        #: False once a sample has often failed to tell the candidates apart.
        self.may_guess = cover.rows is task.rows and count >= _FEWEST_ROWS_TO_GUESS

    def would_fit(self, cover: Cover) -> bool:
        """Whether a sample says that the pairs above this cover fit in a list."""
        rows, values = self._probes
        floors = np.where(cover.reached[rows] < cover.caps[rows], cover.reached[rows], np.inf)
        above = np.count_nonzero(values > floors[:, None].astype(values.dtype))
        return bool(self._pairs * above / values.size < 0.8 * self._capacity)

    def guess(self, most: int, seed: int) -> tuple[list[Rise], bool]:
        """Those of the next picks, up to so many, and whether their pairs would then fit."""
        task, rises, fits = self._task, list[Rise](), False
        gains = _GuessedGains(task, self._cover._replace(reached=self._cover.reached.copy()), seed)
        # The gains of these steps take as much memory as the rows, or as rows of width 64.
        most = min(most, max(32, task.rows.shape[1] // 2))
        for pick in task.rehearse(gains):
            gains.add(pick)
            rises.append(gains.rise)
            fits = task.agree(self.would_fit(gains.cover))
            self.may_guess = task.agree(gains.doubts < max(2, len(rises) / 5))
            if fits or len(rises) == most or not self.may_guess:
                break
        return rises, fits

    def survey(self, rises: list[Rise], with_list: bool) -> Survey:
        task, count, bands = self._task, len(self._cover.reached), self._bands(rises)
        pairs = self._empty_list(self._capacity * with_list)
        assert pairs is not None
        sums = np.zeros((1 + len(rises), len(task.candidates)))
        is_mirrored = self._cover.rows.is_set_to(task.candidates)
        for start in range(0, count, PIECE_ROWS // 4):
            rows = range(start, min(count, start + PIECE_ROWS // 4))
            pairs.survey(rows, bands, sums)
            visited = len(rows) * (len(task.candidates) - start * is_mirrored)
            task.report(visited * len(bands.low) // count)
        for level in reversed(range(len(rises))):
            sums[level] += sums[level + 1]
        return Survey(sums, pairs if pairs.is_whole else None)

    def _bands(self, rises: list[Rise]) -> Bands:
        """What each rise takes from the gains, and then what is left."""
        last = self._cover.reached.copy()
        for rise in rises:
            last[rise.rows] = rise.new
        steps = [*rises, Rise(-1, np.arange(len(last)), last, self._cover.caps)]
        rows, low, high = map(np.concatenate, zip(*(step[1:] for step in steps), strict=True))
        levels = np.arange(len(steps)).repeat([len(step.rows) for step in steps])
        order, starts = rows.argsort(kind="stable"), np.append(0, np.bincount(rows).cumsum())
        return Bands(starts, levels[order], low[order], high[order])

    def _empty_list(self, capacity: int) -> PairList | None:
        rows, task = self._cover.rows, self._task
        return backend_for(rows).pair_list(rows, task.candidates, task.similarity.phi, capacity)

    @functools.cached_property
    def _probes(self) -> tuple[Integers, NDArray[np.floating]]:
        task, covered = self._task, self._cover.rows
        random, count = np.random.default_rng(0), len(task.candidates)
        rows = random.integers(len(covered), size=np.clip(len(covered) // 16, 16, 256))
        columns = take(task.candidates, random.integers(count, size=min(count, 4096)))
        return rows, task.similarities(take(covered, rows), columns).numpy(force=True)


class _GuessedGains(LazyGains):
    """Likely bounds from a sample of the rows, and exact gains for the candidates at the top."""

    first_batch = 64
    #: The steps at which there were too many candidates to check.
    doubts = 0
    _steps = 0

    def __init__(self, task: Task, cover: Cover, seed: int) -> None:
        super().__init__(task)
        self.cover, count, random = cover, len(cover.reached), np.random.default_rng(seed)
        # Even steps through rows that are sorted by cluster have half the error of a random draw.
        centres = random.integers(count, size=1 + len(task.candidates) // (8 * _SAMPLED))
        closeness, clusters = task.nearest(cover.rows, take(cover.rows, centres))
        places = np.lexsort((closeness, clusters))[random.integers(_SAMPLED) :: _SAMPLED].copy()
        self._sample = Cover(take(cover.rows, places), cover.reached[places], cover.caps[places])
        self._places, self._weight = places, count / len(places)
        self._start_afresh()

    def add(self, pick: int) -> None:
        task, was_empty = self.task, self.cover.is_empty
        column = on_host(task.similarities(task.rows[pick : pick + 1], self.cover.rows))[0]
        self.rise = self.cover.add(pick, column)
        self.scale = usual_size(self.cover.reached)
        rise = self._sample.add(pick, column[self._places])
        if was_empty:
            return self._start_afresh()
        self._sampled_gains -= task.excess_sums(self._sample.rows, *rise[1:])
        self._start_step()

    def _start_afresh(self) -> None:
        self._sampled_gains = self._sample.gains(self.task)
        self._known = np.full(len(self._sampled_gains), np.inf)  # a gain never rises
        self._start_step()

    def _start_step(self) -> None:
        sample, leader = self._sample, int(self._sampled_gains.argmax())
        terms = self.task.similarities(self.task.candidates[leader : leader + 1], sample.rows)
        terms = np.minimum(on_host(terms)[0], sample.caps)
        terms = terms if sample.is_empty else (terms - sample.reached).clip(0)
        error = np.hypot.reduce(np.diff(terms)) / math.sqrt(2)
        self.values = np.minimum(
            self._known, self._weight * (self._sampled_gains + _ERRORS * error)
        )
        self.set_bounds(np.ones(len(self.values), bool))
        self._checked, self._steps = 0, self._steps + 1

    def exact(self, chosen: Integers) -> Floats:
        self._checked += len(chosen)
        gains = self.cover.gains(self.task, take(self.task.candidates, chosen))
        self._known[chosen] = gains
        return gains

    def sharpen(self, totals: Floats, least: float) -> bool:
        # The longer the guess, the more a wrong pick would waste.
        most = len(totals) / _CHECKED * max(1, self._steps / 6)
        if self._checked < most or not self.is_bound[totals >= least].any():
            return super().sharpen(totals, least)
        self.values[self.is_bound], self.doubts = -math.inf, self.doubts + 1
        self.set_bounds(np.zeros(len(totals), bool))
        return True
