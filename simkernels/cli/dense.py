"""Our formulas in plain torch, as fast as we know how to write them, to time ourselves against.

Labels must be 0..K-1 with none missing, and nothing is checked: every shortcut favours torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# Measured: padding beats scatter_reduce until it adds about half as many rows again.
_MAX_PADDING = 1.5


@dataclass(frozen=True)
class DenseForm:
    """A loss `formula(z, *layout(labels))`.

    `layout` holds the work whose shapes depend on the labels, which cannot be compiled. It runs
    in every call, as it would for each new batch.
    """

    formula: Callable[..., Tensor]
    layout: Callable[[Tensor], tuple[Tensor | None, ...]] = lambda labels: (labels,)

    def __call__(self, z: Tensor, labels: Tensor) -> Tensor:
        return self.formula(z, *self.layout(labels))

    def compiled(self) -> DenseForm:
        """The same loss under `torch.compile`, specialised to the shapes that it meets."""
        return replace(self, formula=torch.compile(self.formula, dynamic=False, fullgraph=True))


def rbf_logits(x: Tensor, y: Tensor, tau: float) -> Tensor:
    """-|x_i - y_j|^2 / (2 tau^2), from one matrix product: [..., N, M]."""
    scaled = x / tau**2 if tau != 1 else x
    x_term = x.square().sum(-1, keepdim=True) / (-2 * tau**2)
    y_term = x_term if y is x else y.square().sum(-1, keepdim=True) / (-2 * tau**2)
    if torch.compiler.is_compiling() or y.shape[-2] < 4 * y.shape[-1]:
        return scaled @ y.mT + x_term + y_term.mT
    # Two more columns let the product add the norms, which saves four passes over N x M.
    left = torch.cat([scaled, x_term, torch.ones_like(x_term)], -1)
    right = torch.cat([y, torch.ones_like(y_term), y_term], -1)
    return left @ right.mT


def padded_classes(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's row numbers, padded with its last: [K, largest]. And which are not padding."""
    sizes = torch.bincount(labels)[:, None]
    slots = torch.arange(int(sizes.max()), device=labels.device)
    starts = sizes.cumsum(0) - sizes
    return labels.argsort()[starts + torch.minimum(slots, sizes - 1)], slots < sizes


def maxima_layout(labels: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The labels, the class sizes, and the padded classes if they are near enough in size."""
    sizes = torch.bincount(labels)
    even = len(sizes) * int(sizes.max()) <= _MAX_PADDING * len(labels)
    return labels, sizes, padded_classes(labels)[0] if even else None


def class_maxima(
    score: Callable[[Tensor, Tensor], Tensor],
    z: Tensor,
    labels: Tensor,
    sizes: Tensor,
    members: Tensor | None,
) -> Tensor:
    """Each row's largest symmetric `score` against each class: [N, K]."""
    if members is not None:
        scores = score(z, z.index_select(0, members.flatten()))
        return scores.view(len(z), *members.shape).max(2).values
    scores = score(z, z)
    lowest = scores.new_full((len(sizes), len(z)), -torch.inf)
    return lowest.scatter_reduce(0, labels[:, None].expand_as(scores), scores, "amax").T


def logdet(matrices: Tensor) -> Tensor:
    """The log-determinant of positive definite matrices: [..., n, n] -> [...]."""
    factor: Tensor = torch.linalg.cholesky(matrices)
    return 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def gram_logdet(u: Tensor) -> Tensor:
    """logdet(I + U U^T), from the smaller of U U^T and U^T U."""
    gram = u @ u.mT if u.shape[-2] < u.shape[-1] else u.mT @ u
    return logdet(gram + torch.eye(gram.shape[-1], dtype=u.dtype, device=u.device))


def with_sizes(labels: Tensor) -> tuple[Tensor, Tensor]:
    return labels, torch.bincount(labels)
