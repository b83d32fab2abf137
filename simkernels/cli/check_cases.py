"""What `simkernels check` runs: each loss and op, beside the same formula in plain torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import simkernels as sk
from simkernels.cli import dense, dense_contrastive, dense_ops
from simkernels.cli.dense import DenseForm
from simkernels.cli.dense_losses import DEFAULT_LOSSES

Call = Callable[[Tensor, Tensor], Tensor]


class Case(NamedTuple):
    name: str
    ours: Call
    plain: Call
    prepare: Callable[[Tensor], Tensor] = lambda z: z  # the input, from rows


def _gram_matrices(z: Tensor) -> Tensor:
    width = z.shape[1]
    stack = z[: len(z) // width * width].view(-1, width, width)
    return stack @ stack.mT + torch.eye(width)


_RBF = sk.RBF(dense_ops.TAU)
_INFONCE = sk.InfoNCELoss(dense_contrastive.TEMPERATURE, symmetric=True)
_MAXIMA = DenseForm(dense_ops.class_max, dense.maxima_layout)
_LOGDETS = DenseForm(dense_ops.class_logdets, dense.padded_classes)

CASES = (
    *(Case(type(loss).__name__, loss, form) for loss, form in DEFAULT_LOSSES),
    Case("SupConLoss", sk.SupConLoss(dense_contrastive.TEMPERATURE), dense_contrastive.supcon),
    Case(
        "InfoNCELoss",
        lambda z, labels: _INFONCE(*z.chunk(2)),
        lambda z, labels: dense_contrastive.infonce(*z.chunk(2)),
    ),
    Case("SIMLoss(GraphCut)", sk.SIMLoss(sk.GraphCut(_RBF, dense_ops.LAM)), dense_ops.graph_cut),
    Case(
        "SIMLoss(FacilityLocation)",
        sk.SIMLoss(sk.FacilityLocation(_RBF)),
        lambda z, labels: _MAXIMA(z, labels).sum(),
    ),
    Case(
        "SIMLoss(LogDet)",
        sk.SIMLoss(sk.LogDet(_RBF, dense_ops.JITTER)),
        lambda z, labels: _LOGDETS(z, labels).sum(),
    ),
    Case(
        "score.FacilityLocation",
        sk.score.FacilityLocation(),
        dense_contrastive.score_facility_location,
    ),
    Case("score.GraphCut", sk.score.GraphCut(), dense_contrastive.score_graph_cut),
    Case(
        "score.LogDet",
        sk.score.LogDet(),
        DenseForm(dense_contrastive.score_logdet, dense.padded_classes),
    ),
    Case(
        "pairwise_distances",
        lambda z, labels: sk.ops.pairwise_distances(*dense_ops.halves(z)),
        dense_ops.distances,
    ),
    Case(
        "pairwise_similarity",
        lambda z, labels: sk.ops.pairwise_similarity(z, similarity=_RBF),
        dense_ops.similarity,
    ),
    Case(
        "class_sums",
        partial(sk.ops.class_sums, similarity=_RBF),
        DenseForm(dense_ops.class_sums, dense.with_sizes),
    ),
    Case(
        "block_sums",
        partial(sk.ops.block_sums, similarity=_RBF),
        DenseForm(dense_ops.block_sums, dense.with_sizes),
    ),
    Case("class_max", partial(sk.ops.class_max, similarity=_RBF), _MAXIMA),
    Case(
        "class_logdet",
        partial(sk.ops.class_logdet, similarity=_RBF, jitter=dense_ops.JITTER),
        _LOGDETS,
    ),
    Case(
        "cholesky_logdet",
        lambda matrices, labels: sk.ops.cholesky_logdet(matrices),
        lambda matrices, labels: dense.logdet(matrices),
        _gram_matrices,
    ),
)
