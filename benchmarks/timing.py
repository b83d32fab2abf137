"""Times our call with pytest-benchmark, and its peers in between."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from threadpoolctl import threadpool_limits
from torch.nn.functional import linear

Step = Callable[[], object]

_CPU_SIDE = 1024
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
    n = _CPU_SIDE if device == "cpu" else 8192
    a, b, out = torch.randn(3, n, n, device=device, dtype=dtype)
    return synchronised(lambda: torch.mm(a, b, out=out), device), 2.0 * n**3


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


@functools.cache
def product_rates(device: str, dtype: torch.dtype, threads: int) -> dict[str, float]:
    """Each library's best FLOP/s in a large product. On some CPUs torch's is half the best."""
    own, flop = gemm(device, dtype)
    steps = {"torch": own}
    if device == "cpu" and dtype != torch.bfloat16:
        a, b, out = torch.randn(3, _CPU_SIDE, _CPU_SIDE, dtype=dtype)
        if dtype == torch.float32 and torch.backends.mkldnn.is_available():
            steps["oneDNN"] = functools.partial(linear, a.to_mkldnn(), b.to_mkldnn())
        steps["NumPy"] = functools.partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy())
    with threadpool_limits(threads, "blas"):
        rates = {name: flop / min(seconds(step) for _ in range(30)) for name, step in steps.items()}
    time.sleep(0.5)  # NumPy's threads spin for a while
    return rates


def time_in_turns(
    benchmark: BenchmarkFixture,
    ours: Step,
    peers: Mapping[str, Step],
    budget: float,
) -> dict[str, float]:
    """The median seconds of each peer. Ours are left in `benchmark`.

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
    rounds = itertools.count()

    def let_the_others_run() -> None:
        turn, call = divmod(next(rounds), our_calls)
        if call:
            return
        for name, step in peers.items():
            if turn == 0 or estimates[name] < cutoff:
                samples[name] += burst(step, estimates[name])

    benchmark.pedantic(ours, setup=let_the_others_run, rounds=TURNS * our_calls)  # type: ignore[no-untyped-call]
    return {name: statistics.median(times) for name, times in samples.items()}
