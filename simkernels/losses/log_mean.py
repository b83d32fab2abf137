"""The logarithm of a mean RBF similarity between classes, exact however small the mean is."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from simkernels.backends import backend_for
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.backends.panels import Weigh, fixed_weights, larger_rows, panels
from simkernels.batch import Batch, Scalar
from simkernels.objectives.call import Shard
from simkernels.objectives.sides import Sides
from simkernels.ops.reductions import weighted_total
from simkernels.ops.retry import NeedsFloat64, known_to_fail
from simkernels.similarity import Kind, Phi

# Above the root of the smallest normal number, whatever underflowed is far too small to show.
_SMALLEST_MEAN = {dtype: torch.finfo(dtype).tiny ** 0.5 for dtype in (torch.float32, torch.float64)}


def log_mean_between_classes(
    batch: Sides,
    phi: Phi,
    reduction: Reduction,
    weights: PairWeights,
    scale: float,
    unit_length: bool,
) -> Scalar:
    """scale * log(`weighted_total`), for an RBF and weights that make it a mean over other classes.

    This must be an objective's first term, since it rescales the gradients once the mean is known.
    """
    smallest = _SMALLEST_MEAN[batch.rows.dtype]
    mean = batch.weighted_total(phi, reduction, weights)
    # Unit rows are at most 2 apart. That usually settles it, with no wait for a GPU.
    may_underflow = not unit_length or math.exp(-4 * phi.decay) < smallest
    if may_underflow and known_to_fail(mean < smallest):
        if batch.rows.dtype != torch.float64:
            raise NeedsFloat64  # exponents this large magnify the rounding of the distances
        return _in_log_domain(batch, phi.decay, reduction, weights, scale)
    if not isinstance(mean, Tensor):
        mean = mean or math.nan  # only rows that are not finite can still give 0
    for grad in batch.grads:
        grad.mul_(scale / mean)
    return scale * (mean.log() if isinstance(mean, Tensor) else math.log(mean))


def _in_log_domain(
    batch: Sides, decay: float, reduction: Reduction, weights: PairWeights, scale: float
) -> Tensor:
    """The same from the RBF's exponents: one pass for the value, and one for the gradient."""
    rows, shard, exponent = batch.rows, batch.shard or Shard(), Phi(Kind.SQUARED_DISTANCE, -decay)
    by_class = Reduction.LOGSUMEXP if reduction == Reduction.SUM else reduction

    def log_sums(side: Batch, weigh: Weigh) -> Iterator[Tensor]:
        for panel in panels(range(len(rows)), len(side.groups), larger_rows(batch, side)):
            table = backend_for(rows).class_reduce(batch, side, exponent, by_class, panel).values
            yield (table + weigh(table, panel).log()).logsumexp((0, 1))

    def shares(weigh: Weigh, factor: float, table: Tensor, panel: range) -> Tensor:
        return factor * scale * (table + weigh(table, panel).log() - log_mean).exp()

    for grad in batch.grads:
        grad.zero_()
    with batch.parts(reduction) as parts:
        weighed = [
            (side, factor, fixed_weights(batch, side, batch.weights_with(side, weights)))
            for side, factor in parts
            if len(side.groups)
        ]
        own = [log_sum for side, _, weigh in weighed for log_sum in log_sums(side, weigh)]
        by_shard = rows.new_zeros(shard.size)
        by_shard[shard.place] = torch.stack(own).logsumexp(0) if own else -math.inf
        log_mean: Tensor = batch.total(by_shard).logsumexp(0)
        for side, factor, weigh in weighed if batch.grads else []:
            weighted_total(batch, side, exponent, by_class, partial(shares, weigh, factor))
    return log_mean * scale
