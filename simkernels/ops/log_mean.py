"""The logarithm of a mean RBF similarity between classes, exact however small the mean is."""

import math

import numpy as np
import torch
from torch import Tensor

from simkernels.backends import backend_for
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.backends.panels import panels
from simkernels.batch import Batch, Scalar, upload
from simkernels.ops.reductions import weighted_total
from simkernels.ops.retry import NeedsFloat64, known_to_fail
from simkernels.similarity import Kind, Phi

# Above the root of the smallest normal number, whatever underflowed is far too small to show.
_SMALLEST_MEAN = {dtype: torch.finfo(dtype).tiny ** 0.5 for dtype in (torch.float32, torch.float64)}


def log_mean_between_classes(
    batch: Batch,
    phi: Phi,
    reduction: Reduction,
    weights: PairWeights,
    scale: float,
    unit_length: bool,
) -> Scalar:
    """scale * log(`weighted_total`), for an RBF and weights that make it a mean over other classes.

    This must be an objective's first term, since it rescales `batch.grad` once the mean is known.
    """
    grad, smallest = batch.grad, _SMALLEST_MEAN[batch.rows.dtype]
    mean = weighted_total(batch, batch, phi, reduction, weights)
    # Unit rows are at most 2 apart. That usually settles it, with no wait for a GPU.
    may_underflow = not unit_length or math.exp(-4 * phi.decay) < smallest
    if may_underflow and known_to_fail(mean < smallest):
        if batch.rows.dtype != torch.float64:
            raise NeedsFloat64  # exponents this large magnify the rounding of the distances
        return _in_log_domain(batch, phi.decay, reduction, weights, scale)
    if not isinstance(mean, Tensor):
        mean = mean or math.nan  # only rows that are not finite can still give 0
    if grad is not None:
        grad.mul_(scale / mean)
    return scale * (mean.log() if isinstance(mean, Tensor) else math.log(mean))


def _in_log_domain(
    batch: Batch, decay: float, reduction: Reduction, weights: PairWeights, scale: float
) -> Tensor:
    """The same from the RBF's exponents: one pass for the value, and one for the gradient."""
    rows, groups, backend = batch.rows, batch.groups, backend_for(batch.rows)
    exponent = Phi(Kind.SQUARED_DISTANCE, -decay)
    reduction = Reduction.LOGSUMEXP if reduction == Reduction.SUM else reduction
    classes = upload(groups.classes(), rows)
    log_row, log_column = (upload(np.log(part), rows) for part in weights.arrays(batch, batch)[1:])

    def log_terms(table: Tensor, panel: range) -> Tensor:
        own = classes[panel.start : panel.stop]
        terms: Tensor = table + log_column[:, None] + log_row[own]
        return terms.scatter_(0, own[None], -math.inf)

    def log_sum(panel: range) -> Tensor:
        table = backend.class_reduce(batch, batch, exponent, reduction, panel)
        return log_terms(table.values, panel).logsumexp((0, 1))

    def shares(table: Tensor, panel: range) -> Tensor:
        return scale * (log_terms(table, panel) - log_mean).exp()

    pieces = panels(range(rows.shape[0]), len(groups), rows)
    log_mean: Tensor = torch.stack([log_sum(panel) for panel in pieces]).logsumexp(0)
    if batch.grad is not None:
        batch.grad.zero_()
        weighted_total(batch, batch, exponent, reduction, shares)
    return log_mean * scale
