"""`simkernels check`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import typer
from rich import box
from rich.table import Table
from torch import Tensor

from simkernels.backends import backend_for, name_of, use_backend
from simkernels.backends.failures import describe_device
from simkernels.cli import check_cases
from simkernels.cli.check_cases import Call, Case
from simkernels.cli.info import environment
from simkernels.cli.output import plain_console, say
from simkernels.verify import samples
from simkernels.verify.comparison import Parts, converted, expect, outcome

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
WIDTH, ROWS_PER_CLASS = 128, 40
TIMED_ROWS = {"cpu": 1024, "cuda": 4096}
# No timing starts after this many seconds, so that a cold cache of kernels keeps the command short.
BUDGET = 100.0


@dataclass
class Row:
    case: Case
    dtype: torch.dtype
    errors: Parts | None = None
    complaint: str = ""
    seconds: tuple[float, float] | None = None  # ours, and plain torch's


def draw(case: Case, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The input and the labels, for rows of about unit length in classes that overlap."""
    generator, classes = torch.Generator().manual_seed(0), rows // ROWS_PER_CLASS
    labels = torch.randperm(rows, generator=generator) % classes
    centres, noise = torch.randn(2, rows, WIDTH, generator=generator)
    return case.prepare((centres[labels] + noise) / (2 * WIDTH) ** 0.5).to(dtype), labels


def compare(case: Case, dtype: torch.dtype, device: torch.device) -> Row:
    """The comparison that a first call on a GPU makes."""
    z, labels = draw(case, samples.ROWS, dtype)

    def call(z: Tensor) -> Tensor:
        return case.ours(z, labels.to(z.device))

    expectation = expect(call, [z], device)
    try:
        errors = expectation.errors(outcome(call, converted([z], device)))
    except Exception as error:  # the other calls may still work
        return Row(case, dtype, complaint=f"raised {type(error).__name__}: {error}")
    is_right = expectation.is_telling and expectation.allows(errors)
    return Row(case, dtype, errors, "" if is_right else "disagrees with float64")


def step_seconds(call: Call, z: Tensor, labels: Tensor) -> float:
    """Forward and backward, in the quickest of a few rounds. The first also warms up."""
    steps, rounds = 10 if z.is_cuda else 1, []
    upstream = torch.ones_like(call(z, labels))
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(steps):
            torch.autograd.grad(call(z, labels), z, upstream)
        if z.is_cuda:
            torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / steps)
    return min(rounds)


def time_both(case: Case, dtype: torch.dtype, device: torch.device) -> tuple[float, float]:
    z, labels = (part.to(device) for part in draw(case, TIMED_ROWS[device.type], dtype))
    z.requires_grad_()

    def widened(z: Tensor, labels: Tensor) -> Tensor:
        return case.plain(z.float(), labels)

    plain = step_seconds(widened, z, labels)
    if z.is_cuda and dtype != torch.float32:
        autocast: Callable[[Call], Call] = torch.autocast("cuda", dtype)
        with contextlib.suppress(RuntimeError):  # torch cannot factor in half precision
            plain = min(plain, step_seconds(autocast(widened), z, labels))
    return step_seconds(case.ours, z, labels), plain


def table_of(rows: list[Row]) -> Table:
    table = Table("call", "dtype", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("value", "gradient", "ours", "torch", "ratio", ""):
        table.add_column(heading, justify="right")
    for row in rows:
        errors = [f"{error:.0e}" for error in row.errors] if row.errors else ["-"] * 2
        times = ["-"] * 3
        if row.seconds:
            ours, plain = row.seconds
            times = [f"{ours * 1e3:.2f}", f"{plain * 1e3:.2f}", f"{plain / ours:.1f}x"]
        name = row.case.name if row.dtype == DTYPES[0] else ""
        table.add_row(name, _name(row.dtype), *errors, *times, "FAIL" if row.complaint else "ok")
    return table


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def run() -> None:
    deadline, console = time.monotonic() + BUDGET, plain_console()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    backend = name_of(backend_for(torch.empty(0, device=device)))
    say(", ".join(f"{name} {fact}" for name, fact in environment().items()))
    say(f"Checking the {backend!r} backend on {describe_device(device)}")
    # Chosen by name, so that a fault shows here and `reference` does not take over.
    with use_backend(backend):
        rows = [compare(case, dtype, device) for case in check_cases.CASES for dtype in DTYPES]
        for row in rows:
            if not row.complaint and time.monotonic() < deadline:
                try:
                    row.seconds = time_both(row.case, row.dtype, device)
                except Exception as error:
                    row.complaint = f"raised {type(error).__name__} while it was timed: {error}"
    console.print(table_of(rows))
    say(f"value, gradient: the relative error against float64, on {samples.ROWS} rows.")
    say(
        f"ours, torch: milliseconds forward and backward, on {TIMED_ROWS[device.type]} rows of "
        f"width {WIDTH}. Torch runs eagerly in float32"
        + (", or under autocast if that is quicker." if device.type == "cuda" else ".")
    )
    if any(not (row.seconds or row.complaint) for row in rows):
        say("Time ran out. Run again for the other timings: compiled kernels are kept.")
    failed = [row for row in rows if row.complaint]
    for row in failed:
        say(f"{row.case.name} in {_name(row.dtype)} {row.complaint}", stderr=True)
    if failed:
        say(f"{len(failed)} of {len(rows)} checks failed. Please report this output.", stderr=True)
        raise typer.Exit(1)
    say(f"All {len(rows)} checks passed.")
