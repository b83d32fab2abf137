"""Losses in torch with their gradients written by hand: in place, and using each symmetry.

Each formula gives its value, and then the gradient of each input that needs one. Cosines are at
most 1, so no exponential needs a running maximum.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import simkernels as sk
from benchmarks.peers import LAM, TAU
from benchmarks.peers_two_sets import COVER, CUT, class_sums, damping, pull, row_weights
from simkernels.cli import dense
from simkernels.cli.dense_contrastive import TEMPERATURE

GAIN = 1 / TEMPERATURE
VOLUME = sk.LogDetLoss()
Both = tuple[Tensor, ...]


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Callable[..., Both], *inputs: Tensor) -> Tensor:
        value, *ctx.grads = formula(*(part.detach() for part in inputs))
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = iter(ctx.grads)
        return tuple(next(grads).mul_(upstream) if need else None for need in ctx.needs_input_grad)


def differentiable(formula: Callable[..., Both]) -> Callable[..., Tensor]:
    return partial(_WithGradients.apply, formula)


def _unit(z: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The unit rows, and the way back for their gradient."""
    lengths = z.norm(dim=1, keepdim=True)
    u = z / lengths
    return u, lambda grad: grad.addcmul_(u, (u * grad).sum(1, keepdim=True), value=-1).div_(lengths)


def _shares(x: Tensor, y: Tensor, gain: float) -> Tensor:
    """exp(gain (x_i . y_j - 1))"""
    return torch.addmm(x.new_full((), -gain), x, y.T, alpha=gain).exp_()


def _add_pull(
    weight: float, u: Tensor, labels: Tensor, sizes: Tensor, w: Tensor, grad: Tensor
) -> Tensor:
    """Gives the variance term of one set, and adds its gradient."""
    sums, shares = class_sums(u, labels, sizes), weight * w / (sizes - 1).clamp_min(1)
    grad.sub_((sums * (2 * shares[:, None]).to(u)).index_select(0, labels))
    return (shares * (sizes**2 - sums.square().sum(1))).sum()


def graph_cut(z: Tensor, labels: Tensor) -> Both:
    terms = dense.rbf_logits(z, z, TAU).exp_()
    terms.mul_(torch.where(labels[:, None] == labels, z.new_full((), LAM - 1), LAM))
    sums = terms.sum(1, keepdim=True)
    return sums.sum(), torch.addmm(sums * z, terms, z, beta=-2 / TAU**2, alpha=2 / TAU**2)


def _log_cut(
    u: Tensor, labels: Tensor, w: Tensor, y: Tensor, names: Tensor, v: Tensor, pairs: Tensor
) -> Both:
    """2.5 log(cut) for rows and columns with these weights, and the rows' gradient."""
    terms = _shares(u, y, CUT.tau**-2).masked_fill_(labels[:, None] == names, 0).mul_(v.to(u))
    total = (terms.sum(1) * w).sum()
    factors = (w * (2.5 / CUT.tau**2 / total))[:, None].to(u)
    return 2.5 * (total / pairs).log(), (terms @ y).mul_(factors)


def graph_cut_loss(z: Tensor, labels: Tensor, sizes: Tensor) -> Both:
    (u, back), w = _unit(z), row_weights(sizes, CUT.balance)
    side = u, labels, w[labels]
    value, grad = _log_cut(*side, *side, 1 - (w * sizes).square().sum())
    value = value + _add_pull(100 * CUT.variance_weight, u, labels, sizes, w, grad.mul_(2))
    return value, back(grad)


def graph_cut_against(
    z: Tensor, labels: Tensor, sizes: Tensor, y: Tensor, names: Tensor, counts: Tensor
) -> Both:
    (u, back), y = _unit(z), _unit(y)[0]
    w, v = row_weights(sizes, CUT.balance), row_weights(counts, CUT.balance)
    pairs = 1 - (w * sizes * v * counts).sum()
    value, grad = _log_cut(u, labels, w[labels], y, names, v[names], pairs)
    sums, w = class_sums(y, names, counts), 100 * CUT.variance_weight * w
    grad.sub_((sums * (w / (counts - 1).clamp_min(1))[:, None]).index_select(0, labels))
    return value + pull(u, labels, w, sums, counts), back(grad)


