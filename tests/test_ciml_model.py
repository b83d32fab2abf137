"""Each term of CIML's loss against a known answer, and the whole against a plain loop."""

import math

import numpy as np
import pytest
import scipy.stats
import torch
from ciml_plain import PlainCIML
from torch import nn
from torch.distributions import Normal, kl_divergence

import simkernels as sk
from simkernels.ciml import CIML
from simkernels.ciml.information import Critics, gaussian_entropy, gaussian_kl
from simkernels.ciml.layers import Activation

SMALL = {"hidden_sizes": (12, 10), "classifier_size": 9, "common_dim": 4, "unique_dim": 4}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def batch(sizes, rows=24):
    return [torch.randn(rows, size) for size in sizes], torch.arange(rows) % 3


@pytest.mark.parametrize("sizes", [(3, 5), (3, 5, 2), (1, 2, 3, 4, 5, 6)], ids=len)
@pytest.mark.parametrize(("common", "unique"), [(4, 4), (6, 3), (2, 5)])
def test_loss_and_gradients_equal_those_of_a_plain_loop(sizes, common, unique):
    weights = {"beta1": 0.2, "beta2": 0.3, "beta3": 0.7, "beta4": 0.5, "gk_weight": 1.3}
    weights["mine_weight"] = 0.4
    settings = SMALL | weights | {"common_dim": common, "unique_dim": unique, "dropout": 0}
    ours = CIML(sizes, 3, **settings).double()
    plain = PlainCIML(ours)
    views, labels = batch(sizes)
    views = [view.double().requires_grad_() for view in views]
    torch.manual_seed(1)
    got = ours(views, labels).loss
    torch.manual_seed(1)
    expected = plain(views, labels)
    torch.testing.assert_close(got, expected)
    *got_views, got_critics = torch.autograd.grad(got, [*views, ours.critics.score.weight])
    grads = torch.autograd.grad(expected, [*views, *(c.score.weight for c in plain.critics)])
    torch.testing.assert_close(got_views, list(grads[: len(views)]))
    torch.testing.assert_close(got_critics[..., 0], torch.cat(grads[len(views) :]))


def test_entropy_is_that_of_a_gaussian_with_the_rows_covariance():
    rows = torch.randn(50, 3, dtype=torch.float64) @ torch.randn(3, 3, dtype=torch.float64) + 7
    covariance = np.cov(rows.numpy().T, bias=True) + 0.01 * np.eye(3)
    expected = scipy.stats.multivariate_normal(cov=covariance).entropy()
    constant = 1.5 * math.log(2 * math.pi * math.e)
    assert gaussian_entropy(rows).item() + constant == pytest.approx(expected)


def test_kl_is_that_of_torch_distributions():
    mean, log_variance = torch.randn(2, 5, 4)
    expected = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).sum(1)
    torch.testing.assert_close(gaussian_kl(mean, log_variance), expected)


def test_critics_learn_the_mutual_information_of_correlated_gaussians():
    def draw(rows):
        a, noise, c = torch.randn(3, rows, 1)
        parts = torch.stack([a, 0.8 * a + 0.6 * noise, c])
        present = torch.rand(3, rows) < 0.8
        # Absent rows agree perfectly, so that counting them would show.
        return parts.where(present[..., None], a), present

    critics = Critics(3, 1)
    optimiser = torch.optim.Adam(critics.parameters(), 0.01)
    for _ in range(200):
        optimiser.zero_grad()
        critics(*draw(512)).sum().backward()
        optimiser.step()
    expected = [-0.5 * math.log(1 - 0.8**2), 0, 0]
    assert critics(*draw(20_000)).tolist() == pytest.approx(expected, abs=0.05)


def test_dropout_keeps_the_mean_and_has_the_gradient_of_its_own_mask():
    layer = Activation(50, 0.25)
    x = torch.randn(2000, 50, requires_grad=True)
    got = layer(x)
    undropped = nn.functional.batch_norm(x, None, None, training=True).relu()
    kept = got > 0
    assert (kept.sum() / (undropped > 0).sum()).item() == pytest.approx(0.75, abs=0.01)
    expected = undropped * kept / 0.75
    upstream = torch.randn_like(x)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, upstream) for y in (got, expected)))


def test_a_missing_view_has_a_zero_part_and_adds_to_no_term():
    model = CIML((3, 5, 2), 3, **SMALL).eval()
    views, labels = batch((3, 5, 2))
    present = torch.ones(3, 24, dtype=torch.bool)
    present[1, :10] = False
    holed = [view.where(has[:, None], torch.nan) for view, has in zip(views, present, strict=True)]
    got = model(holed, labels)
    assert (got.parts["unique_2"][:10] == 0).all() and got.parts["unique_2"][10:].all()
    views[1][:10] = torch.randn(10, 5)
    other = model(views, labels, present)
    torch.testing.assert_close(got.logits, other.logits)
    for name in got.terms.keys() - {"unique_common_mi", "unique_unique_mi"}:
        torch.testing.assert_close(got.terms[name], other.terms[name])


@pytest.mark.parametrize("rows", [1, 2, 24])
def test_tiny_batches_and_a_view_that_every_row_lacks_give_finite_gradients(rows):
    model = CIML((3, 5, 2), 3, **SMALL)
    views, labels = batch((3, 5, 2), rows)
    views[0][:] = torch.nan
    model(views, labels).loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_the_users_encoders_are_trained_and_see_no_nan():
    encoders = [nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten()), nn.Linear(5, 7)]
    model = CIML((8, 7), 3, encoders=encoders, hidden_sizes=())
    images = torch.randn(24, 1, 4, 4)
    images[3] = torch.nan
    model([images, torch.randn(24, 5)], torch.arange(24) % 3).loss.backward()
    for weight in (encoders[0][0].weight, encoders[1].weight):
        assert weight.grad.isfinite().all() and weight.grad.any()


@pytest.mark.parametrize("loss", [sk.GraphCutLoss, sk.FacilityLocationLoss, sk.LogDetLoss])
def test_the_sim_term_adds_that_loss_of_z(loss):
    views, labels = batch((3, 5))
    outputs = []
    for extra in ({}, {"sim_loss": loss(), "sim_weight": 3}):
        torch.manual_seed(1)
        outputs.append(CIML((3, 5), 3, **SMALL, **extra)(views, labels))
    without, with_term = outputs
    torch.testing.assert_close(with_term.loss, without.loss + 3 * loss()(without.z, labels))


def test_it_trains_under_autocast():
    model = CIML((3, 5), 3, **SMALL)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(*batch((3, 5))).loss
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(
    ("views", "labels", "message"),
    [
        ([torch.ones(4, 3)], None, "list of 2 tensors"),
        ([torch.ones(4, 3), torch.ones(5, 5)], None, "same rows"),
        ([torch.ones(4, 3), torch.ones(4, 6)], None, r"view 2 must be \[B, 5\]"),
        ([torch.ones(4, 3), torch.ones(4, 5)], torch.ones(4), "4 integers"),
    ],
)
def test_a_wrong_batch_is_named(views, labels, message):
    with pytest.raises(ValueError, match=message):
        CIML((3, 5), 3, **SMALL)(views, labels)
