"""Peak extra memory at sizes where one N x N matrix would take gigabytes."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.cases import CASES, Case, forward_and_backward
from benchmarks.memory import peak_extra_bytes
from benchmarks.shapes import Shape


def first_call_peak(
    name: str, shape: Shape, device: str, dtype: torch.dtype, threads: int
) -> int | None:
    """The peak of the first large call, so that buffers kept between calls are counted too."""
    torch.set_num_threads(threads)
    (ours,) = (case.ours for case in CASES if case.name == name)
    # A small call pages in the code and starts the threads, neither of which grows with N.
    forward_and_backward(ours, *replace(shape, n=256, k=10).batch(device, dtype))
    z, labels = shape.batch(device, dtype)

    return peak_extra_bytes(lambda: forward_and_backward(ours, z, labels), device)


@pytest.mark.parametrize(
    ("case", "shape"),
    [pytest.param(c, shape, id=f"{c.name}-{shape}") for c in CASES for shape in c.memory_shapes],
)
def test_memory(
    benchmark: BenchmarkFixture,
    case: Case,
    shape: Shape,
    device: str,
    dtype: torch.dtype,
    threads: int,
) -> None:
    def in_a_fresh_process() -> int | None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])  # so that torch is imported only once
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(first_call_peak, case.name, shape, device, dtype, threads).result()

    benchmark.group = f"{case.name} (memory)"
    peak = benchmark.pedantic(in_a_fresh_process, rounds=1)  # type: ignore[no-untyped-call]
    benchmark.extra_info.update(
        kind="memory",
        case=case.name,
        shape=vars(shape),
        peak_bytes=peak,
        input_bytes=shape.n * shape.d * dtype.itemsize,
    )
