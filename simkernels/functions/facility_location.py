"""Facility location."""

import math
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends.contract import PairList, PairWeights, Reduction
from simkernels.backends.panels import Weigh
from simkernels.batch import Batch, Floats, Integers, Scalar, upload
from simkernels.functions.base import SetFunction
from simkernels.functions.gains import Columns, Gains, SummedGains, Task, take
from simkernels.ops.matches import Matches, best_matches
from simkernels.ops.reductions import reduce_blocks, sum_over_panels, summed_minima, table_total
from simkernels.similarity import Kind, Similarity, check_similarity


class FacilityLocation(SetFunction):
    """f(A) = the sum over all rows i of m_i(A), where m_i(A) is the largest s_ij for j in A.

    A `temperature` t above 0 softens m_i(A) to t * logsumexp(s_ij / t). `mi` chooses the mutual
    information: "flqmi" sums m_i(B) over A and m_i(A) over B, and "flvmi" sums
    min(m_i(A), m_i(B)) over all rows, which is f(A) + f(B) - f(A and B together).
    """

    settings: ClassVar = {
        "similarity": check_similarity,
        "temperature": checks.non_negative,
        "mi": checks.one_of("flqmi", "flvmi"),
    }
    loss_name = "FacilityLocationLoss"

    def __init__(
        self,
        similarity: Similarity,
        temperature: float = 0.0,
        mi: Literal["flqmi", "flvmi"] = "flqmi",
    ) -> None:
        self.similarity = similarity
        self.temperature = temperature
        self.mi = mi

    def __setattr__(self, name: str, value: Any) -> None:
        after = {**vars(self), name: value}
        if after.get("mi") == "flvmi" and after.get("temperature"):
            raise ValueError(
                f'mi="flvmi" takes the hard maximum only, but temperature is '
                f'{after["temperature"]}. Use temperature=0 or mi="flqmi".'
            )
        super().__setattr__(name, value)

    def _matches(self, batch: Batch, to_rank: bool = False) -> tuple[Matches, float]:
        """m_i(A) is the matches' shift + this scale * their values."""
        if not self.temperature:
            return best_matches(batch, self.similarity, to_rank), 1.0
        phi = self.similarity.phi.times(1 / self.temperature)
        return Matches(batch, phi, self.similarity.shift, Reduction.LOGSUMEXP), self.temperature

    def per_class(self, batch: Batch) -> Tensor:
        m, scale = self._matches(batch)
        coverage = sum_over_panels(
            m.batch, m.phi, m.reduction, lambda table, panel: m.values(table, panel).sum(1)
        )
        return scale * coverage + m.shift * len(batch.rows)

    def per_pair(self, batch: Batch) -> Tensor:
        m, scale = self._matches(batch, to_rank=self.mi == "flvmi")

        def sides(table: Tensor, panel: range) -> tuple[Tensor, Tensor, float]:
            values = m.values(table, panel)
            return values, values, 0.0

        if self.mi == "flvmi":
            return summed_minima(m.batch, m.phi, m.reduction, sides) + m.shift * len(batch.rows)
        shifts = upload(m.shift * batch.groups.counts[:, None], batch.rows)
        covered = scale * reduce_blocks(m.batch, m.phi, m.reduction, m.values) + shifts
        return covered + covered.T

    def total(self, batch: Batch, ti_weight: float, mi_weight: float = 0.0) -> Scalar:
        classes, to_rank = len(batch.groups), self.mi == "flvmi" and bool(mi_weight)
        m, scale = self._matches(batch, to_rank)
        weights: PairWeights | Weigh
        if to_rank:
            # Among a row's K maxima, each is the smaller one in a pair with every larger one.
            by_rank = upload(ti_weight + mi_weight * np.arange(classes, dtype=float), batch.rows)
            weights, mi_terms = _weigh_by_rank(by_rank), classes * (classes - 1) / 2
        else:
            # FLQMI sums the same maxima as TI, without each row's own class.
            weights = PairWeights(scale * ti_weight, scale * (ti_weight + mi_weight))
            mi_terms = classes - 1
        total = m.total(weights)
        if not m.shift:
            return total
        return total + m.shift * (ti_weight * classes + mi_weight * mi_terms) * len(batch.rows)

    def correlation(self, batch: Batch) -> Scalar:
        """f(V) cancels each row's best class, which may dwarf the rest, so neither is summed."""
        m, scale = self._matches(batch)
        if self.temperature:
            total = table_total(batch, m.phi, m.reduction, partial(_all_but_the_softmax, scale))
        elif m.phi.kind != Kind.DOT and (m.phi.gain > 0) == (m.phi.kind == Kind.RBF):
            total = m.total(PairWeights(0.0, 1.0))  # it falls with distance, so the own class wins
        else:
            total = m.total(lambda table, _: torch.ones_like(table).scatter_(0, _best(table), 0))
        return total + m.shift * (len(batch.groups) - 1) * len(batch.rows)

    def gains(self, task: Task) -> Gains:
        return _CoverGains(task, covers_query=task.query is not None and self.mi == "flqmi")

    def pairs_to_select(self, task: Task) -> float:
        count, width = task.rows.shape
        if task.query is not None and self.mi == "flqmi":
            return 6 * count * len(task.query)
        # Pick t changes about 1 / t of the rows, until the pairs that are left can be listed.
        return count**2 * (1.5 + 0.7 * math.log(min(task.picks, 2 + count / width / 8)))

    def check_selection(self) -> None:
        super().check_selection()
        if self.temperature:
            raise ValueError(
                f"select takes FacilityLocation's hard maximum only, but temperature is "
                f"{self.temperature}. Set it to 0."
            )


