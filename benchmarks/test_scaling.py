"""How our own time and memory change with the rows, the threads and the instruction set."""

from __future__ import annotations

import statistics
from dataclasses import replace
from functools import partial

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.cases import CASES, Case, forward_and_backward
from benchmarks.memory import peak_extra_bytes
from benchmarks.shapes import Shape
from benchmarks.timing import Step, gemm, seconds
from simkernels.backends import cpu

NAMES = ("GraphCutLoss", "FacilityLocationLoss", "LogDetLoss", "SupConLoss", "logdet")
SMALL = Shape(6554, 64, 160)
LARGE = replace(SMALL, n=65_536, k=1600)  # ten times the rows, in classes of the same size


def burst(step: Step) -> list[float]:
    """The times of at least two calls, and of as many as fit in 50 ms."""
    times = [seconds(step), seconds(step)]
    while sum(times) < 0.05:
        times.append(seconds(step))
    return times


def on_each_instruction_set(step: Step) -> dict[str, float]:
    times = {}
    for name in cpu.instruction_sets():
        with cpu.use_instruction_set(name):
            times[name] = statistics.median(burst(step))
    return times


def gain_of_a_second_thread(step: Step) -> float:
    times: dict[int, list[float]] = {1: [], 2: []}
    for threads in (1, 2) * 3:
        torch.set_num_threads(threads)
        times[threads] += burst(step)
    return statistics.median(times[1]) / statistics.median(times[2])


@pytest.mark.parametrize("case", [c for c in CASES if c.name in NAMES], ids=lambda c: c.name)
def test_scaling(benchmark: BenchmarkFixture, case: Case, device: str, dtype: torch.dtype) -> None:
    small, large = (
        partial(forward_and_backward, case.ours, *shape.batch(device, dtype))
        for shape in (SMALL, LARGE)
    )
    benchmark.group = f"{case.name} (scaling)"
    benchmark.pedantic(small, warmup_rounds=2, rounds=9)  # type: ignore[no-untyped-call]
    large_seconds: list[float] = []
    large_peak = peak_extra_bytes(lambda: large_seconds.append(seconds(large)), device)
    if large_seconds[0] < 1:  # a short call's first run is mostly page faults
        large_seconds[0] = statistics.median(seconds(large) for _ in range(9))
    benchmark.extra_info.update(
        kind="scaling",
        case=case.name,
        large_seconds=large_seconds[0],
        large_peak_of_input=(large_peak or 0) / (LARGE.n * LARGE.d * dtype.itemsize),
        instruction_sets=on_each_instruction_set(small) if device == "cpu" else {},
        second_thread=gain_of_a_second_thread(small),
        second_thread_gemm=gain_of_a_second_thread(gemm(device, dtype)[0]),
    )
