"""The public ops in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from benchmarks.peers import TAU
from benchmarks.peers_information import logits, sum_rows
from simkernels.cli import dense


def halves(z: Tensor) -> tuple[Tensor, ...]:
    return z.chunk(2)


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


def as_matrices(z: Tensor) -> Tensor:
    """The rows as a stack of d x d matrices that are positive definite."""
    width = z.shape[1]
    stack = z[: len(z) // width * width].view(-1, width, width)
    return (stack + stack.mT).add_(torch.eye(width, dtype=z.dtype, device=z.device), alpha=width)


def cholesky_logdet(z: Tensor, labels: Tensor) -> Tensor:
    return dense.logdet(as_matrices(z))