def _best(table: Tensor) -> Tensor:
    return table.max(0, keepdim=True).indices


def _all_but_the_softmax(scale: float, table: Tensor, panel: range) -> Tensor:
    """scale * (the sum of the table - each row's logsumexp over the classes)."""
    best = _best(table.detach())
    odds = (table - table.gather(0, best)).exp().scatter(0, best, 0)  # against the best class
    return scale * (table.scatter(0, best, 0).sum() - odds.sum(0).log1p().sum())


def _weigh_by_rank(by_rank: Tensor) -> Weigh:
    def weigh(table: Tensor, panel: range) -> Tensor:
        by_row = table.T.contiguous()  # sorts twice as fast
        order = by_row.argsort(dim=1, descending=True, stable=True)
        return torch.empty_like(by_row).scatter_(1, order, by_rank.expand_as(by_row)).T.contiguous()

    return weigh


# A list has at most this many pairs for each entry of the rows, and 1 GiB of them in float32.
_PAIRS_PER_ENTRY, _MOST_PAIRS = 3, 2**27
# Fewer pairs than this take less time to visit again than to list.
_FEWEST_PAIRS = 2**20
# Gains are found afresh once they have fallen this far, or old roundings could outweigh them.
_FALL = 2**-12


class _CoverGains(SummedGains):
    """The sum over the covered rows i of how far min(s_ij, cap_i) is above their cover m_i.

    A pick changes the cover of few rows, and only those change any gain. A pair at or below the
    cover never counts again, so once the others are few, they are listed.
    """

    def __init__(self, task: Task, covers_query: bool) -> None:
        super().__init__(task)
        query, shift = task.query, task.similarity.shift
        self._covered = covered = query if covers_query and query is not None else task.rows
        self._columns, self._all = Columns(task, covered), np.arange(len(covered))
        self._caps, self._cover = np.full(len(covered), np.inf), np.full(len(covered), -np.inf)
        self._own = np.zeros(len(task.candidates))  # the part of a gain that no pick changes
        if query is not None and covers_query:
            self._own = task.nearest(task.candidates, query)[0] + shift
        elif query is not None:
            self._caps = task.nearest(covered, query)[0]
        self._list: PairList | None = None
        self._step = self._next_try = 0
        self._fresh_gain = math.inf
        if task.given is not None:
            self._cover = np.minimum(task.nearest(covered, task.given)[0], self._caps)
            self._update(self._all, self._cover, is_stale=True)
        elif query is None or covers_query:
            self.values = self._own + task.sums(covered) + shift * len(covered)
        else:
            capped = task.excess_sums(covered, self._all, self._cover, self._caps)
            self.values = capped + shift * len(covered)

    def add(self, pick: int) -> None:
        column = np.minimum(self._columns[pick], self._caps)
        changed = (column > self._cover).nonzero()[0]
        old, self._cover[changed] = self._cover[changed], column[changed]
        self._step += 1
        self._update(changed, old, is_stale=len(changed) == len(column))

    def _update(self, changed: Integers, old: Floats, is_stale: bool) -> None:
        """Takes in the rise of these rows' cover from `old`."""
        task, cover, caps = self.task, self._cover, self._caps
        self.scale = max(cover.max(), -cover.min())
        if self._list is not None:
            self.values -= self._list.excess_sums(changed, old, cover[changed])
            return
        if self._step >= self._next_try and (pairs := self._listed()) is not None:
            self._list, self.values = pairs, self._own + pairs.excess_sums(self._all, cover, caps)
            return
        if not is_stale:
            self.values -= task.excess_sums(self._covered, changed, old, cover[changed])
        if is_stale or (self.values - self._own).max(initial=0) < _FALL * self._fresh_gain:
            rising = (cover < caps).nonzero()[0]
            sums = task.excess_sums(self._covered, rising, cover[rising], caps[rising])
            self.values, self._fresh_gain = self._own + sums, sums.max(initial=0)

    def _listed(self) -> PairList | None:
        """The pairs above the cover, if a sample says that they fit and are worth a pass."""
        task, covered, candidates = self.task, self._covered, self.task.candidates
        pairs, self._next_try = len(covered) * len(candidates), self._step * 9 // 8 + 1
        if pairs < _FEWEST_PAIRS or task.picks < 4 * self._step + 4:
            self._next_try = task.picks
            return None
        entries = _PAIRS_PER_ENTRY * task.rows.numel() * len(candidates) // len(task.rows)
        capacity = min(max(entries, _PAIRS_PER_ENTRY * len(covered) * 32), _MOST_PAIRS, pairs // 16)
        floors = np.where(self._cover < self._caps, self._cover, np.inf)
        probes = self._all[:: -(-len(covered) // 64)]
        values = task.similarities(take(covered, probes), candidates).numpy(force=True)
        expected = pairs * np.mean(values > floors[probes, None].astype(values.dtype))
        if expected > 0.8 * capacity:
            return None
        self._next_try *= 2  # in case the sample was wrong
        return task.pairs_above(covered, floors, capacity)
