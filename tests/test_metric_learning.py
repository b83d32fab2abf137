"""Our losses inside pytorch-metric-learning's wrappers and trainers."""

import literal
import pytest
import torch
from accuracy import assert_close, value_and_gradient
from batches import draw, randn
from calls import LOSSES, each
from pytorch_metric_learning import losses, miners, samplers, trainers
from pytorch_metric_learning.utils import common_functions
from torch import nn
from torch.utils.data import TensorDataset

import simkernels as sk

Z, LABELS = randn(24, 5), torch.arange(24) % 4


@each(LOSSES)
def test_multiple_losses_mixes_ours_with_a_mined_loss_of_theirs(call):
    triplets, miner = losses.TripletMarginLoss(), miners.BatchHardMiner()
    mixed = losses.MultipleLosses(
        {"ours": call.run, "theirs": triplets},
        miners={"theirs": miner},
        weights={"ours": 0.5, "theirs": 2.0},
    )

    def formula(z, labels):
        return 0.5 * call.formula(z, labels) + 2 * triplets(z, labels, miner(z, labels))

    batch = draw(call, dtype=torch.float64)
    results = value_and_gradient(mixed, *batch), value_and_gradient(formula, *batch)
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-10)


class Formula(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.formula = call.formula

    def forward(self, z, labels, indices_tuple):
        return self.formula(z, labels)


def train(kind, loss, dataset=None, **options) -> torch.Tensor:
    """The trunk's weights after three steps."""
    torch.manual_seed(0)
    common_functions.NUMPY_RANDOM.seed(0)
    models, loss_funcs = {"trunk": nn.Linear(5, 6, dtype=torch.float64)}, {"metric_loss": loss}
    if kind is trainers.TrainWithClassifier:
        models["classifier"] = nn.Linear(6, 4, dtype=torch.float64)
        loss_funcs["classifier_loss"] = nn.CrossEntropyLoss()
    kind(
        models=models,
        optimizers={"trunk_optimizer": torch.optim.SGD(models["trunk"].parameters(), lr=0.01)},
        batch_size=12,
        loss_funcs=loss_funcs,
        dataset=dataset or TensorDataset(Z, LABELS),
        sampler=samplers.MPerClassSampler(LABELS, m=3, batch_size=12, length_before_new_iter=36),
        data_device=torch.device("cpu"),
        dataloader_num_workers=0,
        **options,
    ).train()
    return models["trunk"].weight


@each(LOSSES)
@pytest.mark.parametrize("kind", [trainers.MetricLossOnly, trainers.TrainWithClassifier])
def test_a_trainer_takes_the_steps_of_the_formula(call, kind):
    assert_close(train(kind, call.run), train(kind, Formula(call)), 1e-10)


def test_the_cascaded_trainer_takes_the_steps_of_the_formula():
    def cascade(loss):
        def kind(loss_funcs, **options):
            both = {"metric_loss_0": loss, "metric_loss_1": loss}
            return trainers.CascadedEmbeddings(embedding_sizes=[2, 4], loss_funcs=both, **options)

        return train(kind, loss)

    assert_close(cascade(LOSSES[0].run), cascade(Formula(LOSSES[0])), 1e-10)


@each(LOSSES)
def test_a_trainers_miner_is_refused(call):
    mining = {"tuple_miner": miners.MultiSimilarityMiner()}
    with pytest.raises(ValueError, match="cannot use mined pairs"):
        train(trainers.MetricLossOnly, call.run, mining_funcs=mining)


def test_the_two_stream_trainer_is_refused_for_the_triplets_that_it_always_passes():
    with pytest.raises(ValueError, match="cannot use mined pairs"):
        train(trainers.TwoStreamMetricLoss, sk.SupConLoss(), TensorDataset(Z, Z + 1, LABELS))


def test_a_miner_in_multiple_losses_is_refused():
    mixed = losses.MultipleLosses([sk.GraphCutLoss()], miners=[miners.BatchHardMiner()])
    with pytest.raises(ValueError, match="cannot use mined pairs"):
        mixed(Z, LABELS)


@pytest.mark.parametrize("temperature", [0.05, 0.5])
def test_supcon_with_reference_embeddings_equals_theirs(temperature):
    def call(loss):
        return lambda z, labels: loss(z[:9], labels[:9], None, z[9:], labels[9:] % 3)

    ours = value_and_gradient(call(sk.SupConLoss(temperature)), Z, LABELS)
    theirs = value_and_gradient(call(losses.SupConLoss(temperature)), Z, LABELS)
    for got, want in zip(ours, theirs, strict=True):
        assert_close(got, want, 1e-10)


# The wrappers admit a loss by the name of its class, so they let our SupConLoss in.
def test_their_memory_bank_is_refused_in_favour_of_ours():
    with pytest.raises(ValueError, match=r"sk\.MemoryBank"):
        losses.CrossBatchMemory(sk.SupConLoss(), embedding_size=5)(Z, LABELS)
    with pytest.raises(Exception, match="not supported for GraphCutLoss"):
        losses.CrossBatchMemory(sk.GraphCutLoss(), embedding_size=5)


def test_the_self_supervised_wrapper_gives_their_value():
    for symmetric in (True, False):
        got, want = (
            losses.SelfSupervisedLoss(loss, symmetric=symmetric)(Z[:12], Z[12:])
            for loss in (sk.SupConLoss(), losses.SupConLoss())
        )
        assert_close(got, want, 1e-10)
    with pytest.raises(Exception, match="not supported for GraphCutLoss"):
        losses.SelfSupervisedLoss(sk.GraphCutLoss())


def test_a_batch_of_one_class_follows_the_formula_where_theirs_gives_zero():
    labels = torch.zeros(24, dtype=torch.long)
    assert losses.SupConLoss(0.1)(Z, labels) == 0
    assert_close(sk.SupConLoss(0.1)(Z, labels), literal.supcon_loss(Z, labels), 1e-10)
