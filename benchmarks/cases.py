"""What is timed. To add a benchmark, add a `Case` to `FLOAT32_CASES`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from pytorch_metric_learning.losses import SupConLoss
from torch import Tensor

import simkernels as sk
from benchmarks import peers, peers_by_hand, peers_information, peers_two_sets
from benchmarks.peers_two_sets import TwoSetForm
from benchmarks.shapes import (
    BFLOAT16_SHAPES,
    LOSS_SHAPES,
    MEASURE_SHAPES,
    MEMORY_SHAPES,
    OP_SHAPES,
    PAIR_SHAPES,
    REFERENCE_SHAPES,
    SHAPES,
    Shape,
)
from simkernels.cli import dense, dense_contrastive, dense_losses, dense_ops
from simkernels.cli.dense import DenseForm

Call = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    """Our call, and the calls in torch that give the same result."""

    name: str
    ours: Call
    peers: Mapping[str, Call]
    # The FLOP that no implementation avoids, given the shape and the share of pairs visited.
    floor: Callable[[Shape, float], float] | None = None
    shapes: Sequence[Shape] = SHAPES
    # Sizes at which only our memory is measured, each in a process of its own.
    memory_shapes: Sequence[Shape] = ()
    # Other calls of ours, timed in the same turns. Their results are not compared.
    companions: Mapping[str, Call] = field(default_factory=dict)
    inputs: Callable[[Shape, str, torch.dtype], tuple[Tensor, ...]] = Shape.batch
    # Whether the peers can take bfloat16 products. The others widen such rows first.
    autocasts: bool = False


def forward_and_backward(call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
    value, leaves = call(*inputs), [part for part in inputs if part.requires_grad]
    return value.detach(), *torch.autograd.grad(value.sum() if value.ndim else value, leaves)


def compiled(form: Callable) -> Callable:
    if isinstance(form, DenseForm | TwoSetForm):
        return form.compiled()
    return torch.compile(form, dynamic=False, fullgraph=True)


def eager_and_compiled(form: Call) -> dict[str, Call]:
    return {"eager": form, "compiled": compiled(form)}


def by_hand(form: Callable, compiles: bool = True) -> dict[str, Call]:
    forms = {"by hand": form} | ({"by hand, compiled": compiled(form)} if compiles else {})
    return {name: peers_by_hand.differentiable(each) for name, each in forms.items()}


def gram_flop(shape: Shape) -> float:
    return 2.0 * shape.n**2 * shape.d


def symmetric_floor(shape: Shape, pairs: float) -> float:
    """The similarities, and one product with them for the gradient."""
    return (pairs + 1) * gram_flop(shape)


def facility_location_floor(shape: Shape, pairs: float) -> float:
    """The distances, and a multiply-add into both rows of each winning pair."""
    return pairs * gram_flop(shape) + 4.0 * shape.n * shape.k * shape.d


def references_floor(products: int, shape: Shape, pairs: float) -> float:
    return products * 2.0 * shape.n * shape.m * shape.d


def infonce_floor(shape: Shape, pairs: float) -> float:
    """The logits, and a product for each set that needs a gradient."""
    return 3 * gram_flop(shape) + references_floor(2, shape, pairs)


def logdet_floor(shape: Shape, pairs: float) -> float:
    """As graph cut within each class, and n^3 to factor and invert its block."""
    sizes = shape.class_sizes().double()
    return float(((pairs + 1) * 2 * sizes**2 * shape.d + sizes**3).sum())


RBF, SUPCON = sk.RBF(peers.TAU), sk.SupConLoss(dense_contrastive.TEMPERATURE)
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


def with_references(
    loss: torch.nn.Module, products: int, form: TwoSetForm, both: Callable | None = None
) -> Case:
    return Case(
        f"{type(loss).__name__} with ref_emb",
        lambda z, labels, rows, names: loss(z, labels, ref_emb=rows, ref_labels=names),
        eager_and_compiled(form) | (by_hand(TwoSetForm(both)) if both else {}),
        partial(references_floor, products),
        REFERENCE_SHAPES,
        inputs=Shape.with_references,
        autocasts=True,
    )


def supcon_with_bank() -> Case:
    """A full bank. It stores nothing, so that every call is the same."""
    bank_of = cache(lambda size: sk.MemoryBank(SUPCON, size).eval())

    def ours(z: Tensor, labels: Tensor, rows: Tensor, names: Tensor) -> Tensor:
        bank = bank_of(len(rows))
        bank.rows, bank.labels = rows, names
        return bank(z, labels)

    return Case(
        "SupConLoss in a MemoryBank",
        ours,
        eager_and_compiled(TwoSetForm(peers_two_sets.supcon_with_bank)),
        partial(references_floor, 2),
        REFERENCE_SHAPES[:2],
        inputs=Shape.with_references,
        autocasts=True,
    )


def infonce(name: str, symmetric: bool, form: Call, shapes: Sequence[Shape]) -> Case:
    return Case(
        name,
        sk.InfoNCELoss(dense_contrastive.TEMPERATURE, symmetric),
        eager_and_compiled(form) | by_hand(partial(peers_by_hand.infonce, symmetric=symmetric)),
        infonce_floor,
        shapes,
        inputs=Shape.pairs,
        autocasts=True,
    )


def in_bfloat16(case: Case) -> Case:
    peers = {name: peer for name, peer in case.peers.items() if name != "pytorch-metric-learning"}
    name = f"{case.name} in bfloat16"
    return replace(case, name=name, peers=peers, shapes=BFLOAT16_SHAPES, memory_shapes=())


LOSSES = (
    Case(
        "GraphCutLoss",
        sk.GraphCutLoss(),
        eager_and_compiled(dense_losses.GRAPH_CUT)
        | by_hand(DenseForm(peers_by_hand.graph_cut_loss, dense.with_sizes)),
        symmetric_floor,
        LOSS_SHAPES,
        MEMORY_SHAPES[-1:],
        autocasts=True,
    ),
    Case(
        "FacilityLocationLoss",
        sk.FacilityLocationLoss(),
        eager_and_compiled(dense_losses.FACILITY_LOCATION)
        | by_hand(DenseForm(peers_by_hand.facility_location_loss, dense.with_sizes), False),
        facility_location_floor,
        LOSS_SHAPES,
        MEMORY_SHAPES[-1:],
        autocasts=True,
    ),
    Case(
        "SupConLoss",
        SUPCON,
        eager_and_compiled(DenseForm(dense_contrastive.supcon))
        | by_hand(DenseForm(peers_by_hand.supcon, dense.with_sizes))
        | {"pytorch-metric-learning": SupConLoss(dense_contrastive.TEMPERATURE)},
        symmetric_floor,
        SHAPES[::3] + LOSS_SHAPES[1:],
        MEMORY_SHAPES[-1:],
        autocasts=True,
    ),
    infonce("InfoNCELoss", False, peers_two_sets.infonce, (*PAIR_SHAPES, REFERENCE_SHAPES[0])),
)

FLOAT32_CASES = (
    *LOSSES,
    Case(
        "LogDetLoss",
        sk.LogDetLoss(),
        eager_and_compiled(dense_losses.LOGDET)
        | by_hand(DenseForm(peers_by_hand.logdet_loss, dense.with_sizes), False),
        shapes=LOSS_SHAPES,
    ),
    infonce("InfoNCELoss, symmetric", True, dense_contrastive.infonce, PAIR_SHAPES),
    with_references(
        sk.GraphCutLoss(), 2, TwoSetForm(peers_two_sets.graph_cut), peers_by_hand.graph_cut_against
    ),
    with_references(
        sk.FacilityLocationLoss(),
        1,
        TwoSetForm(peers_two_sets.facility_location, dense.maxima_layout),
    ),
    with_references(SUPCON, 2, TwoSetForm(peers_two_sets.supcon), peers_by_hand.supcon_against),
    supcon_with_bank(),
    Case(
        "graph_cut",
        partial(sk.total_information, GRAPH_CUT),
        eager_and_compiled(DenseForm(peers.graph_cut)) | by_hand(peers_by_hand.graph_cut),
        symmetric_floor,
        memory_shapes=MEMORY_SHAPES[::3],
        autocasts=True,
    ),
    Case(
        "facility_location",
        partial(sk.total_information, FACILITY_LOCATION),
        eager_and_compiled(DenseForm(peers.facility_location, dense.maxima_layout))
        | by_hand(DenseForm(peers_by_hand.facility_location, dense.with_sizes), False),
        facility_location_floor,
        memory_shapes=MEMORY_SHAPES,
        autocasts=True,
    ),
    Case(
        "logdet",
        partial(sk.total_information, sk.LogDet(RBF, jitter=peers.JITTER)),
        {
            "loop": peers.logdet_loop,
            "bucketed": peers.logdet_bucketed,
            "padded": LOGDET_PADDED,
            "padded, compiled": LOGDET_PADDED.compiled(),
        },
        logdet_floor,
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
        loop=peers.score_logdet_loop,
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

CASES = (*FLOAT32_CASES, *map(in_bfloat16, LOSSES))
