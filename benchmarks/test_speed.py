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
from benchmarks.timing import product_rates, synchronised, time_in_turns

# Wider than the promised 1e-5 and 1e-4, which the test suite holds: the peers round worse, and a
# near-tied maximum may go to either row. A wrong formula still misses these by far.
VALUE_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 5e-3


def disagreement(got: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> str | None:
    for place, (ours, exact) in enumerate(zip(got, expected, strict=True)):
        what, tolerance = ("gradient", GRADIENT_TOLERANCE) if place else ("value", VALUE_TOLERANCE)
        error = float((ours - exact).norm())
        if not error <= tolerance * float(exact.norm()):
            return f"the {what} is off by {error:.1e} in {float(exact.norm()):.1e}"
    return None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.getoption
    kinds = {
        "speed": [(case, shape) for case in CASES for shape in case.shapes],
        "sweep": sweep(option("sweep_seed"), option("sweep_rounds")),
    }
    metafunc.parametrize(
        ("kind", "case", "shape"),
        [
            pytest.param(kind, case, shape, id=f"{kind}-{case.name.replace(' ', '_')}-{shape}")
            for kind, pairs in kinds.items()
            for case, shape in pairs
        ],
    )


def as_variant(case: Case, call: Call, variant: str) -> Call:
    is_ours = call is case.ours
    if variant == "bfloat16" and not is_ours:
        if not case.autocasts:
            return lambda z, labels: call(z.float(), labels)
        return partial(under_autocast, call)
    if variant == "compiled" and is_ours:
        return torch.compile(call, fullgraph=True)
    if variant == "views" and is_ours:
        return lambda z, labels: call(z.view(len(z) // 2, 2, -1), labels[::2])
    return call


def under_autocast(call: Call, *inputs: Tensor) -> Tensor:
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        return call(*inputs)


@torch.no_grad()
def forward_only(call: Call, *inputs: Tensor) -> tuple[Tensor]:
    return (call(*inputs),)


def in_float64(part: Tensor) -> Tensor:
    if not part.is_floating_point():
        return part
    return part.detach().double().requires_grad_(part.requires_grad)


def test_speed(
    benchmark: BenchmarkFixture,
    pytestconfig: pytest.Config,
    kind: str,
    case: Case,
    shape: Shape,
    device: str,
    dtype: torch.dtype,
) -> None:
    torch.compiler.reset()  # else a formula stops being compiled after its eighth shape
    inputs = case.inputs(shape, device, dtype)
    calls = {"ours": case.ours, **({} if pytestconfig.getoption("no_peers") else case.peers)}
    calls = {name: as_variant(case, call, shape.variant) for name, call in calls.items()}
    run = forward_only if shape.variant == "no_grad" else forward_and_backward
    if shape.variant == "one_thread":
        torch.set_num_threads(1)

    if pytestconfig.getoption("compile_only"):
        with contextlib.suppress(InductorError):
            for name, call in calls.items():
                if "compiled" in (shape.variant if name == "ours" else name):
                    run(call, *inputs)
        pytest.skip("compiled")

    with sk.use_backend("reference"):
        expected = run(case.ours, *map(in_float64, inputs))
    for name, call in list(calls.items()):
        try:
            fault = disagreement(run(call, *inputs), expected)
        except InductorError:
            if name == "ours":
                raise
            del calls[name]  # the compiler fails on some degenerate shapes
            continue
        # In bfloat16 or on the sweep's inputs a peer may lose its digits. It is timed all the same.
        assert fault is None or (shape.variant and name != "ours"), f"{name}: {fault}"

    steps = {
        name: synchronised(partial(run, call, *inputs), device)
        for name, call in {**calls, **case.companions}.items()
    }
    ours = steps.pop("ours")
    rates = product_rates(device, inputs[0].dtype, torch.get_num_threads())
    benchmark.group = "sweep" if kind == "sweep" else case.name
    peer_seconds = time_in_turns(benchmark, ours, steps, pytestconfig.getoption("seconds"))

    pairs = 0.5 if device == "cpu" else 1.0  # only the CPU kernels use the symmetry of S
    best = min(peer_seconds, key=peer_seconds.__getitem__, default=None)
    benchmark.extra_info.update(
        kind=kind,
        case=case.name,
        shape=vars(shape),
        peer_seconds=peer_seconds,
        product_rates={str(inputs[0].dtype).removeprefix("torch."): rates},
        floor_seconds=case.floor(shape, pairs) / max(rates.values()) if case.floor else None,
        peak_bytes=peak_extra_bytes(ours, device),
        best_peer_peak_bytes=peak_extra_bytes(steps[best], device) if best else None,
    )
