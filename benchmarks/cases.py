"""What is timed. To add a benchmark, add a `Case` to `CASES`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from pytorch_metric_learning.losses import SupConLoss
from torch import Tensor

import simkernels as sk
from benchmarks import peers, peers_information
from benchmarks.shapes import LOSS_SHAPES, MEASURE_SHAPES, MEMORY_SHAPES, OP_SHAPES, SHAPES, Shape
from simkernels.cli import dense, dense_contrastive, dense_losses, dense_ops
from simkernels.cli.dense import DenseForm

Call = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Case:
    """Our call on `(z, labels)`, and the plain-torch calls that give the same result."""

    name: str
    ours: Call
    peers: Mapping[str, Call]
    # The FLOP that no implementation avoids, given the shape and the share of pairs visited.
    floor: Callable[[Shape, float], float] | None = None
    shapes: Sequence[Shape] = SHAPES
    # Sizes at which only our memory is measured, each in a process of its own.
    memory_shapes: Sequence[Shape] = ()
    # Peers that are more than autograd on the formula, and so get a ratio of their own.
    hand_tuned: Sequence[str] = ()
    # Other calls of ours, timed in the same turns. Their results are not compared.
    companions: Mapping[str, Call] = field(default_factory=dict)


def forward_and_backward(call: Call, z: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    value = call(z, labels)
    (gradient,) = torch.autograd.grad(value.sum() if value.ndim else value, z)
    return value.detach(), gradient


def eager_and_compiled(form: DenseForm) -> dict[str, Call]:
    return {"eager": form, "compiled": form.compiled()}


def gram_flop(shape: Shape) -> float:
    return 2.0 * shape.n**2 * shape.d


def graph_cut_floor(shape: Shape, pairs: float) -> float:
    """The similarities, and one product with them for the gradient."""
    return (pairs + 1) * gram_flop(shape)


def facility_location_floor(shape: Shape, pairs: float) -> float:
    """The distances, and a multiply-add into both rows of each winning pair."""
    return pairs * gram_flop(shape) + 4.0 * shape.n * shape.k * shape.d


def supcon_floor(shape: Shape, pairs: float) -> float:
    """As graph cut, after a pass for each row's logsumexp."""
    return (2 * pairs + 1) * gram_flop(shape)


def logdet_floor(shape: Shape, pairs: float) -> float:
    """As graph cut within each class, and n^3 to factor and invert its block."""
    sizes = shape.class_sizes().double()
    return float(((pairs + 1) * 2 * sizes**2 * shape.d + sizes**3).sum())


RBF = sk.RBF(peers.TAU)
LOGDET_PADDED = DenseForm(peers.logdet_padded, dense.padded_classes)

GRAPH_CUT, FACILITY_LOCATION = sk.GraphCut(RBF, lam=peers.LAM), sk.FacilityLocation(RBF)


def against(
    name: str, ours: Call, shapes: Sequence[Shape], *form: Callable, **others: Call
) -> Case:
    """A case whose peers are one `DenseForm`, eager and compiled, and any `others`."""
    return Case(name, ours, eager_and_compiled(DenseForm(*form)) | others, shapes=shapes)


def both_terms(name: str, f: sk.SetFunction) -> Case:
    alone = {"TI alone": sk.SIMLoss(f)}
    return Case(name, sk.SIMLoss(f, mi_weight=0.5), {}, shapes=MEASURE_SHAPES, companions=alone)


def information(name: str, f: sk.SetFunction, *form: Callable) -> Case:
    return against(name, partial(sk.mutual_information, f), MEASURE_SHAPES, *form)


def total(name: str, f: sk.SetFunction, *form: Callable) -> Case:
    return against(name, partial(sk.total_information, f), MEASURE_SHAPES, *form)


def class_op(op: Callable, *form: Callable, **settings: float) -> Case:
    return against(op.__name__, partial(op, similarity=RBF, **settings), OP_SHAPES, *form)


