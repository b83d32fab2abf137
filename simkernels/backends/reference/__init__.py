"""The contract in plain torch, for any device. It favours clarity over speed."""

from functools import partial

from torch import Tensor

from simkernels.backends.contract import Recipe
from simkernels.backends.panels import excess_by_panels
from simkernels.backends.reference.contrast import contrast
from simkernels.backends.reference.logdet import cholesky_logdet, ragged_logdet
from simkernels.backends.reference.pairs import pairwise, pairwise_grad
from simkernels.backends.reference.reductions import (
    class_reduce,
    class_reduce_grad,
    row_reduce,
    row_reduce_grad,
    weighted_total,
)
from simkernels.backends.reference.rows import gather, scatter
from simkernels.similarity import Phi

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


def takes(tensor: Tensor) -> bool:
    return True


def whole_loss(z: Tensor, recipe: Recipe) -> None:
    """With the labels on the host, a loss is its terms one after another."""


def pair_list(x: Tensor, y: Tensor, phi: Phi, capacity: int) -> None:
    """Lists pay only where products are dear, which is on a CPU."""
