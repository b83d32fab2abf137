"""Times the Triton backend on a GPU against plain torch, and writes the page of results.

Compiling the peers takes far longer than timing them. So several processes each prepare a share of
the cells, and once all are ready they take turns to time them.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

import simkernels as sk
from benchmarks import report
from benchmarks.gpu_cases import HUGE, MAX_ROWS_IN_A_GRAPH, OURS, Call, Cell, cells
from benchmarks.gpu_syncs import count_syncs
from benchmarks.memory import peak_extra_bytes

# Relative errors of value and gradient that mean a wrong formula. A near tie may go either way.
OUR_TOLERANCES, PEER_VALUE_TOLERANCE = (1e-4, 1e-2), 3e-2
# The dense forms of a batch this large take tens of GB, so few may run at once.
HEAVY_ROWS = 32_768

METHOD = f"""\
Times are medians in milliseconds of forward plus backward through the public call, with the \
labels on the GPU and a wait after each call. The peers take their products at the precision of \
the input, and their sums in float32. "graph" is `torch.compile(mode="reduce-overhead")`, which \
is run up to N = {MAX_ROWS_IN_A_GRAPH}, and "by hand" is the faster compiled mode of a formula \
with a hand-written gradient, which saves one of three products. The speed-up is over the \
fastest of all these. "error" is the relative error of the gradient against float64, ours and \
that of the fastest peer; for facility location it includes near ties that went the other way. \
"waits" counts our host synchronisations, and "MiB" is our peak memory beside the input."""


@dataclass
class Result:
    cell: Cell
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    waits: int = 0
    peak_bytes: int | None = None

    @property
    def best_peer(self) -> str | None:
        return min(self.seconds.keys() - {"ours"}, key=self.seconds.get, default=None)

    def attempt(self, name: str, measure: Callable[[], None]) -> None:
        """One measurement that fails does not cost the others."""
        if name in self.failures:
            return
        try:
            measure()
        except torch.OutOfMemoryError:
            self.failures[name] = "out of memory"
        except Exception as error:
            self.failures[name] = repr(error)[:200]
        torch.cuda.empty_cache()

    def row(self) -> dict[str, str]:
        def fastest(prefix: str) -> str:
            found = [time for name, time in self.seconds.items() if name.startswith(prefix)]
            return report.milliseconds(min(found)) if found else "-"

        best, names = self.best_peer, ("ours", "eager", "compiled", "graph", "by hand")
        return {
            "N, d, K": report.describe(vars(self.cell.shape)),
            "precision": self.cell.precision,
            **{name: fastest(name) for name in names},
            "speed-up": f"{self.seconds[best] / self.seconds['ours']:.1f}×" if best else "-",
            "error": ", ".join(f"{self.errors[name]:.0e}" for name in ("ours", best) if name),
            "waits": str(self.waits),
            "MiB": report.mebibytes(self.peak_bytes),
        }


def step(call: Call, z: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    torch.compiler.cudagraph_mark_step_begin()
    value = call(z, labels)
    return value.detach(), torch.autograd.grad(value, z)[0]


def seconds(call: Call, z: Tensor, labels: Tensor) -> float:
    start = time.perf_counter()
    step(call, z, labels)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(call: Call, z: Tensor, labels: Tensor) -> float:
    warm = min(seconds(call, z, labels) for _ in range(3))  # a graph records on its second call
    calls = min(300, max(3, int(0.06 / warm)))
    return statistics.median(seconds(call, z, labels) for _ in range(calls))


def prepare(cell: Cell) -> tuple[Result, dict[str, Call]]:
    """Compiles each form by a first call, and checks that call against float64."""
    result, forms = Result(cell), {"ours": OURS[cell.case], **cell.peers()}
    z, labels = cell.batch()
    with sk.use_backend("reference"):
        want = step(forms["ours"], z.detach().double().requires_grad_(), labels)

    def check(name: str) -> None:
        value, gradient = step(forms[name], z, labels)
        off = float((value - want[0]).abs() / want[0].abs().clamp_min(1))
        error = result.errors[name] = float((gradient - want[1]).norm() / want[1].norm())
        is_right = off <= OUR_TOLERANCES[0] and error <= OUR_TOLERANCES[1]
        if not (is_right if name == "ours" else off <= PEER_VALUE_TOLERANCE):
            raise ArithmeticError(f"the value is off by {off:.1e} and the gradient by {error:.1e}")

    if cell.shape.n >= HEAVY_ROWS:
        del forms["eager"]  # it holds several N x N arrays in float32
    for name in forms:
        result.attempt(name, partial(check, name))
    return result, forms


def measure(result: Result, forms: dict[str, Call]) -> None:
    z, labels = result.cell.batch()

    def time_form(name: str) -> None:
        result.seconds[name] = median_seconds(forms[name], z, labels)
        if name == "ours":
            result.waits = count_syncs(partial(step, forms[name], z, labels))
            result.peak_bytes = peak_extra_bytes(partial(step, forms[name], z, labels), "cuda")

    for name in forms:
        result.attempt(name, partial(time_form, name))


def work(share: list[Cell], heavy: Any, ready: Any, turn: Any, results: Any) -> None:
    torch.set_num_threads(1)
    prepared = []
    try:
        for cell in share:
            with heavy if cell.shape.n >= HEAVY_ROWS else contextlib.nullcontext():
                prepared.append(prepare(cell))
                torch.cuda.empty_cache()
            print(f"prepared {cell}", file=sys.stderr, flush=True)
    finally:
        ready.wait()
        with turn:
            for result, forms in prepared:
                measure(result, forms)
                print(result, file=sys.stderr, flush=True)
                results.append(result)
        ready.wait()  # a process that ends disturbs the GPU


def run(chosen: list[Cell], processes: int) -> list[Result]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = get_context("spawn")
    # Each process starts on a heavy cell at a different time.
    order = sorted(chosen, key=lambda cell: -cell.shape.n)
    shares = [order[index::processes] for index in range(processes)]
    shares = [share[index // 2 :] + share[: index // 2] for index, share in enumerate(shares)]
    with context.Manager() as manager:
        results = manager.list()
        shared = context.Semaphore(2), context.Barrier(processes), context.Lock(), results
        workers = [context.Process(target=work, args=(share, *shared)) for share in shares]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return sorted(results, key=lambda result: chosen.index(result.cell))


def huge_row(case: str) -> dict[str, str]:
    z, labels = Cell(case, HUGE, "bfloat16").batch()
    outputs: list[Tensor] = []
    start = time.perf_counter()
    peak = peak_extra_bytes(lambda: outputs.extend(step(OURS[case], z, labels)), "cuda") or 0
    if not all(output.isfinite().all() for output in outputs):
        raise ArithmeticError(f"{case} is not finite on a million rows")
    return {
        "Case": case,
        "N, d, K": report.describe(vars(HUGE)),
        "seconds, first call": f"{time.perf_counter() - start:.1f}",
        "GB, with the input": f"{(peak + z.nbytes) / 1e9:.2f}",
    }


def markdown(results: list[Result], huge_rows: list[dict[str, str]]) -> str:
    versions = f"torch {torch.__version__} and Triton {triton.__version__}"
    parts = [
        "# Speed and memory: cuda",
        f"Measured by `make bench-gpu` on {torch.cuda.get_device_name()}, with {versions}.",
        METHOD,
    ]
    for case in OURS:
        timed = [r for r in results if r.cell.case == case and "ours" in r.seconds]
        if timed:
            parts += [f"## {case}", report.table([result.row() for result in timed])]
    if huge_rows:
        parts += ["## A million rows in bfloat16", report.table(huge_rows)]
    if notes := [f"- {r.cell}, {name}: {why}" for r in results for name, why in r.failures.items()]:
        parts += ["## Not measured", "\n".join(notes)]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.DOCS, help="the folder to write to")
    parser.add_argument("--only", default="", help="text that a cell's name must contain")
    parser.add_argument("--processes", type=int, default=min(14, os.cpu_count() or 1))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of torch")

    chosen = [cell for cell in cells() if options.only in str(cell)]
    results = run(chosen, min(options.processes, len(chosen)))
    losses = [case for case in OURS if case.endswith("Loss") and not options.only]
    page = markdown(results, [huge_row(case) for case in losses])
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "cuda.md").write_text(page, encoding="utf-8")
    print(page)
    sys.exit(len(results) < len(chosen) or any("ours" in result.failures for result in results))


if __name__ == "__main__":
    main()
