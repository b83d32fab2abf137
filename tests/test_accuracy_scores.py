"""The scores behind the accuracy tables of docs/losses.md agree with other libraries'."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from batches import generator, randn
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN
from sklearn.metrics import balanced_accuracy_score
from torch.nn.functional import normalize

SOURCE = Path(__file__).parents[1] / "benchmarks" / "accuracy_scores.py"
scores = SimpleNamespace(**runpy.run_path(str(SOURCE)))
LABELS = torch.repeat_interleave(torch.tensor([40, 1, 13, 2, 7]))


def test_map_at_r_is_that_of_pytorch_metric_learning():
    z = normalize(randn(5, 8, seed=1)[LABELS] + randn(len(LABELS), 8))
    name = "mean_average_precision_at_r"
    peer = AccuracyCalculator((name,), knn_func=CustomKNN(CosineSimilarity()), device=z.device)
    want = 100 * peer.get_accuracy(z, LABELS)[name]
    assert scores.map_at_r(scores.Rows(z, LABELS)) == pytest.approx(want, rel=1e-6)


def test_balanced_accuracy_is_that_of_scikit_learn():
    predicted = LABELS.where(torch.rand(len(LABELS), generator=generator(0)) < 0.7, 2)
    want = 100 * balanced_accuracy_score(LABELS, predicted)
    assert scores.balanced_accuracy(predicted, LABELS) == pytest.approx(want, rel=1e-6)
