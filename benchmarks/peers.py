"""The total information of each set function in plain torch, with an RBF similarity."""

from __future__ import annotations

from functools import partial
from typing import Any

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


def nearest_members(z: Tensor, members: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The largest z_i . member + bias for each row, and that member's number: [N], [N]."""
    if len(members) < 32:  # a maximum along so short an axis is slow unless it is the outer one
        return torch.addmm(bias[:, None], members, z.T).max(0)
    return torch.addmm(bias, z, members.T).max(1)


class HandTunedFacilityLocation(torch.autograd.Function):
    """A loop over classes finds the winners, and sparse products give their gradient.

    The products are `embedding_bag`, which measured two to three times as fast as `torch.sparse`.
    """

    @staticmethod
    def forward(ctx: Any, z: Tensor, labels: Tensor) -> Tensor:
        order, sizes = labels.argsort(), torch.bincount(labels)
        bias = z.square().sum(1) / -2
        classes = (t.index_select(0, order).split(sizes.tolist()) for t in (z, bias))
        found = [nearest_members(z, *each) for each in zip(*classes, strict=True)]
        best, within = (torch.stack(part, 1) for part in zip(*found, strict=True))  # [N, K]
        similarities = best.add_(bias[:, None]).div_(TAU**2).exp_()
        ctx.save_for_backward(z, order[within.add_(sizes.cumsum(0) - sizes)], similarities)
        return similarities.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        z, winners, similarities = ctx.saved_tensors
        n, k = winners.shape
        product = partial(torch.nn.functional.embedding_bag, weight=z.detach(), mode="sum")
        pairs, weights = winners.flatten(), similarities.flatten()
        by_winner, wins = pairs.int().argsort(), torch.bincount(pairs, minlength=n)
        pull = product(winners, per_sample_weights=similarities) + product(
            by_winner // k, offsets=wins.cumsum(0) - wins, per_sample_weights=weights[by_winner]
        )
        totals = similarities.sum(1).index_add_(0, pairs, weights)
        return pull.addcmul_(totals[:, None], z, value=-1).mul_(upstream / TAU**2), None


def logdet_loop(z: Tensor, labels: Tensor) -> Tensor:
    terms = []
    for rows in z.index_select(0, labels.argsort()).split(torch.bincount(labels).tolist()):
        jitter = JITTER * torch.eye(len(rows), dtype=z.dtype, device=z.device)
        terms.append(torch.linalg.slogdet(dense.rbf_logits(rows, rows, TAU).exp() + jitter)[1])
    return torch.stack(terms).sum()


def logdet_padded(z: Tensor, members: Tensor, real: Tensor) -> Tensor:
    return class_logdets(z, members, real).sum()


def as_matrices(z: Tensor) -> Tensor:
    """The rows as a stack of d x d matrices that are positive definite."""
    width = z.shape[1]
    stack = z[: len(z) // width * width].view(-1, width, width)
    return (stack + stack.mT).add_(torch.eye(width, dtype=z.dtype, device=z.device), alpha=width)


def cholesky_logdet(z: Tensor, labels: Tensor) -> Tensor:
    return dense.logdet(as_matrices(z))
