"""Forward plus backward of every case, beside its peers and the floor."""

from __future__ import annotations

from functools import partial

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import simkernels as sk
from benchmarks.cases import CASES, Case, forward_and_backward
from benchmarks.memory import peak_extra_bytes
from benchmarks.shapes import Shape
from benchmarks.timing import gemm, synchronised, time_in_turns

# Wider than the promised 1e-5 and 1e-4, which the test suite holds: the peers round worse, and a
# near-tied maximum may go to either row. A wrong formula still misses these by far.
VALUE_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 5e-3


def assert_agrees(name: str, got: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> None:
    tolerances = {"value": VALUE_TOLERANCE, "gradient": GRADIENT_TOLERANCE}
    for (what, tolerance), ours, exact in zip(tolerances.items(), got, expected, strict=True):
        error = float((ours - exact).norm() / exact.norm())
        assert error <= tolerance, f"{name}: the {what} is off by {error:.1e}"


@pytest.mark.parametrize(
    ("case", "shape"),
    [pytest.param(c, shape, id=f"{c.name}-{shape}") for c in CASES for shape in c.shapes],
)
def test_speed(
    benchmark: BenchmarkFixture,
    pytestconfig: pytest.Config,
    case: Case,
    shape: Shape,
    device: str,
    dtype: torch.dtype,
) -> None:
    torch.compiler.reset()  # else a formula stops being compiled after its eighth shape
    z, labels = shape.batch(device, dtype)
    calls = {"ours": case.ours, **({} if pytestconfig.getoption("no_peers") else case.peers)}

    with sk.use_backend("reference"):
        expected = forward_and_backward(case.ours, z.detach().double().requires_grad_(), labels)
    for name, call in calls.items():
        assert_agrees(name, forward_and_backward(call, z, labels), expected)

    steps = {
        name: synchronised(partial(forward_and_backward, call, z, labels), device)
        for name, call in {**calls, **case.companions}.items()
    }
    ours = steps.pop("ours")
    product, product_flop = gemm(device, dtype)
    benchmark.group = case.name
    peer_seconds, product_seconds = time_in_turns(
        benchmark, ours, steps, product, pytestconfig.getoption("seconds")
    )

    rate = product_flop / product_seconds
    pairs = 0.5 if device == "cpu" else 1.0  # only the CPU kernels use the symmetry of S
    best = min(peer_seconds, key=peer_seconds.__getitem__, default=None)
    benchmark.extra_info.update(
        kind="speed",
        shape=vars(shape),
        peer_seconds=peer_seconds,
        hand_tuned=[*case.hand_tuned, *case.companions],
        gemm_flops=rate,
        floor_seconds=case.floor(shape, pairs) / rate if case.floor else None,
        peak_bytes=peak_extra_bytes(ours, device),
        best_peer_peak_bytes=peak_extra_bytes(steps[best], device) if best else None,
    )
