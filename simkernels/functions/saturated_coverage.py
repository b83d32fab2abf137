"""Saturated coverage."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends.contract import Reduction
from simkernels.batch import Batch, Floats, Integers, Scalar
from simkernels.functions.base import SetFunction
from simkernels.functions.gains import Columns, Gains, LazyGains, Task, take
from simkernels.ops.reductions import sum_over_panels, summed_minima, weighted_total
from simkernels.similarity import RBF, Similarity, check_similarity, refuse_shift


def _check_rbf(name: str, value: object) -> Similarity:
    similarity = check_similarity(name, value)
    if not isinstance(similarity, RBF):
        raise ValueError(
            f"{name} must never be negative for SaturatedCoverage, but got {value!r}. Use sk.RBF."
        )
    return refuse_shift(name, similarity, "SaturatedCoverage")


class SaturatedCoverage(SetFunction):
    """f(A) = the sum over all rows i of min(u_i(A), alpha * u_i(V)), with u_i(A) the sum of s_ij.

    Nothing saturates unless `alpha` is below about 1 / K.
    """

    settings: ClassVar = {"similarity": _check_rbf, "alpha": checks.positive}

    def __init__(self, similarity: Similarity, alpha: float) -> None:
        self.similarity = similarity
        self.alpha = alpha

    def _cap(self, sums: Tensor) -> Tensor:
        return self.alpha * sums.sum(0)  # [K, R] -> [R]

    def per_class(self, batch: Batch) -> Tensor:
        def summarise(sums: Tensor, panel: range) -> Tensor:
            return torch.minimum(sums, self._cap(sums)).sum(1)

        return sum_over_panels(batch, self.similarity.phi, Reduction.SUM, summarise)

    def per_pair(self, batch: Batch) -> Tensor:
        def sides(sums: Tensor, panel: range) -> tuple[Tensor, Tensor, Tensor]:
            # Capping first changes no minimum. A row's term is then max(u_a + u_b - cap, 0),
            # which is the negative of min(-u_a, u_b - cap) + cap - u_b.
            cap = self._cap(sums)
            capped = torch.minimum(sums, cap)
            return -capped, capped - cap, cap - capped

        return -summed_minima(batch, self.similarity.phi, Reduction.SUM, sides)

    def total(self, batch: Batch, ti_weight: float, mi_weight: float = 0.0) -> Scalar:
        classes = len(batch.groups)

        def weigh(sums: Tensor, panel: range) -> Tensor:
            """Each minimum is its sum or the cap, so the value is linear once that is known."""
            cap = self._cap(sums)
            is_below = torch.lt(sums, cap, out=torch.empty_like(sums))
            saturated = classes - is_below.sum(0)
            if not mi_weight:
                return is_below.add_(saturated, alpha=self.alpha).mul_(ti_weight)
            # Whole counts cancel exactly, so a row's own class leaves no rounding on the others.
            partners = _partners_below(sums, cap)
            caps = (classes - 1) * saturated - (classes * (classes - 1) - partners.sum(0)) / 2
            information = partners.neg_().add_(is_below, alpha=classes - 1)
            weights = is_below.mul_(ti_weight).add_(information, alpha=mi_weight)
            return weights.add_(ti_weight * saturated + mi_weight * caps, alpha=self.alpha)

        return weighted_total(batch, batch, self.similarity.phi, Reduction.SUM, weigh)

    def correlation(self, batch: Batch) -> Scalar:
        """f(V) cancels one cap of each row, which may dwarf the rest, so neither is summed."""
        if self.alpha >= 1:
            return 0.0  # nothing saturates

        def weigh(sums: Tensor, panel: range) -> Tensor:
            is_below = torch.lt(sums, self._cap(sums), out=torch.empty_like(sums))
            return is_below.add_(len(sums) - 1 - is_below.sum(0), alpha=self.alpha)

        return weighted_total(batch, batch, self.similarity.phi, Reduction.SUM, weigh)

    def gains(self, task: Task) -> Gains:
        return _RoomGains(task, self.alpha)

    def pairs_to_select(self, task: Task) -> float:
        return len(task.rows) * (4 * len(task.rows) + 256 * task.picks)


def _partners_below(sums: Tensor, cap: Tensor) -> Tensor:
    """[K, R]: for each class, how many others stay below the cap together with it.

    The smaller sum decides each pair, so that rounding cannot count it from one side only.
    """
    ranked, order = sums.T.contiguous().sort(stable=True)
    # int32 and in-place steps keep these few tables from adding up to many.
    reach = torch.searchsorted(ranked, cap[:, None] - ranked, out_int32=True)  # falls with rank
    rank = torch.arange(len(sums), dtype=torch.int32, device=sums.device)
    smaller = torch.searchsorted(-reach, (-rank).repeat(len(reach), 1), out_int32=True)
    counts = reach.sub_(rank + 1).clamp_min_(0).add_(smaller.clamp_max_(rank))
    return ranked.scatter_(1, order, counts.to(ranked.dtype)).T


class _RoomGains(LazyGains):
    """The sum over rows i of min(s_ij, room_i), where room_i is what is left below the row's cap.

    With a query, only the part above the room that it would leave counts. A pick takes a little
    room from every row, so every gain becomes a bound.
    """

    def __init__(self, task: Task, alpha: float) -> None:
        super().__init__(task)
        self._columns, sums = Columns(task, task.rows), replace(task, candidates=task.rows).sums
        self._largest = task.similarity.phi.gain
        self._room = alpha * sums(task.rows) - (0 if task.given is None else sums(task.given))
        self._of_query = np.inf if task.query is None else sums(task.query)
        self._low, self._high = self._band()
        self.values = self._gains_of(task.candidates)
        self.set_bounds(np.zeros(len(self.values), bool))

    def _band(self) -> tuple[Floats, Floats]:
        """Between these, each row counts a similarity."""
        low, high = self._room - self._of_query, self._room
        return low.clip(0, self._largest), high.clip(0, self._largest)

    def _gains_of(self, candidates: Tensor) -> Floats:
        task, low, high = self.task, self._low, self._high
        rows = (low < high).nonzero()[0]
        return task.excess_sums(task.rows, rows, low[rows], high[rows], candidates)

    def add(self, pick: int) -> None:
        self._room = self._room - self._columns[pick]
        low, high = self._band()
        rise = (self._low - low).sum()
        if rise or (high != self._high).any():
            self.values += rise
            self.set_bounds(self.values > 0)
        self._low, self._high = low, high

    def exact(self, chosen: Integers) -> Floats:
        return self._gains_of(take(self.task.candidates, chosen))
