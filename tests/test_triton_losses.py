"""The losses that the Triton backend takes whole, on each path through its kernels."""

from collections import Counter

import calls
import pytest
import torch
from accuracy import (
    GRADIENT_TOLERANCE,
    Expected,
    assert_close,
    assert_matches_formula,
    value_and_gradient,
)
from batches import draw, randn
from calls import each

import simkernels as sk

WHOLE = [*calls.DEFAULT_LOSSES, calls.supcon()]
SHARP = [
    calls.default_loss(sk.GraphCutLoss(tau=0.125)),
    calls.default_loss(sk.FacilityLocationLoss(tau=0.125)),
    calls.supcon(0.015),
    calls.supcon(0.004),
]
SIZES = (37, 1, 2, 25)
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def launches(triton_backend, monkeypatch):
    """Counts the kernels that start. Each test here must have taken the whole-loss kernels."""
    from simkernels.backends.triton.device import describe
    from simkernels.backends.triton.launch import Kernel

    if describe(torch.device(triton_backend.device)).capability < 80:
        pytest.skip("this GPU takes the general kernels")
    counts, launch = Counter(), Kernel.launch

    def counted(kernel, programs, like, /, **arguments):
        counts[kernel.name] += 1
        launch(kernel, programs, like, **arguments)

    monkeypatch.setattr(Kernel, "launch", counted)
    yield counts
    assert counts["pack"]


