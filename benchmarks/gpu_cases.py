"""What `benchmarks.gpu` times: each call at each shape and precision, with its peers."""

from __future__ import annotations

import importlib.util
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import simkernels as sk
from benchmarks import keops, peers, peers_gpu
from benchmarks.shapes import Shape
from simkernels.cli import dense, dense_losses
from simkernels.cli.dense import DenseForm

Call = Callable[[Tensor, Tensor], Tensor]

SMALL, MEDIUM, LARGE = Shape(256, 128, 10), Shape(4096, 128, 100), Shape(16_384, 128, 100)
WIDE = Shape(4096, 768, 100, skewed=True)
SHAPES = (
    SMALL,
    Shape(1024, 384, 512, variant="clustered"),
    MEDIUM,
    WIDE,
    LARGE,
    Shape(16_384, 768, 1000, skewed=True),
    Shape(65_536, 128, 1000),
    Shape(65_536, 768, 100),
)
HUGE = Shape(1_000_000, 128, 1000)
# Past this a step's launches are hidden behind its kernels, and a graph would only hold memory.
MAX_ROWS_IN_A_GRAPH = 4096

_RBF, _INFO_NCE = sk.RBF(peers.TAU), sk.InfoNCELoss()
OURS: dict[str, Call] = {
    "GraphCutLoss": sk.GraphCutLoss(),
    "SupConLoss": sk.SupConLoss(),
    "FacilityLocationLoss": sk.FacilityLocationLoss(),
    "InfoNCELoss": lambda z, _: _INFO_NCE(*z.chunk(2)),
    "LogDetLoss": sk.LogDetLoss(),
    "graph_cut": partial(sk.total_information, sk.GraphCut(_RBF, lam=peers.LAM)),
    "facility_location": partial(sk.total_information, sk.FacilityLocation(_RBF)),
    "logdet": partial(sk.total_information, sk.LogDet(_RBF, jitter=peers.JITTER)),
}
_FIXED_FORMS = {
    "GraphCutLoss": (peers_gpu.cut, peers_gpu.cut_by_hand),
    "SupConLoss": (peers_gpu.contrast, peers_gpu.contrast_by_hand),
    "FacilityLocationLoss": (peers_gpu.cover, None),
}
_DENSE_FORMS = {
    "LogDetLoss": dense_losses.LOGDET,
    "graph_cut": DenseForm(peers.graph_cut),
    "facility_location": DenseForm(peers.facility_location, dense.maxima_layout),
    "logdet": DenseForm(peers.logdet_padded, dense.padded_classes),
}
_KEOPS = {"graph_cut": keops.graph_cut, "facility_location": keops.facility_location}


class Cell(NamedTuple):
    case: str
    shape: Shape
    precision: str  # bfloat16, float16, float32 or TF32

    def __str__(self) -> str:
        return f"{self.case}, {self.shape}, {self.precision}"

    def batch(self) -> tuple[Tensor, Tensor]:
        """Also sets torch's precision for float32 products."""
        is_tf32 = self.precision == "TF32"
        torch.set_float32_matmul_precision("high" if is_tf32 else "highest")
        return self.shape.batch("cuda", getattr(torch, "float32" if is_tf32 else self.precision))

    def peers(self) -> dict[str, Call]:
        if self.case in _DENSE_FORMS:
            form = _DENSE_FORMS[self.case]
            found = {
                # torch cannot factor a matrix in half precision.
                name: _in_float32(DenseForm(formula, form.layout))
                for name, formula in self._modes(form.formula).items()
            }
            has_keops = self.case in _KEOPS and importlib.util.find_spec("pykeops")
            if has_keops and self.shape.d <= keops.MAX_WIDTH:
                found["KeOps"] = _KEOPS[self.case]
            return found
        if self.case == "InfoNCELoss":
            return self._modes(partial(peers_gpu.matching, gain=1 / _INFO_NCE.temperature))
        sizes, loss = self.shape.class_sizes(), OURS[self.case]
        settings = {"recipe": loss.recipe(), "k": len(sizes), "largest": int(sizes.max())}
        formula, by_hand = _FIXED_FORMS[self.case]
        found = self._modes(partial(formula, **settings))
        if by_hand:
            modes = self._modes(partial(by_hand, **settings))
            del modes["eager"]
            for name, both in modes.items():
                found[f"by hand, {name}"] = partial(peers_gpu.WithGradient.apply, both)
        return found

    def _modes(self, formula: Callable[..., Any]) -> dict[str, Any]:
        modes = {"compiled": "default"}
        if self.shape.n <= MAX_ROWS_IN_A_GRAPH:
            modes["graph"] = "reduce-overhead"
        compile = partial(torch.compile, dynamic=False, fullgraph=True)
        compiled = {name: compile(_apart(formula), mode=mode) for name, mode in modes.items()}
        return {"eager": formula, **compiled}


def _in_float32(call: Call) -> Call:
    return lambda z, labels: call(z.float(), labels)


def _apart(formula: Callable[..., Any]) -> Callable[..., Any]:
    """With a code object of its own, so that a call checks no other shape's guards."""

    def call(*arguments: Any) -> Any:
        return formula(*arguments)

    return types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)


def cells() -> list[Cell]:
    fused = [*_FIXED_FORMS, "InfoNCELoss"]
    chosen = [Cell(case, shape, "bfloat16") for case in fused for shape in SHAPES]
    chosen += [Cell("LogDetLoss", shape, "bfloat16") for shape in (SMALL, MEDIUM, WIDE, LARGE)]
    chosen += [Cell(case, shape, "float32") for case in fused for shape in (SMALL, WIDE, LARGE)]
    chosen += [
        Cell(case, LARGE, precision) for case in fused[:2] for precision in ("float16", "TF32")
    ]
    measures = ("graph_cut", "facility_location", "logdet")
    return chosen + [Cell(case, shape, "float32") for case in measures for shape in (SMALL, LARGE)]
