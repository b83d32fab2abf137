"""The default losses train as they come."""

import literal
import pytest
import torch
from batches import generator, randn
from torch import nn

import simkernels as sk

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


@pytest.mark.large
@each_loss
def test_a_default_loss_learns_imbalanced_classes(backend, make_loss):
    train = [t.to(backend.device) for t in noisy_classes([64, 36, 24, 20], seed=0)]
    test = [t.to(backend.device) for t in noisy_classes(4 * [50], seed=1)]
    encoder = nn.Linear(16, 8, bias=False)
    nn.init.normal_(encoder.weight, std=0.1, generator=generator(2))
    encoder.to(backend.device)
    assert nearest_centroid_accuracy(encoder, train, test) < 0.5

    loss_fn, optimizer = make_loss(), torch.optim.Adam(encoder.parameters(), lr=0.02)
    for _ in range(120):
        optimizer.zero_grad()
        loss_fn(encoder(train[0]), train[1]).backward()
        optimizer.step()
    assert nearest_centroid_accuracy(encoder, train, test) > 0.9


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
