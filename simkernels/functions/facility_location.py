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
from simkernels.batch import Batch, Floats, Scalar, upload
from simkernels.functions.base import SetFunction
from simkernels.functions.cover import Cover, Rise, Surveyor
from simkernels.functions.gains import (
    Columns,
    Gains,
    SummedGains,
    Task,
    on_host,
    overflow,
    usual_size,
)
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
        query, covered = task.query, task.rows
        own: Floats | float = 0.0  # the part of a gain that no pick changes
        if query is not None and self.mi == "flqmi":
            own = task.nearest(task.candidates, query)[0] + task.similarity.shift
            covered = query
            query = None
        count = covered.shape[0]
        caps = np.full(count, np.inf) if query is None else task.nearest(covered, query)[0]
        reached = np.full(count, -np.inf)
        if task.given is not None:
            reached = np.minimum(task.nearest(covered, task.given)[0], caps)
            if not np.isfinite(reached).all():
                raise overflow("A similarity to the given rows or the query is not finite")
        kind = _FewCoverGains if task.has_few_pairs_with(covered) else _CoverGains
        return kind(task, Cover(covered, reached, caps), own)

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


# Gains are found afresh once they have fallen this far, or old roundings could outweigh them.
_FALL = 2**-12
_MOST_GUESSES = 3


class _CoverGains(SummedGains):
    """The sum over the covered rows i of how far min(s_ij, cap_i) is above their cover m_i.

    A pick changes the cover of few rows, and only those change any gain. A pair at or below the
    cover never counts again, so once the others are few, they are listed.
    """

    def __init__(self, task: Task, cover: Cover, own: Floats | float) -> None:
        super().__init__(task)
        covered, is_empty = cover.rows, cover.is_empty
        self._cover, self._own, self._columns = cover, own, Columns(task, covered)
        self._surveyor = Surveyor(task, self._cover)
        self._list: PairList | None = None
        self._foreseen: list[tuple[Rise, Floats]] = []  # with the gains after each
        self._step = self._next_try = self._guesses = 0
        self._fresh_gain = math.inf
        is_summed = is_empty and cover.caps[0] == math.inf
        if (is_summed and task.similarity.phi.has_closed_sums) or not self._foresee():
            if is_summed:
                self.values = own + task.sums(covered)
            elif is_empty or not self._start_list():
                self._refresh()
        if is_empty:
            self.values += task.similarity.shift * len(covered)
        else:
            self.scale = usual_size(cover.reached)

    def add(self, pick: int) -> None:
        self._step += 1
        if self._foreseen and self._foreseen[0][0].pick == pick:
            rise, gains = self._foreseen.pop(0)
            self._cover.reached[rise.rows], self.values = rise.new, gains.copy()
            self.scale = usual_size(self._cover.reached)
            return
        if lost := len(self._foreseen):
            self._foreseen, self._list = [], None
        rise = self._cover.add(pick, self._columns[pick])
        if not (len(rise.rows) or lost):
            return
        self.scale, is_stale = (
            usual_size(self._cover.reached),
            len(rise.rows) == len(self._cover.reached),
        )
        if (is_stale or lost >= max(3, self._step / 2)) and self._foresee():
            return
        if self._list is not None:
            self.values -= self._list.excess_sums(*rise[1:])
        elif not self._start_list():
            if not is_stale:
                self.values -= self.task.excess_sums(self._cover.rows, *rise[1:])
            if is_stale or (self.values - self._own).max(initial=0) < _FALL * self._fresh_gain:
                self._refresh()

    def _refresh(self) -> None:
        sums = self._cover.gains(self.task)
        self.values, self._fresh_gain = self._own + sums, sums.max(initial=0)

    def _foresee(self) -> bool:
        """Finds the gains now and after each of the likely next picks, if that is worth a try."""
        steps, surveyor = self.task.picks - 1 - self._step, self._surveyor
        is_wanted = steps and self._guesses < _MOST_GUESSES and surveyor.may_guess
        if not (is_wanted and self.task.agree(surveyor.is_of_use)):
            return False
        if not self._cover.is_empty and self.task.agree(surveyor.would_fit(self._cover)):
            return False
        self._guesses += 1
        rises, fits = surveyor.guess(steps, seed=self._step)
        self._survey(rises, fits and len(rises) < steps)
        return True

    def _start_list(self) -> bool:
        """Finds the gains and lists the pairs, if they seem to fit and enough picks are left."""
        step = self._step
        if not (self._surveyor.is_of_use and self._next_try <= step < self.task.picks // 4):
            return False
        self._next_try = step * 9 // 8 + 1
        if not self._surveyor.would_fit(self._cover):
            return False
        self._next_try *= 2  # in case the sample was wrong
        self._survey([], with_list=True)
        return True

    def _survey(self, rises: list[Rise], with_list: bool) -> None:
        gains, self._list = self._surveyor.survey(rises, with_list)
        self.values, self._fresh_gain = self._own + gains[0], gains[-1].max(initial=0)
        self._foreseen = list(zip(rises, gains[1:], strict=True))


class _FewCoverGains(SummedGains):
    """The same gains from a table of all pairs, where a pass would cost less than its call."""

    def __init__(self, task: Task, cover: Cover, own: Floats | float) -> None:
        super().__init__(task)
        # What the cover would be after each row of V.
        self._table = on_host(task.similarities(task.rows, cover.rows))
        self._own = own
        if task.query is not None:
            np.minimum(self._table, cover.caps, out=self._table)
        if cover.is_empty:
            self.values = own + self._table.sum(1) + task.similarity.shift * len(cover.caps)
        else:
            self._raise_to(cover.reached)

    def add(self, pick: int) -> None:
        self._raise_to(self._table[pick].copy())

    def _raise_to(self, reached: Floats) -> None:
        sums = np.einsum("ji->j", np.maximum(self._table, reached, out=self._table))
        self.values = self._own + (sums - np.einsum("i->", reached))
        self.scale = usual_size(reached)
