"""The demo's timings: each loss beside the same formula in plain torch."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

from simkernels.cli.dense_losses import DEFAULT_LOSSES

Loss = Callable[[Tensor, Tensor], Tensor]

ROWS, WIDTH, CLASSES = 1024, 128, 100
# No compilation starts after this many seconds, so that a cold cache keeps the demo short.
COMPILE_BUDGET = 25.0


def step_seconds(loss_fn: Loss, z: Tensor, labels: Tensor) -> float:
    start = time.perf_counter()
    torch.autograd.grad(loss_fn(z, labels), z)
    return time.perf_counter() - start


def median_seconds(losses: list[Loss], z: Tensor, labels: Tensor) -> list[float]:
    """The losses take turns, so that a slow spell of the machine falls on all alike."""
    samples: list[list[float]] = [[] for _ in losses]
    for _ in range(4):
        for times, loss_fn in zip(samples, losses, strict=True):
            times += [step_seconds(loss_fn, z, labels) for _ in range(5)]
    return [statistics.median(times) for times in samples]


def compiles(loss_fn: Loss, z: Tensor, labels: Tensor) -> bool:
    """Make the first call, which compiles. On the CPU it fails without a C++ compiler."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's own
            step_seconds(loss_fn, z, labels)
    except torch._dynamo.exc.TorchDynamoException:
        return False
    return True


def speed_table(use_compile: bool, console: Console) -> Table:
    title = f"Forward and backward: {ROWS} rows of width {WIDTH} in {CLASSES} classes"
    table = Table("loss", title=title, box=box.ROUNDED)
    for heading in ("simkernels", "plain torch", "torch.compile"):
        table.add_column(heading, justify="right")
    z = torch.randn(ROWS, WIDTH, requires_grad=True)
    labels = torch.randperm(ROWS) % CLASSES
    deadline = time.monotonic() + COMPILE_BUDGET
    for ours, form in DEFAULT_LOSSES:
        name = type(ours).__name__
        contenders: list[Loss] = [ours, form]
        if use_compile and time.monotonic() > deadline:
            table.caption = "Compiling was slow. Run again for the rest: torch keeps a cache."
        elif use_compile:
            with console.status(f"Compiling the plain-torch form of {name}"):
                use_compile = compiles(compiled := form.compiled(), z, labels)
            if use_compile:
                contenders.append(compiled)
            else:
                table.caption = "torch.compile failed here. It needs a C++ compiler."
        own, *others = median_seconds(contenders, z, labels)
        cells = [f"{other * 1e3:.1f} ms ({other / own:.1f}×)" for other in others]
        table.add_row(name, f"{own * 1e3:.1f} ms", *cells, *["-"] * (2 - len(cells)))
    return table
