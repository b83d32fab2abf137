"""The losses of rows against other rows, in plain torch. Both sets have every class."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

import simkernels as sk
from simkernels.cli import dense
from simkernels.cli.dense_contrastive import TEMPERATURE

CUT, COVER = sk.GraphCutLoss(), sk.FacilityLocationLoss()


@dataclass(frozen=True)
class TwoSetForm:
    """As `DenseForm`, for formula(z, labels, sizes, references, *layout(their labels))."""

    formula: Callable[..., Any]
    layout: Callable[[Tensor], tuple[Tensor | None, ...]] = dense.with_sizes

    def __call__(self, z: Tensor, labels: Tensor, references: Tensor, names: Tensor) -> Any:
        return self.formula(z, *dense.with_sizes(labels), references, *self.layout(names))

    def compiled(self) -> TwoSetForm:
        return replace(self, formula=torch.compile(self.formula, dynamic=False, fullgraph=True))


def class_sums(u: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
    return u.new_zeros(len(sizes), u.shape[1]).index_add(0, labels, u)


def row_weights(sizes: Tensor, balance: float) -> Tensor:
    """The weight of a row of each class, [K]. Those of all rows sum to 1."""
    weights: Tensor = sizes**-balance
    return weights / (weights * sizes).sum()


def pull(u: Tensor, labels: Tensor, w: Tensor, sums: Tensor, counts: Tensor) -> Tensor:
    """The variance term of unit rows, from the columns' class sums and counts."""
    spread = counts[labels] - (u * sums[labels]).sum(1)
    return (spread * (w / (counts - 1).clamp_min(1))[labels]).sum()


def damping(columns: int, classes: int) -> float:
    """Facility location's factor for large classes."""
    return min(1.0, math.sqrt(128 * classes / columns))


def graph_cut(
    z: Tensor, labels: Tensor, sizes: Tensor, y: Tensor, names: Tensor, counts: Tensor
) -> Tensor:
    u, y, gain = normalize(z), normalize(y), CUT.tau**-2
    w, v = row_weights(sizes, CUT.balance), row_weights(counts, CUT.balance)
    logits = torch.addmm((v.log() - gain)[names].to(u), u, y.T, alpha=gain)
    by_row = logits.masked_fill(labels[:, None] == names, -torch.inf).exp().sum(1)
    cut = (by_row * w[labels]).sum() / (1 - (w * sizes * v * counts).sum())
    variance = pull(u, labels, w, class_sums(y, names, counts), counts)
    return 2.5 * cut.log() + 100 * CUT.variance_weight * variance


def facility_location(
    z: Tensor,
    labels: Tensor,
    sizes: Tensor,
    y: Tensor,
    names: Tensor,
    counts: Tensor,
    members: Tensor | None,
) -> Tensor:
    u, y, w, k = normalize(z), normalize(y), row_weights(sizes, COVER.balance), len(counts)
    if members is None:
        cosines = y @ u.T
        lowest, index = cosines.new_full((k, len(u)), -torch.inf), names[:, None].expand_as(cosines)
        nearest = lowest.scatter_reduce(0, index, cosines, "amax").T
    else:
        cosines = u @ y.index_select(0, members.flatten()).T
        nearest = cosines.view(len(u), *members.shape).max(2).values
    is_other = labels[:, None] != torch.arange(k, device=z.device)
    cover = ((((nearest - 1) / COVER.tau**2).exp() * is_other).sum(1) * w[labels]).sum() / (k - 1)
    variance = pull(u, labels, w, class_sums(y, names, counts), counts)
    return damping(len(y), k) * (1.5 * cover.log() + 37.5 * COVER.variance_weight * variance)


def supcon(
    z: Tensor, labels: Tensor, sizes: Tensor, y: Tensor, names: Tensor, counts: Tensor
) -> Tensor:
    scaled, y = normalize(z) / TEMPERATURE, normalize(y)
    means = class_sums(y, names, counts) / counts[:, None]
    return ((scaled @ y.T).logsumexp(1) - (scaled * means[labels]).sum(1)).mean()


def supcon_with_bank(
    z: Tensor, labels: Tensor, sizes: Tensor, bank: Tensor, names: Tensor, counts: Tensor
) -> Tensor:
    """The bank's rows have unit length already."""
    u = normalize(z)
    scaled, sums = u / TEMPERATURE, class_sums(bank, names, counts) + class_sums(u, labels, sizes)
    within = (scaled @ u.T).diagonal_scatter(u.new_full((len(u),), -torch.inf))
    every = torch.logaddexp(within.logsumexp(1), (scaled @ bank.T).logsumexp(1))
    return (every - (scaled * (sums[labels] - u)).sum(1) / (counts + sizes - 1)[labels]).mean()


def infonce(queries: Tensor, keys: Tensor, *negatives: Tensor) -> Tensor:
    columns = normalize(torch.cat([keys, *negatives]) if negatives else keys)
    own = torch.arange(len(queries), device=queries.device)
    return cross_entropy((normalize(queries) / TEMPERATURE) @ columns.T, own)
