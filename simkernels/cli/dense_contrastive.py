"""SupCon and the SCoRe losses, with their default settings, in vectorised plain torch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from simkernels.cli import dense

TEMPERATURE = 0.1
SCORE_SCALE = 0.7 / 0.07
LAMDA = 0.5


def is_self(z: Tensor) -> Tensor:
    index = torch.arange(len(z), device=z.device)
    return index[:, None] == index


def infonce(queries: Tensor, keys: Tensor) -> Tensor:
    """The symmetric form."""
    logits = (normalize(queries) / TEMPERATURE) @ normalize(keys).T
    own = torch.arange(len(logits), device=logits.device)
    return (cross_entropy(logits, own) + cross_entropy(logits.T, own)) / 2


def supcon(z: Tensor, labels: Tensor) -> Tensor:
    z = normalize(z)
    logits, own = (z / TEMPERATURE) @ z.T, is_self(z)
    positive = (labels[:, None] == labels) & ~own
    counts = positive.sum(1)
    attraction = (logits * positive).sum(1) / counts.clamp_min(1)
    terms = logits.masked_fill(own, -torch.inf).logsumexp(1) - attraction
    return (terms * (counts > 0)).sum() / (counts > 0).sum().clamp_min(1)


def euclidean(z: Tensor) -> Tensor:
    squared = -2 * dense.rbf_logits(z, z, 1.0)
    distances = squared.masked_fill(is_self(z), 0).clamp_min(1e-20).sqrt()
    return 1 - distances / distances.amax()


def score_facility_location(z: Tensor, labels: Tensor) -> Tensor:
    terms = torch.where(labels[:, None] == labels, 1, euclidean(z).exp())
    return SCORE_SCALE * LAMDA * terms.sum(1).log().mean()


def score_graph_cut(z: Tensor, labels: Tensor) -> Tensor:
    s, same = euclidean(z), labels[:, None] == labels
    own, defined = (s * same).sum(1), same.sum(1) > 1
    ratios = torch.where(defined, LAMDA * (own - 1) / (s.sum(1) - own), 1)
    return -SCORE_SCALE * ratios.log().sum() / defined.sum()


def score_logdet(z: Tensor, members: Tensor, real: Tensor) -> Tensor:
    """The jitter's logarithms cancel, once each block is taken as I + 2 Z Z^T."""
    rows = z * 2**0.5
    padded = rows.index_select(0, members.flatten()).view(*members.shape, -1) * real[..., None]
    return dense.gram_logdet(padded).sum() - dense.gram_logdet(rows)
