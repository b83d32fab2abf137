"""The default losses train as they come."""

import math
import pickle
from pathlib import Path

import calls
import literal
import pytest
import torch
from accuracy import assert_close, assert_matches_formula, value_and_gradient
from batches import draw, generator, randn
from ciml_data import blobs
from sklearn.base import clone
from torch import nn

import simkernels as sk
from simkernels.ciml import CIMLClassifier

# Release 0.1.0's formulas wrote these files. Never write them again.
SAVED = Path(__file__).parent / "saved_models"

with_logarithm = pytest.mark.parametrize("make_loss", [sk.GraphCutLoss, sk.FacilityLocationLoss])
each_loss = pytest.mark.parametrize(
    "make_loss", [sk.GraphCutLoss, sk.FacilityLocationLoss, sk.LogDetLoss]
)


def noisy_classes(sizes: list[int], seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Classes that differ in their first 4 columns, hidden under 12 columns of louder noise."""
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = randn(len(labels), 16, seed=seed) * torch.tensor(4 * [0.15] + 12 * [1.5])
    return (noise + torch.eye(16)[labels]).float(), labels


def nearest_centroid_accuracy(encoder: nn.Module, train, test) -> float:
    with torch.no_grad():
        seen, unseen = (literal.unit_rows(encoder(x)) for x, _ in (train, test))
    centroids = torch.stack([seen[train[1] == label].mean(0) for label in train[1].unique()])
    return (torch.cdist(unseen, centroids).argmin(1) == test[1]).double().mean().item()


def assert_learns(loss_fn, optimizer: str, device="cpu") -> None:
    """At learning rates that suit SupCon."""
    train = [t.to(device) for t in noisy_classes([64, 36, 24, 20], seed=0)]
    test = [t.to(device) for t in noisy_classes(4 * [50], seed=1)]
    encoder = nn.Linear(16, 8, bias=False)
    nn.init.normal_(encoder.weight, std=0.1, generator=generator(2))
    encoder.to(device)
    assert nearest_centroid_accuracy(encoder, train, test) < 0.5

    stepper = getattr(torch.optim, optimizer)(encoder.parameters(), lr=0.02)
    for _ in range(120):
        stepper.zero_grad()
        loss_fn(encoder(train[0]), train[1]).backward()
        stepper.step()
    assert nearest_centroid_accuracy(encoder, train, test) > 0.9


@pytest.mark.large
@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
@pytest.mark.parametrize(
    "make_loss", [sk.SupConLoss, sk.GraphCutLoss, sk.FacilityLocationLoss, sk.LogDetLoss]
)
def test_a_default_loss_learns_imbalanced_classes(backend, make_loss, optimizer):
    assert_learns(make_loss(), optimizer, backend.device)


@each_loss
@pytest.mark.parametrize("rows", [64, 512, 4096])
@pytest.mark.parametrize("separation", [0.0, 0.5])
@pytest.mark.parametrize("classes", [10, 16])
def test_the_gradient_is_within_a_factor_of_3_of_supcons(make_loss, rows, separation, classes):
    labels = torch.arange(rows) % classes
    z = (separation * randn(classes, 128, seed=1)[labels] + randn(rows, 128)).float()
    ours, supcon = (value_and_gradient(f(), z, labels)[1] for f in (make_loss, sk.SupConLoss))
    assert 1 / 3 < ours.norm() / supcon.norm() < 3


@each_loss
def test_float16_with_no_loss_scale_loses_at_most_twice_what_supcon_does(make_loss):
    z, labels = randn(4096, 768).half(), torch.arange(4096) % 16

    def error(loss_fn):
        half, full = (
            torch.autograd.grad(loss_fn(x.requires_grad_(), labels), x)[0]
            for x in (z.clone(), z.float())
        )
        return (half - full).norm() / full.norm()

    assert error(make_loss()) < 2 * error(sk.SupConLoss())


@pytest.mark.large
@each_loss
def test_a_default_loss_holds_its_size_as_the_batch_grows(backend, make_loss):
    """Over a batch 16 times as large, a plain sum would grow 16 or 256 times.

    Facility location may still drift, since a larger class has a nearer best match.
    """
    values, gradients = [], []
    for scale in (1, 16):
        labels = torch.arange(4).repeat_interleave(scale * torch.tensor([32, 16, 8, 8]))
        z = (2 * torch.eye(8)[labels] + randn(len(labels), 8) / 2).float().to(backend.device)
        loss = make_loss()(z.requires_grad_(), labels)
        loss.backward()
        values.append(loss.item())
        # An encoder's weights get the sum over the rows.
        gradients.append(z.grad.norm(dim=1).sum().item())
    drift = 3 if make_loss is sk.FacilityLocationLoss else 1.2
    assert 1 / drift < values[1] / values[0] < drift
    assert 1 / drift < gradients[1] / gradients[0] < drift


@each_loss
def test_a_default_loss_ignores_the_length_of_the_rows_unless_told_not_to(backend, make_loss):
    z, labels = (t.to(backend.device) for t in noisy_classes([9, 5, 3], seed=0))
    unit = literal.unit_rows(z)
    want = make_loss(normalize=False)(unit, labels).item()
    assert make_loss()(z.double(), labels).item() == pytest.approx(want, rel=1e-10)
    assert make_loss(normalize=False)(2 * unit, labels).item() != pytest.approx(want, rel=1e-3)


@each_loss
@pytest.mark.parametrize("balance", [0, 0.3, 1])
def test_any_balance_matches_the_formula(backend, make_loss, balance):
    call = calls.default_loss(make_loss(balance=balance))
    assert_matches_formula(call, *draw(call, (17, 1, 6, 2), device=backend.device))


@each_loss
def test_at_full_balance_repeating_one_class_does_not_change_the_measure(make_loss):
    z, labels = noisy_classes([9, 5, 3], seed=0)
    again = torch.cat([torch.arange(len(z)), (labels == 1).nonzero()[:, 0]])

    def change(balance):
        loss_fn = make_loss(variance_weight=0, balance=balance)
        return abs(loss_fn(z.double(), labels) - loss_fn(z[again].double(), labels[again]))

    assert change(1) < 1e-10 < 1e-3 < change(0)


@each_loss
@pytest.mark.parametrize("balance", [-0.1, 1.1, math.nan])
def test_a_balance_outside_0_to_1_is_refused(make_loss, balance):
    with pytest.raises(ValueError, match="balance"):
        make_loss(balance=balance)


@with_logarithm
def test_one_class_leaves_only_the_variance(backend, make_loss):
    z = randn(7, 5).to(backend.device)
    value, gradient = value_and_gradient(make_loss(variance_weight=0), z, [3] * 7)
    assert value == 0
    assert not gradient.any()


@with_logarithm
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("tau", "length"),
    [(0.2, None), (0.08, None), (0.02, None), (1e-3, None), (0.45, 1), (0.45, 5), (0.45, 100)],
)
def test_the_logarithm_is_exact_where_the_mean_underflows(backend, make_loss, dtype, tau, length):
    # With no variance term, whose gradient could hide the logarithm's.
    call = calls.default_loss(make_loss(tau, 0, normalize=length is None))
    z, labels = draw(call, (17, 1, 6, 2), 24, dtype=dtype, device=backend.device)
    assert_matches_formula(call, z * (length or 1), labels)


@with_logarithm
def test_two_far_rows_give_their_exponent(backend, make_loss):
    z = torch.tensor([[0.0], [300.0]], device=backend.device)
    scale = 2.5 if make_loss is sk.GraphCutLoss else 1.5
    value = make_loss(tau=1, normalize=False)(z, [0, 1])
    assert value.item() == pytest.approx(scale * -(300**2) / 2, rel=1e-6)


@with_logarithm
def test_the_log_domain_adds_up_over_panels(make_loss, monkeypatch):
    monkeypatch.setattr("simkernels.backends.panels.CPU_ENTRIES", 1)
    call = calls.default_loss(make_loss(normalize=False))
    # A grid, so that many pairs in every panel share the mean.
    z = 30 * torch.arange(40.0)[:, None] + randn(40, 1) / 300
    assert_matches_formula(call, z, torch.arange(40) % 9)


@with_logarithm
@pytest.mark.parametrize("entry", [math.inf, math.nan])
@pytest.mark.parametrize("normalize", [True, False])
def test_a_row_that_is_not_finite_gives_nan_whatever_tau(backend, make_loss, entry, normalize):
    z = torch.tensor([[1.0, 0.0], [entry, 1.0]], device=backend.device)
    for tau in (0.45, 1e-3):
        assert make_loss(tau, normalize=normalize)(z, [0, 1]).isnan()


@pytest.mark.parametrize(
    ("index", "same"),
    list(
        enumerate(
            [
                sk.GraphCutLoss(),
                sk.FacilityLocationLoss(),
                sk.LogDetLoss(lam=0.5),
                sk.GraphCutLoss(0.6, 0.1, False),
            ]
        )
    ),
)
def test_a_loss_that_the_first_release_pickled_opens_and_trains(index, same):
    loss_fn = pickle.loads((SAVED / "losses_0.1.0.pickle").read_bytes())[index]
    z, labels = noisy_classes([9, 5, 3], seed=0)
    assert repr(loss_fn) == repr(same)
    assert_close(loss_fn(z, labels), calls.default_loss(same).formula(z.double(), labels), 1e-5)
    assert_learns(loss_fn, "SGD" if same.normalize else "Adam")


def test_a_saved_model_that_names_a_loss_of_the_first_release_opens_and_trains():
    model = CIMLClassifier.load(SAVED / "version_2_with_loss.ciml")
    assert repr(model.sim_loss) == repr(sk.LogDetLoss(lam=0.5))
    assert model.score(*blobs(seed=1)) > 0.95
    assert clone(model).fit(*blobs()).score(*blobs(seed=1)) > 0.95
