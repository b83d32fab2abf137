"""Times our call with pytest-benchmark, and its peers in between."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from pytest_benchmark.fixture import BenchmarkFixture

Step = Callable[[], object]

TURNS = 5
MAX_CALLS_PER_TURN = 100
# A slow peer this far behind the best cannot catch up through noise, so it gets one turn only.
OUTCLASSED = 3.0


def synchronised(step: Step, device: str) -> Step:
    """`step`, returning only once the device has finished it."""
    if device == "cpu":
        return step

    def run() -> None:
        step()
        torch.accelerator.synchronize()

    return run


def gemm(device: str, dtype: torch.dtype) -> tuple[Step, float]:
    """A matrix product large enough to run at the device's full rate, and its FLOP count."""
    n = 1024 if device == "cpu" else 8192
    a, b, out = torch.randn(3, n, n, device=device, dtype=dtype)
    return synchronised(lambda: torch.mm(a, b, out=out), device), 2.0 * n**3


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def time_in_turns(
    benchmark: BenchmarkFixture,
    ours: Step,
    peers: Mapping[str, Step],
    yardstick: Step,
    budget: float,
) -> tuple[dict[str, float], float]:
    """The median seconds of each peer and of `yardstick`. Ours are left in `benchmark`.

    Everyone takes turns, so that a slow spell of the machine falls on all alike. A turn is a
    burst of calls, as in a training loop, and lasts about `budget / TURNS` seconds.
    """

    def calls_per_turn(estimate: float) -> int:
        return max(1, min(MAX_CALLS_PER_TURN, int(budget / TURNS / estimate)))

    def burst(step: Step, estimate: float) -> list[float]:
        return [seconds(step) for _ in range(calls_per_turn(estimate))]

    def rough_seconds(step: Step) -> float:
        first = seconds(step)
        return first if first > budget / TURNS else min(seconds(step), seconds(step))

    estimates = {name: rough_seconds(step) for name, step in peers.items()}
    cutoff = max(budget, OUTCLASSED * min(estimates.values(), default=0))
    our_calls = calls_per_turn(rough_seconds(ours))
    samples: dict[str, list[float]] = {name: [] for name in peers}
    yardstick_samples: list[float] = []
    rounds = itertools.count()

    def let_the_others_run() -> None:
        turn, call = divmod(next(rounds), our_calls)
        if call:
            return
        for name, step in peers.items():
            if turn == 0 or estimates[name] < cutoff:
                samples[name] += burst(step, estimates[name])
        yardstick_samples.append(seconds(yardstick))

    benchmark.pedantic(ours, setup=let_the_others_run, rounds=TURNS * our_calls)  # type: ignore[no-untyped-call]
    medians = {name: statistics.median(times) for name, times in samples.items()}
    return medians, statistics.median(yardstick_samples)
