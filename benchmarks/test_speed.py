"""Forward plus backward of every case, beside its peers and the floor."""

from __future__ import annotations

import contextlib
from functools import partial

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor
from torch._inductor.exc import InductorError

import simkernels as sk
from benchmarks.cases import CASES, Call, Case, forward_and_backward
from benchmarks.memory import peak_extra_bytes
from benchmarks.shapes import Shape
from benchmarks.sweep import sweep
from benchmarks.timing import gemm, synchronised, time_in_turns

# Wider than the promised 1e-5 and 1e-4, which the test suite holds: the peers round worse, and a
# near-tied maximum may go to either row. A wrong formula still misses these by far.
VALUE_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 5e-3


def disagreement(got: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> str | None:
    tolerances = {"value": VALUE_TOLERANCE, "gradient": GRADIENT_TOLERANCE}
    for (what, tolerance), ours, exact in zip(tolerances.items(), got, expected, strict=False):
        error = float((ours - exact).norm())
        if not error <= tolerance * float(exact.norm()):
            return f"the {what} is off by {error:.1e} in {float(exact.norm()):.1e}"
    return None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.getoption
    fixed = [(case, shape) for case in CASES for shape in case.shapes]
    drawn = sweep(option("sweep_seed"), option("sweep_rounds"))
    metafunc.parametrize(
        ("case", "shape"),
        [
            pytest.param(case, shape, id=f"{'sweep-' * bool(shape.variant)}{case.name}-{shape}")
            for case, shape in (*fixed, *drawn)
        ],
    )


def as_variant(call: Call, variant: str, is_ours: bool) -> Call:
    if variant == "bfloat16" and not is_ours:  # for the same float32 sums
        return lambda z, labels: call(z.float(), labels)
    if variant == "compiled" and is_ours:
        return torch.compile(call, fullgraph=True)
    if variant == "views" and is_ours:
        return lambda z, labels: call(z.view(len(z) // 2, 2, -1), labels[::2])
    return call


@torch.no_grad()
def forward_only(call: Call, z: Tensor, labels: Tensor) -> tuple[Tensor]:
    return (call(z, labels),)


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
    calls = {name: as_variant(call, shape.variant, name == "ours") for name, call in calls.items()}
    run = forward_only if shape.variant == "no_grad" else forward_and_backward
    if shape.variant == "one_thread":
        torch.set_num_threads(1)

    if pytestconfig.getoption("compile_only"):
        with contextlib.suppress(InductorError):
            for name, call in calls.items():
                if "compiled" in (shape.variant if name == "ours" else name):
                    run(call, z, labels)
        pytest.skip("compiled")

    with sk.use_backend("reference"):
        expected = run(case.ours, z.detach().double().requires_grad_(), labels)
    for name, call in list(calls.items()):
        try:
            fault = disagreement(run(call, z, labels), expected)
        except InductorError:
            if name == "ours":
                raise
            del calls[name]  # the compiler fails on some degenerate shapes
            continue
        # On the sweep's harder inputs a peer may lose its digits. It is timed all the same.
        assert fault is None or (shape.variant and name != "ours"), f"{name}: {fault}"

    steps = {
        name: synchronised(partial(run, call, z, labels), device)
        for name, call in {**calls, **case.companions}.items()
    }
    ours = steps.pop("ours")
    product, product_flop = gemm(device, dtype)
    benchmark.group = "sweep" if shape.variant else case.name
    peer_seconds, product_seconds = time_in_turns(
        benchmark, ours, steps, product, pytestconfig.getoption("seconds")
    )

    rate = product_flop / product_seconds
    pairs = 0.5 if device == "cpu" else 1.0  # only the CPU kernels use the symmetry of S
    best = min(peer_seconds, key=peer_seconds.__getitem__, default=None)
    benchmark.extra_info.update(
        kind="sweep" if shape.variant else "speed",
        case=case.name,
        shape=vars(shape),
        peer_seconds=peer_seconds,
        hand_tuned=[*case.hand_tuned, *case.companions],
        gemm_flops=rate,
        floor_seconds=case.floor(shape, pairs) / rate if case.floor else None,
        peak_bytes=peak_extra_bytes(ours, device),
        best_peer_peak_bytes=peak_extra_bytes(steps[best], device) if best else None,
    )
