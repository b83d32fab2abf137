"""What a loss's formula sees: its rows, their columns, and sums over all shards."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from simkernels.backends.closed_forms import widened
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.batch import Batch, Groups, Scalar, group, upload
from simkernels.objectives.call import Call
from simkernels.ops.reductions import weighted_total
from simkernels.similarity import Phi


class Sides(Batch):
    """A batch of rows i, with the further sets of its call.

    Arrays by class follow `row_classes` or `column_classes`, which cover all shards.
    """

    def __init__(self, sets: Sequence[Batch], call: Call | None = None) -> None:
        super().__init__(sets[0].rows, sets[0].groups, sets[0].grad, scales=sets[0].scales)
        self.shard = shard = call.shard if call else None
        self.is_within = not call or call.pairing == "within"
        self.peers = sets[len(sets) // 2 :] if shard and shard.has_peers else []
        self.others = sets[1:]
        self.row_classes = self.groups if not shard or shard.classes is None else shard.classes
        #: A learned temperature's gradient. None if it needs none.
        self.slope: Scalar | None = None

    @property
    def columns(self) -> list[Batch]:
        if self.is_within:
            return [self, *(side for side in self.others if len(side.groups))]
        return [side for side in self.others if side not in self.peers[:1]]

    @property
    def column_classes(self) -> Groups:
        if self.is_within and (self.peers or not self.others):
            return self.row_classes
        return Groups.union([side.groups for side in self.columns])

    @property
    def grads(self) -> list[Tensor]:
        return [side.grad for side in (self, *self.others) if side.grad is not None]

    def total[Part: (Tensor, Scalar)](self, part: Part) -> Part:
        """The sum over shards. Every shard must ask for it, whatever rows it has."""
        if self.shard is None:
            return part
        whole = torch.as_tensor(part, dtype=torch.float64).to(self.rows.device, copy=True)
        self.shard.add_up(whole)
        return whole

    @contextlib.contextmanager
    def parts(self, reduction: Reduction) -> Iterator[list[tuple[Batch, float]]]:
        """Sides of columns whose reductions add up, each with a factor for its gradient.

        A class's maximum needs all its columns in one side. A sum within one set must have
        symmetric weights. A row's pairs with another shard then give it half of its gradient, so
        they count twice, and no gradient has to travel.
        """
        if reduction == Reduction.MAX:
            with joined(self.columns) as columns:
                yield [(columns, 1.0)]
        elif self.is_within and self.peers:
            yield [(self, 1.0), (Batch(self.peers[0].rows, self.peers[0].groups), 2.0)]
        else:
            yield [(side, 1.0) for side in self.columns]

    def weights_with(self, side: Batch, weights: PairWeights) -> PairWeights:
        """Those of this shard's classes and that side's."""
        own, row = (self.row_classes.select(part, self.groups) for part in weights[:2])
        return PairWeights(own, row, self.column_classes.select(weights.column, side.groups))

    def weighted_total(self, phi: Phi, reduction: Reduction, weights: PairWeights) -> Scalar:
        """`reductions.weighted_total` of all shards' rows against all columns."""
        if not (self.others or self.shard):
            return weighted_total(self, self, phi, reduction, weights)
        total: Scalar = 0.0
        with self.parts(reduction) as parts:
            for side, factor in parts:
                own = self.weights_with(side, weights)
                total += weighted_total(self, side, phi.times(factor), reduction, own) / factor
        return self.total(total)

    def note_slope(self, factor: float, of_distances: bool = False) -> None:
        """Sets `slope` to `factor` times the growth of the terms so far, as all rows are scaled.

        A temperature acts as such a scale, so its gradient needs no kernel.
        """
        if self.slope is None:
            return
        centre = self.rows.new_zeros(())
        if of_distances:  # any centre will do, and one near the rows keeps their digits
            centre = (self.total(self.rows.sum(0)) / self.row_classes.offsets[-1]).to(centre)
        growth: Scalar = sum(
            widened((side.rows - centre).mul_(side.grad).sum(1)).sum()
            for side in (self, *self.others)
            if side.grad is not None
        )
        self.slope = factor * self.total(growth)


@contextlib.contextmanager
def joined(sides: Sequence[Batch]) -> Iterator[Batch]:
    """The sides as one. At the end, what was added to its gradient goes to theirs."""
    if len(sides) == 1:
        yield sides[0]
        return
    like = sides[0].rows
    order, groups = group(np.concatenate([y.groups.labels.repeat(y.groups.counts) for y in sides]))
    by_side = upload(order.argsort(kind="stable"), like).split([len(y.rows) for y in sides])
    rows = like.new_empty(len(order), like.shape[1])
    for side, places in zip(sides, by_side, strict=True):
        rows.index_copy_(0, places, side.rows)
    grad = torch.zeros_like(rows) if any(side.grad is not None for side in sides) else None
    yield Batch(rows, groups, grad)
    for side, places in zip(sides, by_side, strict=True):
        if grad is not None and side.grad is not None:
            side.grad += grad.index_select(0, places)
