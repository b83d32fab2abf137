"""Graph cut."""

from typing import ClassVar

from torch import Tensor

from simkernels import checks
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.batch import Batch, Floats, Scalar, upload
from simkernels.functions.base import SetFunction
from simkernels.functions.gains import Columns, Gains, SummedGains, Task, usual_size
from simkernels.ops.by_class import summed_blocks
from simkernels.ops.reductions import class_totals, weighted_total
from simkernels.similarity import Similarity, check_similarity


class GraphCut(SetFunction):
    """f(A) = lam * (the sum of s over A x V) - (the sum of s over A x A).

    Its mutual information is the sum of s over A x B.
    """

    settings: ClassVar = {"similarity": check_similarity, "lam": checks.non_negative}
    loss_name = "GraphCutLoss"

    def __init__(self, similarity: Similarity, lam: float = 1.0) -> None:
        self.similarity = similarity
        self.lam = lam

    def per_class(self, batch: Batch) -> Tensor:
        own, other = class_totals(batch, self.similarity.phi)  # [K], [K]
        counts = batch.groups.counts
        shifts = self.similarity.shift * counts * (self.lam * len(batch.rows) - counts)
        return (self.lam - 1) * own + self.lam * other + upload(shifts, own)

    def per_pair(self, batch: Batch) -> Tensor:
        return summed_blocks(self.similarity, batch)

    def total(self, batch: Batch, ti_weight: float, mi_weight: float = 0.0) -> Scalar:
        within, between = ti_weight * (self.lam - 1), ti_weight * self.lam + mi_weight / 2
        return self._pair_total(batch, within, between)

    def correlation(self, batch: Batch) -> Scalar:
        """All that f(V) leaves is the pairs that cross classes, whatever lam is."""
        return self._pair_total(batch, 0.0, 1.0)

    def gains(self, task: Task) -> Gains:
        return _CutGains(task, self.lam)

    def pairs_to_select(self, task: Task) -> float:
        if task.query is not None:
            return len(task.rows) * len(task.query)
        first = 0 if self.similarity.phi.has_closed_sums else len(task.rows) / 2
        return len(task.rows) * (first + 2 * task.picks)

    def _pair_total(self, batch: Batch, within: float, between: float) -> Scalar:
        """The sum of s over ordered pairs, with one weight within classes and one between."""
        total = weighted_total(
            batch, batch, self.similarity.phi, Reduction.SUM, PairWeights(within, between)
        )
        if not self.similarity.shift:
            return total
        pairs_within = int(batch.groups.counts @ batch.groups.counts)
        pairs_between = len(batch.rows) ** 2 - pairs_within
        return total + self.similarity.shift * (within * pairs_within + between * pairs_between)


class _CutGains(SummedGains):
    """lam * s(j, V) - 2 s(j, A) - s(j, j). With a query it is s(j, Q), whatever was picked."""

    def __init__(self, task: Task, lam: float) -> None:
        super().__init__(task)
        self._columns, shift = Columns(task, task.candidates), task.similarity.shift

        def sums(rows: Tensor) -> Floats:
            return task.sums(rows) + shift * len(rows)

        if task.query is not None:
            self.values = sums(task.query)
            return
        self.values = -task.own_similarities(task.candidates) - shift
        self.scale = usual_size(task.own_similarities(task.rows[:: 1 + len(task.rows) // 64]))
        if lam:
            self.values += lam * sums(task.rows)
        if task.given is not None:
            self.values -= 2 * sums(task.given)

    def add(self, pick: int) -> None:
        if self.task.query is None:
            self.values -= 2 * (self._columns[pick] + self.task.similarity.shift)
