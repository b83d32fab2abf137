"""Two more opinions on a sample's class, and their blend with the network's.

The nearest training row of each class mends the network's errors where classes come in many small
clusters. A linear model is hard to beat where there are far more columns than rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.preprocessing import normalize

from simkernels.backends import backend_for, on_backend
from simkernels.backends.contract import Reduction
from simkernels.batch import Batch, Groups
from simkernels.ciml.linear import Linear
from simkernels.ciml.samples import Samples
from simkernels.ciml.training import Encoded
from simkernels.files.arrays import Array
from simkernels.similarity import Dot

# The shares that the blend starts from: the network's, the exemplars' and the linear model's.
DENSE_SHARES, SPARSE_SHARES = np.array([0.3, 0.45, 0.25]), np.array([0.125, 0.125, 0.75])
# In nats, for the squared distance from those shares' logarithms. It matters on few rows only.
PULL_TO_START = 1.0


@dataclass(frozen=True)
class Exemplars:
    rows: Array  # [M, V * H] float16: training rows' last hidden layers, sorted by class
    counts: Array  # [K]: how many each class has

    @classmethod
    def fit(cls, encoded: Encoded, labels: Array, classes: int) -> Exemplars:
        rows = _directions(encoded)[labels.argsort(kind="stable")]
        return cls(rows.astype(np.float16), np.bincount(labels, minlength=classes))

    def fits(self, width: int, classes: int) -> bool:
        whole = self.counts.dtype.kind == "i" and self.counts.min() >= 0 and self.counts.any()
        shapes = (self.counts.sum(), width), (classes,)
        return bool(whole and (self.rows.shape, self.counts.shape) == shapes)

    def __call__(self, encoded: Encoded) -> Array:
        """[n, K]: facility location's table, each row's largest cosine with each class."""
        rows, filled = torch.from_numpy(_directions(encoded)), self.counts > 0
        queries = Batch(rows, Groups.of_sizes(np.array([len(rows)])))
        known = Batch(torch.from_numpy(self.rows).double(), Groups.of_sizes(self.counts[filled]))
        with on_backend(None):  # These rows are on the host, wherever the network is.
            backend = backend_for(rows)
        table = backend.class_reduce(queries, known, Dot().phi, Reduction.MAX, range(len(rows)))
        cosines = table.values.numpy().T
        nearest = cosines.min(axis=1, keepdims=True).repeat(len(filled), axis=1)
        nearest[:, filled] = cosines
        return np.asarray(nearest)


def _directions(encoded: Encoded) -> Array:
    hidden = np.hstack(list(encoded.hidden))
    # The root keeps a few large activations from deciding the cosine.
    return np.ascontiguousarray(normalize(np.copysign(np.abs(hidden) ** 0.5, hidden)))


@dataclass(frozen=True)
class Votes:
    exemplars: Exemplars
    linear: Linear

    def __call__(self, samples: Samples, encoded: Encoded) -> Array:
        """[3, n, K]: the network's logits, the nearest exemplars' cosines and the linear logits."""
        return np.stack([encoded.logits, self.exemplars(encoded), self.linear(samples)])


def log_losses(logits: Array, labels: Array) -> Array:
    return np.asarray(-log_softmax(logits, axis=1)[np.arange(len(labels)), labels])


def fit_blend(votes: Array, labels: Array, weights: Array, sparse_share: float) -> Array:
    """The factors [3] of the votes [3, n, K] that give held-out rows the least log loss.

    Their common scale is the temperature, so the blend is calibrated.
    """
    rows, classes = votes.shape[1:]
    spreads = votes.std(axis=2).mean(axis=1).clip(min=1e-6)
    standard = votes / spreads[:, None, None]
    start = np.log(DENSE_SHARES + sparse_share * (SPARSE_SHARES - DENSE_SHARES))
    # A quarter of a row's worth of doubt keeps the scale finite when every held-out row is right.
    doubt = 0.25 / (rows + 1)
    targets = np.full((rows, classes), doubt / (classes - 1))
    targets[np.arange(rows), labels] = 1 - doubt

    def objective(logarithms: Array) -> tuple[float, Array]:
        logs = log_softmax(np.tensordot(np.exp(logarithms), standard, 1), axis=1)
        errors = weights[:, None] * (np.exp(logs) - targets)
        strays = logarithms - start - (logarithms - start).mean()
        slope = np.exp(logarithms) * np.tensordot(standard, errors) + 2 * PULL_TO_START * strays
        return PULL_TO_START * strays @ strays - weights @ (targets * logs).sum(axis=1), slope

    best = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=[(-12, 6)] * 3).x
    return np.asarray(np.exp(best) / spreads)