CASES = (
    Case(
        "graph_cut",
        partial(sk.total_information, GRAPH_CUT),
        eager_and_compiled(DenseForm(peers.graph_cut)),
        graph_cut_floor,
        memory_shapes=MEMORY_SHAPES[::3],
    ),
    Case(
        "facility_location",
        partial(sk.total_information, FACILITY_LOCATION),
        {
            **eager_and_compiled(DenseForm(peers.facility_location, dense.maxima_layout)),
            "hand-tuned": peers.HandTunedFacilityLocation.apply,
        },
        facility_location_floor,
        memory_shapes=MEMORY_SHAPES,
        hand_tuned=["hand-tuned"],
    ),
    Case(
        "logdet",
        partial(sk.total_information, sk.LogDet(RBF, jitter=peers.JITTER)),
        {
            "loop": peers.logdet_loop,
            "padded": LOGDET_PADDED,
            "padded, compiled": LOGDET_PADDED.compiled(),
        },
        logdet_floor,
    ),
    Case(
        "GraphCutLoss",
        sk.GraphCutLoss(),
        eager_and_compiled(dense_losses.GRAPH_CUT),
        graph_cut_floor,
        LOSS_SHAPES,
        MEMORY_SHAPES[-1:],
    ),
    Case(
        "FacilityLocationLoss",
        sk.FacilityLocationLoss(),
        eager_and_compiled(dense_losses.FACILITY_LOCATION),
        facility_location_floor,
        LOSS_SHAPES,
        MEMORY_SHAPES[-1:],
    ),
    Case(
        "LogDetLoss",
        sk.LogDetLoss(),
        eager_and_compiled(dense_losses.LOGDET),
        shapes=LOSS_SHAPES,
    ),
    Case(
        "SupConLoss",
        sk.SupConLoss(dense_contrastive.TEMPERATURE),
        eager_and_compiled(DenseForm(dense_contrastive.supcon))
        | {"pytorch-metric-learning": SupConLoss(dense_contrastive.TEMPERATURE)},
        supcon_floor,
        memory_shapes=MEMORY_SHAPES[-1:],
        hand_tuned=["pytorch-metric-learning"],
    ),
    against(
        "score.FacilityLocation",
        sk.score.FacilityLocation(),
        LOSS_SHAPES,
        dense_contrastive.score_facility_location,
    ),
    against("score.GraphCut", sk.score.GraphCut(), LOSS_SHAPES, dense_contrastive.score_graph_cut),
    against(
        "score.LogDet",
        sk.score.LogDet(),
        LOSS_SHAPES,
        dense_contrastive.score_logdet,
        dense.padded_classes,
    ),
    information("gcmi", GRAPH_CUT, peers_information.gcmi),
    information("flqmi", FACILITY_LOCATION, peers_information.flqmi, dense.maxima_layout),
    information(
        "flvmi", sk.FacilityLocation(RBF, mi="flvmi"), peers_information.flvmi, dense.maxima_layout
    ),
    information(
        "logdet_mi", sk.LogDet(RBF, peers.JITTER), peers_information.logdet_mi, dense.padded_classes
    ),
    total(
        "soft_facility_location",
        sk.FacilityLocation(RBF, peers_information.TEMPERATURE),
        peers_information.soft_facility_location,
        dense.with_sizes,
    ),
    total(
        "saturated_coverage",
        sk.SaturatedCoverage(RBF, peers_information.ALPHA),
        peers_information.saturated_coverage,
        dense.with_sizes,
    ),
    total(
        "covariance_logdet",
        sk.CovarianceLogDet(peers_information.COVARIANCE_JITTER),
        peers_information.covariance_logdet,
        dense.padded_classes,
    ),
    both_terms("graph_cut_with_mi", GRAPH_CUT),
    both_terms("facility_location_with_mi", FACILITY_LOCATION),
    Case(
        "pairwise_distances",
        lambda z, labels: sk.ops.pairwise_distances(*dense_ops.halves(z)),
        {"cdist": dense_ops.distances},
        shapes=OP_SHAPES,
    ),
    against(
        "pairwise_similarity",
        lambda z, labels: sk.ops.pairwise_similarity(z, similarity=RBF),
        OP_SHAPES,
        dense_ops.similarity,
    ),
    class_op(sk.ops.class_sums, dense_ops.class_sums, dense.with_sizes),
    class_op(sk.ops.block_sums, dense_ops.block_sums, dense.with_sizes),
    class_op(sk.ops.class_max, dense_ops.class_max, dense.maxima_layout),
    class_op(
        sk.ops.class_logdet, dense_ops.class_logdets, dense.padded_classes, jitter=peers.JITTER
    ),
    Case(
        "cholesky_logdet",
        lambda z, labels: sk.ops.cholesky_logdet(peers.as_matrices(z)),
        {"cholesky": peers.cholesky_logdet},
        shapes=OP_SHAPES,
    ),
)
