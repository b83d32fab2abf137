"""The loop that picks, on one process or on several that share the candidates."""

import math
from collections.abc import Iterator

import numpy as np

from simkernels.batch import Floats, Integers
from simkernels.functions import SetFunction
from simkernels.functions.gains import Gains, Task, largest, overflow
from simkernels.selection.peers import Peers


def greedy(
    f: SetFunction, task: Task, places: Integers, offsets: Floats, peers: Peers
) -> tuple[Integers, Floats]:
    """The picks and their gains.

    `places` are the candidates' in `task.rows`, ascending from rank to rank. `offsets` are added to
    their gains, and are -inf for one that cannot be picked.
    """
    totals = offsets.copy()

    def likely(pick: int, count: int) -> Integers:
        if count >= len(task.rows):
            return np.arange(len(task.rows))
        each = -(-count // peers.size)
        best = _likely(gains, totals, each)
        others = peers.gather(np.resize(np.append(places[best], pick), each)).ravel()
        return np.append(pick, others[others != pick][: count - 1])

    def rehearse(gains: Gains) -> Iterator[int]:
        return (pick for pick, _ in _picks(gains, places, offsets.copy(), totals.copy(), peers))

    task.likely, task.rehearse = likely, rehearse
    task.agree = lambda is_so: bool(peers.gather(np.array([is_so], np.uint8)).all())
    gains, picks, added = f.gains(task), np.empty(task.picks, np.int64), np.empty(task.picks)
    upcoming = _picks(gains, places, offsets, totals, peers)
    for step in range(task.picks):
        if step:
            gains.add(int(picks[step - 1]))
        picks[step], added[step] = next(upcoming)
    return picks, added


def _likely(gains: Gains, totals: Floats, count: int) -> Integers:
    """So many candidates, or all of them, that may be picked soon."""
    top = totals.max(initial=-math.inf)
    if math.isfinite(top) and len(tied := (totals >= top - gains.slack(top)).nonzero()[0]) >= count:
        return tied[:count]
    best = np.sort(largest(totals, 8 * count))
    # Where a few rows tie, as copies do, the first spoils the others.
    is_copy = np.ones(len(best), bool)
    is_copy[np.unique(totals[best], return_index=True)[1]] = False
    return best[np.lexsort((-totals[best], is_copy))[:count]]


def _picks(
    gains: Gains, places: Integers, offsets: Floats, totals: Floats, peers: Peers
) -> Iterator[tuple[int, float]]:
    """Each pick with its total. The caller adds it to the gains before asking for the next."""
    while True:
        pick, total = _best(gains, places, offsets, totals, peers)
        own = places.searchsorted(pick)
        if own < len(places) and places[own] == pick:
            offsets[own] = totals[own] = -math.inf
        yield pick, total


def _best(
    gains: Gains, places: Integers, offsets: Floats, totals: Floats, peers: Peers
) -> tuple[int, float]:
    """The first row whose total is within rounding of the largest, and that total."""
    while True:
        best = float(np.add(gains.values, offsets, out=totals).max(initial=-math.inf))
        least = best - gains.slack(best) if math.isfinite(best) else math.inf
        if least == math.inf or not gains.sharpen(totals, least):
            break
    while True:
        own = (totals >= least).argmax() if least <= best < math.inf else None
        offer = (-1, -math.inf) if own is None else (int(places[own]), totals[own])
        if own is not None and peers.size == 1:
            return offer
        offers = peers.gather(np.array([best, *offer]))
        if not math.isfinite(overall := float(offers[:, 0].max())):
            raise overflow(f"A gain is {overall}")
        least = overall - gains.slack(overall)
        _, place, total = offers[(offers[:, 0] >= least).argmax()]
        # Otherwise that rank offered a row that ties only with its own best.
        if total >= least:
            return int(place), total
