"""simkernels.score beside the values of the SCoRe code release, and where that code fails."""

import json
from pathlib import Path

import calls
import pytest
import torch
from accuracy import assert_close, assert_matches_formula, value_and_gradient
from batches import randn

from simkernels import score

PEER = json.loads((Path(__file__).parent / "peer_values" / "score.json").read_text())


@pytest.mark.parametrize("case", PEER["cases"], ids=lambda c: f"{c['loss']}{c['arguments']}")
def test_value_and_gradient_match_the_released_code(backend, case):
    features = torch.tensor(PEER["features"], dtype=torch.float64, device=backend.device)
    loss = getattr(score, case["loss"])(**case["arguments"])
    value = loss(features.requires_grad_(), torch.tensor(PEER["labels"]))
    value.backward()
    # The figures were saved to ten and eight digits.
    assert value.item() == pytest.approx(case["value"], rel=1e-9)
    assert_close(features.grad.flatten(), torch.tensor(case["gradient"], dtype=torch.float64), 1e-7)


def test_arguments_come_in_the_released_order():
    assert repr(score.FacilityLocation("rbf", 2.0, True, "cuda:3", 0.1)) == (
        "FacilityLocation(metric='rbf', lamda=2.0, temperature=0.1)"
    )
    assert repr(score.GraphCut("rbf", 2.0, 0.1, True, "cuda:3")) == (
        "GraphCut(metric='rbf', lamda=2.0, temperature=0.1, is_cf=True)"
    )
    assert repr(score.LogDet("rbf", "cuda:3", 0.1, False)) == (
        "LogDet(metric='rbf', temperature=0.1, is_cf=False)"
    )


def test_rows_whose_ratio_is_not_positive_are_left_out(backend):
    z = randn(20, 3).to(backend.device)  # about half of the cosine sums are negative
    assert_matches_formula(calls.score(score.GraphCut("cosSim")), z, torch.arange(20) % 4)


@pytest.mark.parametrize("seed", range(5))
def test_a_class_that_is_the_farthest_pair_is_left_out(backend, seed):
    z = randn(8, 5, seed=seed).float().to(backend.device)
    z[:2] += torch.tensor([[9.0], [-9.0]], device=backend.device)
    assert_matches_formula(calls.score(score.GraphCut()), z, torch.arange(8) // 2)


@pytest.mark.parametrize("is_cf", [False, True])
def test_the_loss_is_zero_when_no_row_remains(backend, is_cf):
    z = randn(5, 3).to(backend.device)
    value, gradient = value_and_gradient(score.GraphCut(is_cf=is_cf), z, torch.arange(5))
    assert value == 0
    assert not gradient.any()


def test_an_unknown_metric_is_refused():
    with pytest.raises(ValueError, match=r"metric must be one of.*cosine"):
        score.GraphCut("cosine")
