"""The three default losses in plain torch, for the demo and the benchmarks to time."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from simkernels.cli import dense
from simkernels.cli.dense import DenseForm
from simkernels.losses import FacilityLocationLoss, GraphCutLoss, LogDetLoss


def _row_weights(n: Tensor, balance: float) -> Tensor:
    """The weight of a row of each class, [K]. Those of all rows sum to 1."""
    weights: Tensor = n**-balance
    return weights / (weights @ n)


def _variance(z: Tensor, labels: Tensor, n: Tensor, w: Tensor) -> Tensor:
    """The weighted mean of the classes' sample variances. Rows have unit length."""
    sums = z.new_zeros(len(n), z.shape[1]).index_add(0, labels, z)
    return (w / (n - 1).clamp_min(1) * (n * n - sums.square().sum(1))).sum()


def _unit_rbf_logits(x: Tensor, y: Tensor, tau: float) -> Tensor:
    """On unit rows, -|x - y|^2 / 2 is x . y - 1."""
    return torch.addmm(x.new_full((), -1 / tau**2), x, y.T, alpha=1 / tau**2)


def _graph_cut(
    z: Tensor, labels: Tensor, sizes: Tensor, *, tau: float, variance_weight: float, balance: float
) -> Tensor:
    z, n = normalize(z), sizes.to(z.dtype)
    w = _row_weights(n, balance)
    weights = torch.where(labels[:, None] == labels, 0, w[labels, None] * w[labels])
    cut = (_unit_rbf_logits(z, z, tau).exp() * weights).sum() / (1 - (w * n).square().sum())
    return 2.5 * cut.log() + 100 * variance_weight * _variance(z, labels, n, w)


def _facility_location(
    z: Tensor,
    labels: Tensor,
    sizes: Tensor,
    members: Tensor | None,
    *,
    tau: float,
    variance_weight: float,
    balance: float,
) -> Tensor:
    z, n, k = normalize(z), sizes.to(z.dtype), len(sizes)
    w = _row_weights(n, balance)
    nearest = dense.class_maxima(partial(_unit_rbf_logits, tau=tau), z, labels, sizes, members)
    by_row = (nearest.exp() * (labels[:, None] != torch.arange(k, device=z.device))).sum(1)
    cover = (by_row * w[labels]).sum() / (k - 1)
    value = 1.5 * cover.log() + 37.5 * variance_weight * _variance(z, labels, n, w)
    return value * (128 / n.mean()).sqrt().clamp_max(1)


def _logdet(
    z: Tensor,
    labels: Tensor,
    sizes: Tensor,
    *,
    jitter: float,
    variance_weight: float,
    balance: float,
) -> Tensor:
    """With lam = 0, which leaves out the classes' own determinants."""
    z, n = normalize(z), sizes.to(z.dtype)
    w = _row_weights(n, balance)
    volume = dense.gram_logdet(z * (8 / jitter * w).sqrt()[labels, None])
    return -3 * volume + 33 * variance_weight * _variance(z, labels, n, w)


def _with_defaults(formula: Callable[..., Tensor], loss: type[nn.Module]) -> Callable[..., Tensor]:
    """Fill in the formula's settings from the loss's signature, so that they cannot drift."""
    defaults = inspect.signature(loss).parameters
    settings = inspect.getfullargspec(formula).kwonlyargs
    return partial(formula, **{name: defaults[name].default for name in settings})


GRAPH_CUT = DenseForm(_with_defaults(_graph_cut, GraphCutLoss), dense.with_sizes)
FACILITY_LOCATION = DenseForm(
    _with_defaults(_facility_location, FacilityLocationLoss), dense.maxima_layout
)
LOGDET = DenseForm(_with_defaults(_logdet, LogDetLoss), dense.with_sizes)

DEFAULT_LOSSES: tuple[tuple[nn.Module, DenseForm], ...] = (
    (GraphCutLoss(), GRAPH_CUT),
    (FacilityLocationLoss(), FACILITY_LOCATION),
    (LogDetLoss(), LOGDET),
)
