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


def _variance(z: Tensor, labels: Tensor, n: Tensor) -> Tensor:
    """The mean of the classes' variances, weighted by n^-1/2. Rows have unit length."""
    means = z.new_zeros(len(n), z.shape[1]).index_add(0, labels, z) / n[:, None]
    return (n.rsqrt() * (1 - means.square().sum(1))).sum() / n.rsqrt().sum()


def _unit_rbf_logits(x: Tensor, y: Tensor, tau: float) -> Tensor:
    """On unit rows, -|x - y|^2 / 2 is x . y - 1."""
    return torch.addmm(x.new_full((), -1 / tau**2), x, y.T, alpha=1 / tau**2)


def _graph_cut(
    z: Tensor, labels: Tensor, sizes: Tensor, *, tau: float, variance_weight: float
) -> Tensor:
    z, n, k = normalize(z), sizes.to(z.dtype), len(sizes)
    shares = 1 / n[labels]
    weights = torch.where(labels[:, None] == labels, 0, shares[:, None] * shares)
    cut = (_unit_rbf_logits(z, z, tau).exp() * weights).sum()
    return cut / (k * (k - 1)) + variance_weight * _variance(z, labels, n)


def _facility_location(
    z: Tensor,
    labels: Tensor,
    sizes: Tensor,
    members: Tensor | None,
    *,
    tau: float,
    variance_weight: float,
) -> Tensor:
    z, n, k = normalize(z), sizes.to(z.dtype), len(sizes)
    nearest = dense.class_maxima(partial(_unit_rbf_logits, tau=tau), z, labels, sizes, members)
    cover = (nearest.exp() * (labels[:, None] != torch.arange(k, device=z.device))).sum()
    return cover / (len(z) * (k - 1)) + variance_weight * _variance(z, labels, n)


def _logdet(
    z: Tensor,
    labels: Tensor,
    sizes: Tensor,
    members: Tensor | None = None,
    real: Tensor | None = None,
    *,
    jitter: float,
    lam: float,
    variance_weight: float,
) -> Tensor:
    """The classes go through a padded batch if one is given, and through a loop if not."""
    z, n = normalize(z), sizes.to(z.dtype)
    u = z * (jitter * n[labels, None]).rsqrt()
    if members is None or real is None:
        classes = u.index_select(0, labels.argsort()).split(sizes.tolist())
        own = torch.stack([dense.gram_logdet(rows) for rows in classes])
    else:
        padded = u.index_select(0, members.flatten()).view(*members.shape, -1)
        own = dense.gram_logdet(padded * real[..., None])
    spread = lam * own.sum() - dense.gram_logdet(u)
    return spread / len(n) + variance_weight * _variance(z, labels, n)


def _with_defaults(formula: Callable[..., Tensor], loss: type[nn.Module]) -> Callable[..., Tensor]:
    """Fill in the formula's settings from the loss's signature, so that they cannot drift."""
    defaults = inspect.signature(loss).parameters
    settings = inspect.getfullargspec(formula).kwonlyargs
    return partial(formula, **{name: defaults[name].default for name in settings})


def _with_padding(labels: Tensor) -> tuple[Tensor, ...]:
    return *dense.with_sizes(labels), *dense.padded_classes(labels)


GRAPH_CUT = DenseForm(_with_defaults(_graph_cut, GraphCutLoss), dense.with_sizes)
FACILITY_LOCATION = DenseForm(
    _with_defaults(_facility_location, FacilityLocationLoss), dense.maxima_layout
)
LOGDET = DenseForm(_with_defaults(_logdet, LogDetLoss), _with_padding)
LOGDET_LOOP = DenseForm(LOGDET.formula, dense.with_sizes)

DEFAULT_LOSSES: tuple[tuple[nn.Module, DenseForm], ...] = (
    (GraphCutLoss(), GRAPH_CUT),
    (FacilityLocationLoss(), FACILITY_LOCATION),
    (LogDetLoss(), LOGDET),
)
