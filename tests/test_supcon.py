"""SupConLoss beside pytorch-metric-learning's, and at its edges."""

import calls
import pytest
import torch
from accuracy import assert_close, assert_matches_formula, value_and_gradient
from batches import draw, randn

import simkernels as sk


@pytest.fixture
def peers():
    return pytest.importorskip("pytorch_metric_learning.losses")


@pytest.mark.parametrize("temperature", [0.02, 0.1, 1.0])
def test_value_and_gradient_equal_those_of_pytorch_metric_learning(backend, peers, temperature):
    z, labels = draw(calls.supcon(), (30, 1, 17, 2), 9, dtype=torch.float64, device=backend.device)
    ours = value_and_gradient(sk.SupConLoss(temperature), z, labels)
    theirs = value_and_gradient(peers.SupConLoss(temperature), z, labels)
    for got, want in zip(ours, theirs, strict=True):
        assert_close(got, want, 1e-10)


def test_two_views_without_labels_give_the_simclr_loss(backend, peers):
    z = randn(12, 2, 7).to(backend.device)
    want = peers.NTXentLoss(0.5)(z.flatten(0, 1), torch.arange(12).repeat_interleave(2))
    assert_close(sk.SupConLoss(0.5)(z), want, 1e-10)


@pytest.mark.parametrize("temperature", [1e-2, 1e-4, 1e-8])
def test_a_small_temperature_stays_finite_and_accurate(target, temperature):
    call = calls.supcon(temperature)
    z, labels = draw(call, (40, 1, 33), device=target.device)
    value, gradient = value_and_gradient(call.run, z, labels)
    assert gradient.isfinite().all()
    assert_close(value, call.formula(z, labels), 1e-5)
    if temperature >= 1e-4:
        assert_matches_formula(call, z.double(), labels)


@pytest.mark.parametrize("temperature", [0.024, 0.026])
def test_it_holds_with_and_without_subtracting_the_peak(target, temperature):
    call = calls.supcon(temperature)
    assert_matches_formula(call, *draw(call, (40, 1, 33), 3, device=target.device))


def test_a_batch_with_no_positives_gives_zero(backend):
    z = randn(6, 3).to(backend.device)
    value, gradient = value_and_gradient(sk.SupConLoss(), z, torch.arange(6))
    assert value == 0
    assert not gradient.any()