@pytest.fixture(autouse=True)
def round_to_nearest(triton_backend, monkeypatch):
    """A GPU rounds float32 to the nearest bfloat16, where the interpreter truncates it."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounded(data, source, target, mode):
        if (source, target) != (tl.float32, tl.bfloat16):
            return convert(data, source, target, mode)
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", rounded)


def wide(backend) -> int:
    """A width at which the weights go through a panel."""
    return 300 if backend.device == "cuda" else 20


@HALVES
@pytest.mark.parametrize("is_wide", [False, True], ids=["narrow", "wide"])
@each(WHOLE)
def test_a_half_precision_gradient_has_at_most_twice_the_error_of_rounding(
    triton_backend, call, is_wide, dtype
):
    width = wide(triton_backend) if is_wide else 16
    z, labels = draw(call, SIZES, width, dtype=dtype, device=triton_backend.device)
    want = Expected.of(call, z, labels)
    value, gradient = value_and_gradient(call.run, z, labels)
    want.check_value(value)
    rounding = (want.gradient.to(dtype) - want.gradient).norm().item()
    assert_close(gradient, want.gradient, 2, rounding, "gradient")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each(WHOLE)
def test_several_panels_and_stretches_of_columns_add_up(
    triton_backend, either_order, monkeypatch, call, dtype
):
    from simkernels.backends.triton.losses import plan

    scale = 4 if triton_backend.device == "cuda" else 1
    limits = {"PANEL_ENTRIES": 0, "PANEL_ROWS": 32, "LONGEST_SUM": 64}
    for name, limit in limits.items():
        monkeypatch.setattr(plan, name, scale * limit)
    sizes = [scale * size for size in SIZES]
    for width in (9, wide(triton_backend)):
        z, labels = draw(call, sizes, width, dtype=dtype, device=triton_backend.device)
        assert_matches_formula(call, z, labels)


@pytest.mark.parametrize("is_sorted_first", [False, True], ids=["counted", "sorted"])
@each(WHOLE)
def test_views_and_dropped_samples_are_ranked_either_way(
    triton_backend, monkeypatch, call, is_sorted_first
):
    if is_sorted_first:
        monkeypatch.setattr("simkernels.backends.triton.losses.rows.MAX_SAMPLES_TO_COUNT", 0)
    labels = torch.tensor([5, -100, 2**40, -7, 5, -200, 5, -100, 2**40, 0, 5, 5, -7])
    z = randn(len(labels), 3, 6).float()
    z[1] = torch.nan
    z, labels = z.to(triton_backend.device), labels.to(triton_backend.device)
    Expected.of(call, z.flatten(0, 1), labels.repeat_interleave(3)).check(
        lambda rows, _: call.run(rows.view_as(z), labels), z.flatten(0, 1), None
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@each(SHARP)
def test_weights_far_below_the_range_of_float16_keep_their_digits(triton_backend, call, dtype):
    labels = torch.arange(40) % 2
    z = (4 * labels[:, None] - 2 + randn(40, 12)).to(triton_backend.device, dtype)
    if call in SHARP[2:]:
        labels = torch.arange(40) % 5
    assert_matches_formula(call, z, labels)


@each(WHOLE)
def test_nearly_equal_rows_keep_their_digits_in_float32(triton_backend, call):
    z, labels = (300 + randn(40, 12)).float(), torch.arange(40) % 3
    assert_matches_formula(call, z.to(triton_backend.device), labels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each(WHOLE)
def test_rows_of_any_length_are_packed_exactly(triton_backend, call, dtype):
    z, labels = draw(call, dtype=dtype, device=triton_backend.device)
    lengths = (2.0 ** torch.linspace(-100, 100, len(z)).round()[:, None]).to(z)
    Expected.of(call, z, labels).check(lambda z, labels: call.run(z * lengths, labels), z, labels)


@each(WHOLE)
def test_tf32_gives_the_loss_of_rows_with_its_digits(triton_backend, call):
    z, labels = draw(call, SIZES, 16, dtype=torch.float16, device=triton_backend.device)
    want = Expected.of(call, z, labels)
    torch.set_float32_matmul_precision("high")
    try:
        value, gradient = value_and_gradient(call.run, z.float(), labels)
    finally:
        torch.set_float32_matmul_precision("highest")
    want.check_value(value)
    assert_close(gradient, want.gradient, 2**-11, what="gradient")


@pytest.mark.parametrize("sizes", [(200, 56), (340, 90, 1), (150,)], ids=str)
def test_facility_location_shrinks_once_its_classes_are_large(triton_backend, sizes):
    call = calls.default_loss(sk.FacilityLocationLoss())
    assert_matches_formula(call, *draw(call, sizes, 8, device=triton_backend.device))


@pytest.mark.parametrize(("sizes", "width"), [((9, 3), 20), ((70, 1), 66), ((100, 40), 130)])
def test_a_volume_is_taken_on_the_smaller_side_at_any_size(triton_backend, sizes, width):
    call = calls.default_loss(sk.LogDetLoss(jitter=0.1, balance=1.0))
    assert_matches_formula(call, *draw(call, sizes, width, device=triton_backend.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("is_wide", [False, True], ids=["narrow", "wide"])
@pytest.mark.parametrize(("pairs", "negatives", "mirrored"), [(1, 3, 0), (35, 0, 1), (33, 40, 1)])
@pytest.mark.parametrize("temperature", [None, 0.07])
def test_a_matching_is_cross_entropy_over_keys_and_negatives(
    triton_backend, either_order, temperature, pairs, negatives, mirrored, is_wide, dtype
):
    width = wide(triton_backend) if is_wide else 9
    z = randn(2 * pairs + negatives, width).to(triton_backend.device, dtype)
    exact = z.double().requires_grad_()
    unit, own = torch.nn.functional.normalize(exact), torch.arange(pairs, device=z.device)
    learned = (
        [torch.tensor(temperature, device=z.device, requires_grad=True)] if temperature else []
    )
    inputs = [exact, *(each.detach().double().requires_grad_() for each in learned)]
    logits = unit[:pairs] @ unit[pairs:].T / (inputs[1] if learned else 0.05)
    directions = [logits, logits[:, :pairs].T][: 1 + mirrored]
    want = torch.stack([torch.nn.functional.cross_entropy(each, own) for each in directions]).mean()

    sets = z.requires_grad_().tensor_split([pairs, 2 * pairs])
    value = sk.InfoNCELoss(*learned or [0.05], bool(mirrored))(*sets)
    assert_close(value, want, 1e-5, 20)
    gradients = torch.autograd.grad(value, [z, *learned])
    for gradient, exact_gradient in zip(gradients, torch.autograd.grad(want, inputs), strict=True):
        assert_close(gradient, exact_gradient, GRADIENT_TOLERANCE[gradient.dtype])


def test_a_subclass_that_changes_the_formula_is_not_given_the_parent_s_kernels(triton_backend):
    class Offset(sk.SupConLoss):
        def evaluate(self, batch):
            return super().evaluate(batch) + 1

    z, labels = draw(calls.supcon(), device=triton_backend.device)
    assert_close(Offset()(z, labels), sk.SupConLoss()(z, labels) + 1, 1e-5)
