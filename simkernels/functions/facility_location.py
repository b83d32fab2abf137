"""Facility location."""

from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.backends.panels import Weigh
from simkernels.batch import Batch, Scalar, upload
from simkernels.functions.base import SetFunction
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
