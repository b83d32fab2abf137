"""Times the Triton backend on a GPU against its targets, and writes the table and the plot."""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import triton
from torch import Tensor

import simkernels as sk
from benchmarks import keops, peers, peers_contrastive, report
from benchmarks.gpu_syncs import count_syncs
from benchmarks.memory import peak_extra_bytes
from benchmarks.shapes import Shape
from simkernels.cli import dense, dense_losses
from simkernels.cli.dense import DenseForm

Call = Callable[[Tensor, Tensor], Tensor]

SHAPES = (
    Shape(256, 128, 10),
    Shape(4096, 128, 100),
    Shape(16_384, 128, 100),
    Shape(4096, 768, 100, skewed=True),
    Shape(4096, 128, 2048),
)
HUGE = Shape(1_000_000, 128, 1000)
# No new measurement starts after this many seconds, so that the whole run stays under 8 minutes.
DEADLINE = 380
# As in test_speed.py: the peers round worse than we promise, and a near tie may go either way.
VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 5e-3

METHOD = """\
Times are medians in milliseconds of forward plus backward through the public call, with the \
labels on the GPU and a wait after each call. The speed-up is over the fastest peer, all in \
float32 without TF32. "bf16" is our call on bfloat16 rows, and "TF32" is our call where torch \
allows TF32. Each float32 result is first checked against the `reference` backend in float64. \
"waits" counts our host synchronisations with the labels on the GPU and on the host."""


@dataclass(frozen=True)
class Case:
    name: str
    ours: Call
    peers: dict[str, Call]
    shapes: tuple[Shape, ...] = SHAPES[:2]
    runs_huge: bool = False


def cases() -> list[Case]:
    def total(f: sk.SetFunction) -> Call:
        return partial(sk.total_information, f)

    def rivals(form: DenseForm, lazy: Call) -> dict[str, Call]:
        found = {"KeOps": lazy} if importlib.util.find_spec("pykeops") else {}
        return {"eager": form, "compiled": form.compiled(), **found}

    rbf = sk.RBF(peers.TAU)
    cut = rivals(DenseForm(peers.graph_cut), keops.graph_cut)
    cover = rivals(DenseForm(peers.facility_location, dense.maxima_layout), keops.facility_location)
    padded = {"padded": DenseForm(peers.logdet_padded, dense.padded_classes)}
    supcon = sk.SupConLoss(peers_contrastive.TEMPERATURE)
    return [
        Case("graph_cut", total(sk.GraphCut(rbf, lam=peers.LAM)), cut, SHAPES, runs_huge=True),
        Case("facility_location", total(sk.FacilityLocation(rbf)), cover, SHAPES, runs_huge=True),
        Case("logdet", total(sk.LogDet(rbf, jitter=peers.JITTER)), padded, SHAPES),
        Case("GraphCutLoss", sk.GraphCutLoss(), {"eager": dense_losses.GRAPH_CUT}, runs_huge=True),
        Case(
            "FacilityLocationLoss",
            sk.FacilityLocationLoss(),
            {"eager": dense_losses.FACILITY_LOCATION},
        ),
        Case("LogDetLoss", sk.LogDetLoss(), {"padded": dense_losses.LOGDET}),
        Case("SupConLoss", supcon, {"eager": DenseForm(peers_contrastive.supcon)}),
    ]


