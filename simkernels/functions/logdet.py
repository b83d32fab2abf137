"""The log-determinant of a set's similarities."""

import math
from collections.abc import Callable
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends.precision import for_full_products
from simkernels.batch import Batch, Integers, Scalar, upload
from simkernels.functions.by_unions import UnionFunction
from simkernels.functions.conditioning import (
    Conditioning,
    factor_bytes,
    likely_order,
    room_for_factors,
)
from simkernels.functions.gains import Gains, Task, lookahead, take
from simkernels.functions.pairs.class_pairs import PairFunction, pair_matrix, pair_sum
from simkernels.functions.pairs.coupling import coupled_correlation, coupled_pairs
from simkernels.functions.pairs.unions import (
    blocks_of_matrix,
    column_products,
    union_namer,
    unions_are_flat,
    unions_are_tall,
)
from simkernels.ops.dense import pairwise
from simkernels.ops.entry import through_autograd
from simkernels.ops.logdet import (
    Namer,
    check_positive_definite,
    class_logdets,
    logdet_total,
    singular,
    stack_logdets,
)
from simkernels.ops.retry import NeedsFloat64, known_to_fail
from simkernels.similarity import Kind, Similarity


class LogDet(UnionFunction):
    """f(A) = logdet(S_A + jitter * I), for the similarities S_A among the rows of A.

    Its information is a difference of log-determinants, which is all rounding between classes that
    lie far apart. Such a call runs again in float64, and if need be in a form with no difference.
    """

    settings: ClassVar = {"similarity": check_positive_definite, "jitter": checks.non_negative}
    loss_name = "LogDetLoss"

    def __init__(self, similarity: Similarity, jitter: float = 1e-3) -> None:
        self.similarity = similarity
        self.jitter = jitter

    def per_class(self, batch: Batch, name: Namer | None = None) -> Tensor:
        return class_logdets(batch, self.similarity.phi, self.jitter, name)

    def class_total(self, batch: Batch, weight: float, name: Namer | None = None) -> Scalar:
        return logdet_total(batch, self.similarity.phi, self.jitter, weight, name)

    def per_pair(self, batch: Batch) -> Tensor:
        alone, unions = self.sets(batch)
        information = alone[:, None] + alone - unions
        sizes = alone.detach().abs() + upload(batch.groups.counts, alone)
        is_lost = (information < self._least_share(batch) * (sizes[:, None] + sizes)).triu(1)
        if not _needs_coupling(batch, is_lost):
            return information
        pairs = coupled_pairs(batch, self.similarity.phi, self.jitter, is_lost.numpy(force=True))
        return torch.where(is_lost, pair_matrix(pairs), information)

    def total(self, batch: Batch, ti_weight: float, mi_weight: float = 0.0) -> Scalar:
        others = len(batch.groups) - 1
        # Total information of this weight outweighs the rounding of the other term.
        if abs(ti_weight) >= self._least_share(batch) * abs(mi_weight) * others:
            return super().total(batch, ti_weight, mi_weight)

        def coupled(batch: Batch) -> Tensor:
            return mi_weight * pair_sum(coupled_pairs(batch, self.similarity.phi, self.jitter))

        information = self._difference(
            batch,
            mi_weight * others,
            lambda batch: self.set_totals(batch, mi_weight * others, -mi_weight),
            lambda: through_autograd(batch, coupled),
        )
        return information + super().total(batch, ti_weight)

    def correlation(self, batch: Batch) -> Scalar:
        def terms(batch: Batch) -> tuple[Scalar, Scalar]:
            # V comes first, so that a batch past a size limit is refused before any work.
            whole = self.class_total(batch.merged(), -1.0)
            return self.class_total(batch, 1.0), whole

        if len(batch.groups) == 1:
            return 0.0
        return self._difference(
            batch, 1.0, terms, lambda: coupled_correlation(batch, self.similarity.phi, self.jitter)
        )

    def _difference(
        self,
        batch: Batch,
        class_weight: float,
        terms: Callable[[Batch], tuple[Scalar, Scalar]],
        coupled: Callable[[], Scalar],
    ) -> Scalar:
        """The sum of the classes' term and the unions', or `coupled` if too little is left."""
        # A float32 call starts afresh, but one in float64 has to take the terms' gradient back.
        is_wide = batch.rows.dtype == torch.float64
        before = batch.grad.clone() if is_wide and batch.grad is not None else None
        alone, together = terms(batch)
        value, size = alone + together, cast(Scalar, abs(alone / class_weight)) + len(batch.rows)
        if not _needs_coupling(batch, value / class_weight < self._least_share(batch) * size):
            return value
        if batch.grad is not None and before is not None:
            batch.grad.copy_(before)
        return coupled()

    def _least_share(self, batch: Batch) -> float:
        """The smallest difference that is trusted, as a share of |f| plus the number of rows."""
        if batch.rows.dtype == torch.float64:
            return 1e-5
        # With RBF the float32 gradient's error measured 3e-8 to 1e-6, over that share. With a dot
        # product it grows only as the share's root, and the value is the first to go.
        return 2e-4 if self.similarity.phi.kind == Kind.DOT else 2e-3

    def has_shortcut(self, batch: Batch) -> bool:
        return unions_are_flat(batch) or self._adds_products(batch)

    def _adds_products(self, batch: Batch) -> bool:
        return self.similarity.phi.kind == Kind.DOT and self.jitter > 0 and unions_are_tall(batch)

    def shortcut(self, batch: Batch) -> tuple[Tensor, PairFunction]:
        groups, width = batch.groups, batch.rows.shape[1]
        if not self._adds_products(batch):
            matrix = pairwise(self.similarity.phi, for_full_products(batch.rows))
            return blocks_of_matrix(groups, matrix.to(batch.rows.dtype), self.jitter)

        def values(products: Tensor, a: Integers, b: Integers) -> Tensor:
            """A union's Z^T Z is the sum of its classes'."""
            matrices = products.index_select(0, upload(a, products))
            matrices += products.index_select(0, upload(b, products))
            name = union_namer(groups, a, b)
            logdets = stack_logdets(matrices, lambda pair: singular(name(pair), self.jitter))
            sizes = groups.counts[a] + groups.counts[b]
            return logdets + upload((sizes - width) * np.log(self.jitter), logdets)

        products = column_products(batch.rows, groups, self.jitter / 2)
        return self.per_class(batch), PairFunction(
            values, products, np.full(len(groups), width * width // 2 + 1)
        )

    def gains(self, task: Task) -> Gains:
        if (size := _factors_size(task)) > room_for_factors(task):
            raise torch.OutOfMemoryError(
                f"To pick {task.picks:,} of {len(task.candidates):,} rows, LogDet needs a factor "
                f"of {size / 1e9:,.2f} GB, which is over half of the memory. LogDet(Cosine()), "
                "FacilityLocation and GraphCut need none."
                + " With exact=False it is smaller."
                * (len(task.candidates) > 20 * task.picks)
            )
        return _VolumeGains(task, self.jitter)

    @property
    def selects_in_float64(self) -> bool:
        """A variance is what many subtractions leave, and only the jitter bounds it below."""
        phi = self.similarity.phi
        return phi.kind != Kind.RBF or self.jitter < phi.gain / 4

    def pairs_to_select(self, task: Task) -> float:
        if _factors_size(task) > room_for_factors(task):
            return math.inf
        return 2 * len(task.rows) * sum(_member_counts(task))


def _needs_coupling(batch: Batch, is_lost: Tensor | bool) -> bool:
    """On a GPU this is read with the factorisations' own checks, and so adds no wait."""
    if not known_to_fail(is_lost):
        return False
    if batch.rows.dtype != torch.float64:
        raise NeedsFloat64
    return True


def _member_counts(task: Task) -> list[int]:
    """The most rows in the set, and in the set with the query if there is one."""
    count = task.picks + (0 if task.given is None else len(task.given))
    return [count] if task.query is None else [count, count + len(task.query)]


def _factors_size(task: Task) -> int:
    return sum(factor_bytes(task, members) for members in _member_counts(task))


# Their covariances with each other are found for every block.
_MOST_RIVALS = 256


class _VolumeGains(Gains):
    """The logarithm of each candidate's variance given the set, less that given the query too."""

    def __init__(self, task: Task, jitter: float) -> None:
        super().__init__(task)
        self._jitter, self._sets = (
            jitter,
            [Conditioning(task, jitter, n) for n in _member_counts(task)],
        )
        self._places: dict[int, int] = {}
        self._left = task.picks - 1
        # A variance is rounded as the largest is, and may be as small as the jitter.
        largest = task.own_similarities(task.rows).max()
        self._condition = 1 + min(largest / max(jitter, 1e-300), 1e6)
        for name, rows, sets in (
            ("given", task.given, self._sets),
            ("query", task.query, self._sets[1:]),
        ):
            for block in () if rows is None else rows.split(lookahead(task)):
                for each in sets:
                    each.covariances(block)
                    each.prepare(np.arange(len(block)))
                for place in range(len(block)):
                    self._admit(sets, place, name)
        self._update()

    def add(self, pick: int) -> None:
        if pick not in self._places:
            self._prepare(pick)
        self._admit(self._sets, self._places[pick], "the picks")
        self._left -= 1
        self._update()

    def _prepare(self, pick: int) -> None:
        """A row that is prepared in vain costs as much as a pick, so the best few try it out."""
        task, most = self.task, min(lookahead(self.task), self._left)
        rivals = np.unique(task.likely(pick, min(4 * lookahead(task), _MOST_RIVALS)))
        block, has_all = take(task.rows, rivals), task.candidates.is_set_to(task.rows)
        covariances = [each.covariances(block, rivals if has_all else None) for each in self._sets]
        scores = np.zeros(len(rivals)) if task.scores is None else task.scores[rivals]
        slack = self.slack(self.values.max(initial=0))
        order = likely_order(covariances, scores, int(rivals.searchsorted(pick)), most, slack)
        for each in self._sets:
            each.prepare(order)
        self._places = dict(zip(rivals[order].tolist(), range(len(order)), strict=True))

    def _admit(self, sets: list[Conditioning], place: int, name: str) -> None:
        if not all(each.admit(place) for each in sets):
            raise ValueError(singular(name, self._jitter))

    def _update(self) -> None:
        least = max(self._jitter, 1e-300)  # no variance is below it, except by rounding
        logs = [np.log(np.maximum(each.variances, least)) for each in self._sets]
        self.values = logs[0] if len(logs) == 1 else logs[0] - logs[1]

    def slack(self, best: float) -> float:
        return max(2**-48, torch.finfo(self.task.rows.dtype).eps) * (self._condition + abs(best))
