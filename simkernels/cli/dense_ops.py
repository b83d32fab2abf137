"""The public ops, and graph cut's total information, in plain torch."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from simkernels.cli import dense

TAU = 1.0
LAM = 0.5
JITTER = 0.5

logits = partial(dense.rbf_logits, tau=TAU)


def sum_rows(values: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
    return values.new_zeros(len(sizes), values.shape[1]).index_add(0, labels, values)


def graph_cut(z: Tensor, labels: Tensor) -> Tensor:
    weights = torch.where(labels[:, None] == labels, LAM - 1, LAM)
    return (dense.rbf_logits(z, z, TAU).exp() * weights).sum()


def halves(z: Tensor) -> tuple[Tensor, Tensor]:
    x, y = z.chunk(2)
    return x, y


def distances(z: Tensor, labels: Tensor) -> Tensor:
    return torch.cdist(*halves(z))


def similarity(z: Tensor, labels: Tensor) -> Tensor:
    return dense.rbf_logits(z, z, TAU).exp()


def class_sums(z: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
    return sum_rows(logits(z, z).exp(), labels, sizes).T


def block_sums(z: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
    return sum_rows(class_sums(z, labels, sizes), labels, sizes)


def class_max(z: Tensor, labels: Tensor, sizes: Tensor, members: Tensor | None) -> Tensor:
    return dense.class_maxima(logits, z, labels, sizes, members).exp()


def class_logdets(z: Tensor, members: Tensor, real: Tensor) -> Tensor:
    rows = z.index_select(0, members.flatten()).view(*members.shape, -1)
    blocks = dense.rbf_logits(rows, rows, TAU).exp() * (real[:, :, None] & real[:, None])
    # Padding becomes an identity block, which adds nothing to the log-determinant.
    return dense.logdet(blocks + torch.diag_embed(torch.where(real, JITTER, 1.0)))
