"""What is timed. To add a benchmark, add a `Case` to `CASES`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import simkernels as sk
from benchmarks import peers
from benchmarks.shapes import LOSS_SHAPES, MEMORY_SHAPES, SHAPES, Shape
from simkernels.cli import dense, dense_losses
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


def logdet_floor(shape: Shape, pairs: float) -> float:
    """As graph cut within each class, and n^3 to factor and invert its block."""
    sizes = shape.class_sizes().double()
    return float(((pairs + 1) * 2 * sizes**2 * shape.d + sizes**3).sum())


RBF = sk.RBF(peers.TAU)
LOGDET_PADDED = DenseForm(peers.logdet_padded, dense.padded_classes)

CASES = (
    Case(
        "graph_cut",
        partial(sk.total_information, sk.GraphCut(RBF, lam=peers.LAM)),
        eager_and_compiled(DenseForm(peers.graph_cut)),
        graph_cut_floor,
        memory_shapes=MEMORY_SHAPES,
    ),
    Case(
        "facility_location",
        partial(sk.total_information, sk.FacilityLocation(RBF)),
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
        {
            "loop": dense_losses.LOGDET_LOOP,
            "padded": dense_losses.LOGDET,
            "padded, compiled": dense_losses.LOGDET.compiled(),
        },
        shapes=LOSS_SHAPES,
    ),
)
