"""The paths of the Triton backend that the small batches of the other tests do not take."""

from collections import Counter
from functools import partial

import calls
import pytest
import torch
from accuracy import Expected, assert_matches_formula, value_and_gradient
from batches import draw
from calls import COSINE, DOT, RBF, SHIFTED, each

import simkernels as sk
from simkernels.backends import panels
from simkernels.ops.retry import retry_in_float64, waiting_once

GRAPH_CUT = calls.total_information(sk.GraphCut(RBF, lam=0.6))
MAXIMA = [
    *(calls.total_information(sk.FacilityLocation(s)) for s in (DOT, RBF)),
    calls.class_max(SHIFTED),
    calls.default_loss(sk.FacilityLocationLoss(normalize=False)),
]


@pytest.fixture
def launches(triton_backend, monkeypatch):
    """Counts the kernels that start, by name."""
    from simkernels.backends.triton.launch import Kernel

    counts, launch = Counter(), Kernel.launch

    def counted(kernel, programs, like, /, **arguments):
        counts[kernel.name] += programs > 0
        launch(kernel, programs, like, **arguments)

    monkeypatch.setattr(Kernel, "launch", counted)
    return counts


@each(MAXIMA)
def test_winners_are_scattered_unless_the_order_must_be_fixed(
    triton_backend, launches, either_order, call
):
    width = 130 if call is MAXIMA[1] else 7
    assert_matches_formula(call, *draw(call, (61, 4), width, device=triton_backend.device))
    assert launches["_scatter_winners"] == (not torch.are_deterministic_algorithms_enabled())


@pytest.mark.parametrize("sizes", [(50, 17), (5, 1, 9, 2, 20)], ids=["scattered", "walked"])
def test_maxima_add_up_over_uneven_panels(triton_backend, launches, any_order, monkeypatch, sizes):
    for name in ("CPU_ENTRIES", "GPU_ENTRIES"):
        monkeypatch.setattr(panels, name, 0)
    monkeypatch.setattr(
        "simkernels.backends.triton.totals.panels",
        lambda span, entries, rows: panels.panels(span, entries, rows[:12]),
    )
    call = MAXIMA[1]
    assert_matches_formula(call, *draw(call, sizes, 2, device=triton_backend.device))
    assert launches["_class_reduce"] > 1


@pytest.mark.usefixtures("any_order")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 3e38])
def test_winners_are_scattered_within_bounds_whatever_the_rows_hold(triton_backend, poison):
    z, labels = draw(MAXIMA[1], (40, 25), device=triton_backend.device)
    z[labels == labels.max()] = poison
    value, gradient = value_and_gradient(MAXIMA[1].run, z, labels)
    assert value.isnan() == (poison != 3e38)
    assert gradient.shape == z.shape


@pytest.mark.usefixtures("any_order")
@pytest.mark.parametrize("width", [16, 33, 128, 129])
@each([GRAPH_CUT, calls.class_sums(RBF), calls.total_information(sk.GraphCut(DOT))])
def test_programs_that_share_rows_add_to_one_gradient(triton_backend, call, width):
    assert_matches_formula(call, *draw(call, (20, 1, 9), width, device=triton_backend.device))


@each([calls.total_information(sk.GraphCut(s, lam=0.6)) for s in (COSINE, SHIFTED)])
def test_a_large_closed_sum_visits_no_pairs(triton_backend, launches, monkeypatch, call):
    monkeypatch.setattr("simkernels.backends.triton.totals.MAX_WORK_TO_WALK", 0)
    assert_matches_formula(call, *draw(call, device=triton_backend.device))
    assert "_gradient" not in launches


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float32, (130, 3, 128, 33)), (torch.float64, (70, 17, 65, 100, 1))],
    ids=["float32", "float64"],
)
def test_blocks_too_large_for_registers_share_a_call_with_small_ones(
    triton_backend, launches, dtype, sizes
):
    call = calls.class_logdet(RBF, jitter=2.0)
    assert_matches_formula(call, *draw(call, sizes, dtype=dtype, device=triton_backend.device))
    assert launches["_factor"] == 1


@pytest.mark.parametrize(
    ("f", "count"), [(sk.GraphCut(RBF), 4), (sk.FacilityLocation(RBF), 5), (sk.LogDet(RBF, 0.5), 6)]
)
def test_a_measure_takes_a_few_launches_for_any_number_of_classes(
    triton_backend, launches, f, count
):
    call = calls.total_information(f)
    for sizes in ([30], [1] * 20 + [2, 5]):
        launches.clear()
        value_and_gradient(call.run, *draw(call, sizes, device=triton_backend.device))
        assert launches.total() == count


def test_failures_that_are_read_late_still_lead_to_float64_or_to_an_error(triton_backend):
    def read_late(call):
        def run(z, labels):
            return retry_in_float64(partial(waiting_once, lambda z: call.run(z, labels)), z)

        # On a GPU every call reads them late.
        return call.run if triton_backend.device == "cuda" else run

    call = calls.total_correlation(sk.LogDet(RBF, jitter=1e-8))
    z, labels = draw(call, (4, 3), width=16, device=triton_backend.device)
    z[1] = z[0] + 1e-4
    Expected.of(call, z, labels).check(read_late(call), z, labels)
    with pytest.raises(ValueError, match="class 7"):
        read_late(calls.class_logdet(RBF, jitter=0))(z[[0, 2, 2]], [1, 7, 7])


def test_tf32_is_used_only_where_torch_allows_it(triton_backend):
    from simkernels.backends.triton.device import describe, precision_for

    rows = torch.ones(1, 1, device=triton_backend.device)
    if describe(rows.device).capability < 80:
        pytest.skip("this GPU has no TF32")
    assert precision_for(rows, allow_tf32=True) == "tf32x3"
    torch.set_float32_matmul_precision("high")
    try:
        assert precision_for(rows, allow_tf32=True) == "tf32"
        assert precision_for(rows, allow_tf32=False) == "tf32x3"
        assert precision_for(rows.double(), allow_tf32=True) == "ieee"
        z, labels = draw(GRAPH_CUT, width=40, device=triton_backend.device)
        got = value_and_gradient(GRAPH_CUT.run, z, labels)
    finally:
        torch.set_float32_matmul_precision("highest")
    want = Expected.of(GRAPH_CUT, z, labels)
    # TF32 keeps 10 bits.
    assert (got[0].cpu() - want.value).abs() < 1e-2 * want.value_size
    assert (got[1].cpu() - want.gradient).norm() < 1e-2 * want.gradient_size
