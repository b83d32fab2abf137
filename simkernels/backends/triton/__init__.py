"""The contract on Triton kernels, for CUDA tensors. docs/gpu.md describes how they work."""

from functools import partial

from simkernels.backends.panels import excess_by_panels
from simkernels.backends.reference import pair_list
from simkernels.backends.triton.by_class import class_reduce, class_reduce_grad
from simkernels.backends.triton.by_row import row_reduce, row_reduce_grad
from simkernels.backends.triton.cholesky import cholesky_logdet
from simkernels.backends.triton.contrast import contrast
from simkernels.backends.triton.dense import pairwise, pairwise_grad
from simkernels.backends.triton.device import takes
from simkernels.backends.triton.logdet import ragged_logdet
from simkernels.backends.triton.losses import whole_loss
from simkernels.backends.triton.rows import gather, scatter
from simkernels.backends.triton.totals import weighted_total

__all__ = [
    "cholesky_logdet",
    "class_reduce",
    "class_reduce_grad",
    "contrast",
    "excess_sums",
    "gather",
    "pair_list",
    "pairwise",
    "pairwise_grad",
    "pairwise_streamed",
    "ragged_logdet",
    "row_reduce",
    "row_reduce_grad",
    "scatter",
    "takes",
    "weighted_total",
    "whole_loss",
]

pairwise_streamed = pairwise
excess_sums = partial(excess_by_panels, pairwise)