def step(call: Call, z: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    value = call(z, labels)
    return value.detach(), torch.autograd.grad(value, z)[0]


def seconds(call: Call, z: Tensor, labels: Tensor) -> float:
    start = time.perf_counter()
    step(call, z, labels)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(call: Call, z: Tensor, labels: Tensor) -> float:
    seconds(call, z, labels)  # compiles, and drains the queue
    calls = min(200, max(3, int(0.2 / seconds(call, z, labels))))
    return statistics.median(seconds(call, z, labels) for _ in range(calls))


def check(got: tuple[Tensor, Tensor], want: tuple[Tensor, Tensor]) -> None:
    for ours, exact, tolerance in zip(
        got, want, (VALUE_TOLERANCE, GRADIENT_TOLERANCE), strict=True
    ):
        error = float((ours - exact).norm() / exact.norm())
        if not error <= tolerance:
            raise ArithmeticError(f"a result is off by {error:.1e}")


@contextmanager
def tf32_allowed() -> Iterator[None]:
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@dataclass
class Run:
    """The results so far. One measurement that fails does not cost the others."""

    timings: dict[str, list[report.Timing]] = field(default_factory=dict)
    speed_rows: dict[str, list[dict[str, str]]] = field(default_factory=dict)
    huge_rows: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ours_failed: bool = False
    start: float = field(default_factory=time.monotonic)

    def attempt(self, what: str, measure: Callable[[], None], *, ours: bool) -> None:
        elapsed = time.monotonic() - self.start
        if elapsed > DEADLINE:
            self.notes.append(f"{what}: left out, for lack of time")
            return
        print(f"{elapsed:4.0f} s  {what}", file=sys.stderr, flush=True)
        try:
            measure()
        except Exception as error:
            print(f"{what}: {error!r}", file=sys.stderr, flush=True)
            self.notes.append(f"{what}: failed with {repr(error)[:200]}")
            self.ours_failed |= ours

    def measure_speed(self, case: Case, shape: Shape) -> None:
        torch.compiler.reset()  # else a formula stops being compiled after its eighth shape
        z, labels = shape.batch("cuda")
        with sk.use_backend("reference"):
            want = step(case.ours, z.detach().double().requires_grad_(), labels)
        check(step(case.ours, z, labels), want)
        ours = median_seconds(case.ours, z, labels)
        half = median_seconds(case.ours, z.detach().bfloat16().requires_grad_(), labels)
        with tf32_allowed():
            tf32 = median_seconds(case.ours, z, labels)
        waits = [
            count_syncs(partial(step, case.ours, z, given)) for given in (labels, labels.cpu())
        ]
        peak = peak_extra_bytes(partial(step, case.ours, z, labels), "cuda")

        theirs: dict[str, float] = {}

        def measure_peer(name: str) -> None:
            check(step(case.peers[name], z, labels), want)
            theirs[name] = median_seconds(case.peers[name], z, labels)

        for name in case.peers:
            if name != "KeOps" or shape.d <= keops.MAX_WIDTH:
                what = f"{case.name}, {shape}, {name}"
                self.attempt(what, partial(measure_peer, name), ours=False)

        label = report.describe(vars(shape))
        times = {"ours": ours, "bf16": half, "TF32": tf32, **dict.fromkeys(case.peers), **theirs}
        self.speed_rows.setdefault(case.name, []).append(
            {
                "N, d, K": label,
                **{name: report.milliseconds(t) if t else "-" for name, t in times.items()},
                "speed-up": f"{min(theirs.values()) / ours:.1f}×" if theirs else "-",
                "waits": "{}, {}".format(*waits),
                "our MiB": report.mebibytes(peak),
            }
        )
        if theirs:
            timing = report.Timing(label, ours, theirs, [], None, peak, None)
            self.timings.setdefault(case.name, []).append(timing)

    def measure_huge(self, case: Case) -> None:
        z, labels = HUGE.batch("cuda")
        start = time.perf_counter()
        results: list[Tensor] = []
        peak = peak_extra_bytes(lambda: results.extend(step(case.ours, z, labels)), "cuda") or 0
        if not all(result.isfinite().all() for result in results):
            raise ArithmeticError("a result is not finite")
        self.huge_rows.append(
            {
                "Case": case.name,
                "N, d, K": report.describe(vars(HUGE)),
                "seconds": f"{time.perf_counter() - start:.1f}",
                "GB, with the input": f"{(peak + z.nbytes) / 1e9:.2f}",
            }
        )

    def markdown(self, picture: str | None) -> str:
        versions = f"torch {torch.__version__} and Triton {triton.__version__}"
        parts = [
            "# Speed and memory: cuda",
            f"Measured by `make bench-gpu` on {torch.cuda.get_device_name()}, with {versions}.",
            METHOD,
        ]
        if picture:
            parts.append(f"![Speed-up at each shape]({picture})")
        for name, rows in self.speed_rows.items():
            parts += [f"## {name}", report.table(rows)]
        if self.huge_rows:
            parts += ["## A million rows", report.table(self.huge_rows)]
        if self.notes:
            parts += ["## Not measured", "\n".join(f"- {note}" for note in self.notes)]
        return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.DOCS, help="the folder to write to")
    folder = parser.parse_args().out
    if not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of torch")

    run, chosen = Run(), cases()
    # The commonest shapes come first, in case time runs out.
    for shape in (*SHAPES[:3], HUGE, *SHAPES[3:]):
        for case in chosen:
            what = f"{case.name}, {shape}"
            if shape in case.shapes:
                run.attempt(what, partial(run.measure_speed, case, shape), ours=True)
            elif shape is HUGE and case.runs_huge:
                run.attempt(what, partial(run.measure_huge, case), ours=True)

    folder.mkdir(parents=True, exist_ok=True)
    page = run.markdown("cuda.png" if run.timings else None)
    (folder / "cuda.md").write_text(page, encoding="utf-8")
    print(page)
    if run.timings:
        report.plot(run.timings, folder / "cuda.png")
    sys.exit(run.ours_failed)


if __name__ == "__main__":
    main()
