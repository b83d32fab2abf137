"""Mutual information and the further set functions in vectorised plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from simkernels.cli import dense
from simkernels.cli.dense_ops import JITTER, logits, sum_rows

TEMPERATURE = 0.1
ALPHA = 0.02
COVARIANCE_JITTER = 1e-3


def gcmi(z: Tensor, labels: Tensor) -> Tensor:
    return (logits(z, z).exp() * (labels[:, None] != labels)).sum() / 2


def flqmi(z: Tensor, labels: Tensor, sizes: Tensor, members: Tensor | None) -> Tensor:
    """A row's maximum over its own class is 1."""
    return dense.class_maxima(logits, z, labels, sizes, members).exp().sum() - len(z)


def flvmi(z: Tensor, labels: Tensor, sizes: Tensor, members: Tensor | None) -> Tensor:
    ranked = dense.class_maxima(logits, z, labels, sizes, members).sort(descending=True).values
    return (ranked.exp() * torch.arange(len(sizes), device=z.device)).sum()


def soft_facility_location(z: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
    """RBF lies in [0, 1], so at this temperature the exponentials need no shift."""
    shares = (logits(z, z).exp() / TEMPERATURE).exp()
    return TEMPERATURE * sum_rows(shares, labels, sizes).log().sum()


def saturated_coverage(z: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
    sums = sum_rows(logits(z, z).exp(), labels, sizes)
    return torch.minimum(sums, ALPHA * sums.sum(0)).sum()


def logdet_mi(z: Tensor, members: Tensor, real: Tensor) -> Tensor:
    """All similarities once, and then every union as one padded batch."""
    k, size = members.shape
    rows = z.index_select(0, members.flatten())
    s = logits(rows, rows).exp() * torch.outer(real.flatten(), real.flatten())
    s = s + torch.where(real, JITTER, 1.0).flatten().diag()
    blocks = s.view(k, size, k, size).transpose(1, 2).flatten(0, 1)
    a, b = torch.triu_indices(k, k, 1, device=z.device)
    own, cross = blocks[:: k + 1], blocks.index_select(0, a * k + b)
    top = torch.cat([own.index_select(0, a), cross], 2)
    bottom = torch.cat([cross.mT, own.index_select(0, b)], 2)
    return (k - 1) * dense.logdet(own).sum() - dense.logdet(torch.cat([top, bottom], 1)).sum()


def covariance_logdet(z: Tensor, members: Tensor, real: Tensor) -> Tensor:
    """In float64, as ours is, on the smaller side of the padded classes."""
    counts, width = real.sum(1).double()[:, None, None], z.shape[1]
    rows = z.double().index_select(0, members.flatten()).view(*members.shape, -1) * real[..., None]
    rows = (rows - rows.sum(1, keepdim=True) / counts) * (real[..., None] * counts.rsqrt())
    gram = rows @ rows.mT if rows.shape[1] < width else rows.mT @ rows
    jitter = COVARIANCE_JITTER * torch.eye(gram.shape[1], dtype=gram.dtype, device=z.device)
    zeros = len(gram) * (width - gram.shape[1])
    return dense.logdet(gram + jitter).sum() + zeros * jitter[0, 0].log()