def _nearest(z: Tensor, labels: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """-|z_i - z_j|^2 / 2 for the nearest j of each class, and that j: [N, K] each."""

    def best(members: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        if len(members) < 32:  # a maximum along so short an axis is slow unless it is the outer one
            return torch.addmm(bias[:, None], members, z.T).max(0)
        return torch.addmm(bias, z, members.T).max(1)

    order, bias = labels.argsort(), z.square().sum(1) / -2
    classes = (part.index_select(0, order).split(sizes.tolist()) for part in (z, bias))
    found = [best(*each) for each in zip(*classes, strict=True)]
    values, within = (torch.stack(part, 1) for part in zip(*found, strict=True))
    return values.add_(bias[:, None]), order[within.add_(sizes.cumsum(0) - sizes)]


def _through_winners(z: Tensor, winners: Tensor, slopes: Tensor) -> Tensor:
    """The gradient of `_nearest`. embedding_bag measured 2 to 3 times as fast as torch.sparse."""
    n, k = winners.shape
    product = partial(torch.nn.functional.embedding_bag, weight=z, mode="sum")
    pairs, weights = winners.flatten(), slopes.flatten()
    by_winner, wins = pairs.int().argsort(), torch.bincount(pairs, minlength=n)
    grad = product(winners, per_sample_weights=slopes) + product(
        by_winner // k, offsets=wins.cumsum(0) - wins, per_sample_weights=weights[by_winner]
    )
    return grad.addcmul_(slopes.sum(1).index_add_(0, pairs, weights)[:, None], z, value=-1)


def facility_location(z: Tensor, labels: Tensor, sizes: Tensor) -> Both:
    values, winners = _nearest(z, labels, sizes)
    terms = values.div_(TAU**2).exp_()
    return terms.sum(), _through_winners(z, winners, terms).div_(TAU**2)


def facility_location_loss(z: Tensor, labels: Tensor, sizes: Tensor) -> Both:
    (u, back), w = _unit(z), row_weights(sizes, COVER.balance)
    values, winners = _nearest(u, labels, sizes)
    terms = values.div_(COVER.tau**2).exp_().scatter_(1, labels[:, None], 0).mul_(w[labels, None])
    total, factor = terms.sum(), damping(len(z), len(sizes))
    grad = _through_winners(u, winners, terms).mul_(1.5 * factor / COVER.tau**2 / total)
    variance = _add_pull(37.5 * factor * COVER.variance_weight, u, labels, sizes, w, grad)
    return 1.5 * factor * (total / (len(sizes) - 1)).log() + variance, back(grad)


def logdet_loss(z: Tensor, labels: Tensor, sizes: Tensor) -> Both:
    (u, back), w = _unit(z), row_weights(sizes, VOLUME.balance)
    roots = (8 / VOLUME.jitter * w).sqrt()[labels, None]
    is_wide, scaled = len(u) < u.shape[1], u * roots
    short = scaled if is_wide else scaled.T
    gram = short @ short.T
    gram.diagonal().add_(1)
    factor = torch.linalg.cholesky(gram)
    inverse = torch.cholesky_inverse(factor)
    grad = (inverse @ scaled if is_wide else scaled @ inverse).mul_(-6 * roots)
    variance = _add_pull(33 * VOLUME.variance_weight, u, labels, sizes, w, grad)
    return variance - 6 * factor.diagonal().log().sum(), back(grad)


def supcon(z: Tensor, labels: Tensor, sizes: Tensor) -> Both:
    u, back = _unit(z)
    terms, others = _shares(u, u, GAIN), sizes[labels] - 1
    terms.diagonal().zero_()
    totals, weights = terms.sum(1), (others > 0) / (others > 0).sum().clamp_min(1)
    positives = class_sums(u, labels, sizes).index_select(0, labels).sub_(u)
    positives.mul_((weights / others.clamp_min(1))[:, None])
    value = (weights * (totals.log() + GAIN)).sum() - GAIN * (u * positives).sum()
    factors = (weights / totals).to(u)
    terms.mul_(factors[:, None] + factors)
    return value, back(torch.addmm(positives, terms, u, beta=-2 * GAIN, alpha=GAIN))


def supcon_against(
    z: Tensor, labels: Tensor, sizes: Tensor, y: Tensor, names: Tensor, counts: Tensor
) -> Both:
    (u, back), y = _unit(z), _unit(y)[0]
    terms, means = _shares(u, y, GAIN), (class_sums(y, names, counts) / counts[:, None])[labels]
    totals = terms.sum(1, keepdim=True)
    value = totals.log().mean() + GAIN * (1 - (u * means).sum() / len(u))
    return value, back((terms @ y).div_(totals).sub_(means).mul_(GAIN / len(u)))


def infonce(queries: Tensor, keys: Tensor, *negatives: Tensor, symmetric: bool = False) -> Both:
    """The negatives get no gradient. The symmetric form takes none."""
    (q, q_back), (k, k_back), n = _unit(queries), _unit(keys), len(queries)
    columns = torch.cat([k, _unit(*negatives)[0]]) if negatives else k
    terms = _shares(q, columns, GAIN)
    by_row = terms.sum(1, keepdim=True)
    value = (by_row[:, 0] / terms.diagonal()).log().mean()
    if symmetric:
        by_column = terms.sum(0)
        value = (value + (by_column / terms.diagonal()).log().mean()) / 2
        terms.mul_(0.5 / by_row + 0.5 / by_column)
    else:
        terms.div_(by_row)
    terms.diagonal().sub_(1)
    q_grad, k_grad = (terms @ columns).mul_(GAIN / n), (terms[:, :n].T @ q).mul_(GAIN / n)
    return value, q_back(q_grad), k_back(k_grad)
