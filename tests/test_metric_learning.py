"""Our losses beside those of pytorch-metric-learning."""

import pytest
import torch
from accuracy import assert_close, value_and_gradient
from batches import randn
from calls import LOSSES, each
from pytorch_metric_learning import losses, miners

import simkernels as sk

Z, LABELS = randn(24, 5), torch.arange(24) % 4


def assert_same_value_and_gradient(ours, theirs, labels=LABELS):
    results = (value_and_gradient(loss, Z, labels) for loss in (ours, theirs))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-10)


@each(LOSSES)
def test_a_miners_tuples_are_refused(call):
    with pytest.raises(ValueError, match="cannot use mined pairs"):
        call.run(Z, LABELS, miners.MultiSimilarityMiner()(Z, LABELS))


@pytest.mark.parametrize("temperature", [0.05, 0.5])
def test_supcon_with_reference_embeddings_equals_theirs(temperature):
    def call(loss):
        return lambda z, labels: loss(z[:9], labels[:9], None, z[9:], labels[9:] % 3)

    ours, theirs = sk.SupConLoss(temperature), losses.SupConLoss(temperature)
    assert_same_value_and_gradient(call(ours), call(theirs))


def test_supcon_of_one_class_equals_theirs():
    one_class = torch.zeros(24, dtype=torch.long)
    assert_same_value_and_gradient(sk.SupConLoss(0.1), losses.SupConLoss(0.1), one_class)


def test_views_without_labels_equal_their_self_supervised_wrapper():
    ours, theirs = sk.SupConLoss(0.1), losses.SelfSupervisedLoss(losses.SupConLoss(0.1))
    assert_same_value_and_gradient(
        lambda z, _: ours(torch.stack(z.split(12), 1)), lambda z, _: theirs(*z.split(12))
    )
