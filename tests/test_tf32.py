"""What is left of the accuracy once torch is allowed TF32 products."""

import contextlib

import calls
import numpy as np
import pytest
import tensor_cores
import torch
from accuracy import Expected, assert_close, assert_matches_formula, value_and_gradient
from batches import draw, randn
from calls import COSINE, DOT, RBF
from torch.utils._python_dispatch import TorchDispatchMode

import simkernels as sk

ROUNDING = 2.0**-11  # of one operand, to the nearest TF32 number


@pytest.fixture(autouse=True)
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_the_model_of_tensor_cores_errs_towards_zero():
    a, zero = np.full((16, 16), 1 + 2**-11 + 2**-20, np.float32), np.zeros((16, 16), np.float32)
    assert tensor_cores.product(a, a, zero, "TF32")[0, 0] == 16
    assert tensor_cores.product(a, a, zero, "TF32x3") == pytest.approx(a @ a, 2**-20)
    # Each instruction adds 1 to a sum whose last bit is worth 2, and so adds nothing.
    ones, large = np.ones((16, 16), np.float16), zero + 2**24 + 2
    assert tensor_cores.product(ones, ones / 16, large, "TF32")[0, 0] == 2**24 + 2


def test_equal_rows_are_fully_similar(triton_backend):
    x = torch.nn.functional.normalize(randn(40, 64)).float().to(triton_backend.device)
    values = sk.ops.pairwise_similarity(x, x.clone(), similarity=sk.RBF(0.3))
    assert (values.diagonal() - 1).abs().max() < 1e-5


def test_dot_products_are_not_biased(triton_backend):
    x = (randn(40, 64).abs() + 1).float()
    values = sk.ops.pairwise_similarity(x.to(triton_backend.device), similarity=DOT)
    ratios = values.cpu() / (x.double() @ x.double().T)
    assert (ratios.mean() - 1).abs() < ROUNDING / 10


@pytest.mark.parametrize("spread", [0.3, 0.1, 0.03, 0.003])
@pytest.mark.parametrize("width", [24, 136])
def test_tight_classes_keep_their_gradient(triton_backend, spread, width):
    call = calls.total_information(sk.GraphCut(sk.RBF(0.45), lam=0.6))
    labels = torch.arange(48) % 3
    z = (randn(3, width, seed=1)[labels] + spread * randn(48, width)) / width**0.5
    z = z.float().to(triton_backend.device)
    want, (value, gradient) = Expected.of(call, z, labels), value_and_gradient(call.run, z, labels)
    assert_close(value, want.value, ROUNDING, want.value_size)
    assert_close(gradient, want.gradient, 4 * ROUNDING, want.gradient_size, "gradient")


def test_an_upstream_nan_survives_the_rounding_of_weights(triton_backend):
    x = randn(20, 24).float().to(triton_backend.device).requires_grad_()
    values = sk.ops.pairwise_similarity(x, similarity=DOT)
    # CUDA's own NaN has every bit of its fraction set, so rounding it up would carry into the sign.
    upstream = torch.full_like(values, 2**31 - 1, dtype=torch.int32).view(torch.float32)
    assert torch.autograd.grad(values, x, upstream)[0].isnan().all()


class TruncatedProducts(TorchDispatchMode):
    """torch's float32 products on the CPU, with the operands that a GPU would read."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            args = (*args[:-2], *map(self.read, args[-2:]))
        return function(*args, **(kwargs or {}))

    def read(self, operand):
        if operand.dtype != torch.float32:
            return operand
        return (operand.view(torch.int32) & -(2**13)).view(torch.float32)


LOGDETS = {
    "large_block": (calls.class_logdet(RBF, jitter=2.0), (130, 3), 5),
    "equal_classes": (calls.class_logdet(COSINE, jitter=0.5), (6, 6, 6), 9),
    "tall_classes": (calls.class_logdet(DOT, jitter=0.5), (20, 3, 31), 5),
    "tall_unions": (calls.per_pair(sk.LogDet(DOT, jitter=0.5)), (20, 9, 31), 5),
    "flat_unions": (calls.per_pair(sk.LogDet(COSINE, jitter=0.5)), (5, 4, 3, 5, 4), 256),
    "loss": (calls.default_loss(sk.LogDetLoss(lam=0.5, variance_weight=0)), (20, 3, 31), 8),
}


@pytest.mark.parametrize("case", LOGDETS)
def test_logdet_keeps_full_precision(backend, monkeypatch, case):
    monkeypatch.setattr("simkernels.functions.pairs.unions.FEW_ENTRIES", 0)
    call, sizes, width = LOGDETS[case]
    z, labels = draw(call, sizes, width, device=backend.device)
    with TruncatedProducts() if z.is_cpu else contextlib.nullcontext():
        assert_matches_formula(call, z, labels)
