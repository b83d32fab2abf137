"""The total information of each set function in plain torch, with an RBF similarity."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from simkernels.cli import dense
from simkernels.cli.dense_ops import JITTER as JITTER
from simkernels.cli.dense_ops import LAM as LAM
from simkernels.cli.dense_ops import TAU as TAU
from simkernels.cli.dense_ops import class_logdets
from simkernels.cli.dense_ops import graph_cut as graph_cut


def facility_location(z: Tensor, labels: Tensor, sizes: Tensor, members: Tensor | None) -> Tensor:
    logits = partial(dense.rbf_logits, tau=TAU)
    return dense.class_maxima(logits, z, labels, sizes, members).exp().sum()


def logdet_loop(z: Tensor, labels: Tensor) -> Tensor:
    terms = []
    for rows in z.index_select(0, labels.argsort()).split(torch.bincount(labels).tolist()):
        jitter = JITTER * torch.eye(len(rows), dtype=z.dtype, device=z.device)
        terms.append(torch.linalg.slogdet(dense.rbf_logits(rows, rows, TAU).exp() + jitter)[1])
    return torch.stack(terms).sum()


def logdet_padded(z: Tensor, members: Tensor, real: Tensor) -> Tensor:
    return class_logdets(z, members, real).sum()


def logdet_bucketed(z: Tensor, labels: Tensor) -> Tensor:
    """Each class is padded only to the largest within a factor of two of its size."""
    members, real = dense.padded_classes(labels)
    sizes = real.sum(1)
    levels, total = sizes.log2().ceil(), z.new_zeros(())
    for level in levels.unique():
        bucket = levels == level
        largest = int(sizes[bucket].max())
        total = total + logdet_padded(z, members[bucket, :largest], real[bucket, :largest])
    return total


def score_logdet_loop(z: Tensor, labels: Tensor) -> Tensor:
    rows = z * 2**0.5
    classes = rows.index_select(0, labels.argsort()).split(torch.bincount(labels).tolist())
    return torch.stack([dense.gram_logdet(part) for part in classes]).sum() - dense.gram_logdet(
        rows
    )


def as_matrices(z: Tensor) -> Tensor:
    """The rows as a stack of d x d matrices that are positive definite."""
    width = z.shape[1]
    stack = z[: len(z) // width * width].view(-1, width, width)
    return (stack + stack.mT).add_(torch.eye(width, dtype=z.dtype, device=z.device), alpha=width)


def cholesky_logdet(z: Tensor, labels: Tensor) -> Tensor:
    return dense.logdet(as_matrices(z))
