"""Seeded batches of rows and labels."""

from collections.abc import Sequence

import literal
import torch
from calls import Call
from torch import Tensor

SIZES = (7, 1, 12, 2, 5)


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=generator(seed), dtype=torch.float64)


def shuffled_labels(sizes: Sequence[int], seed: int = 0) -> Tensor:
    """Labels with gaps, in random order; the classes have `sizes` rows in ascending order."""
    counts = torch.tensor(sizes, dtype=torch.long)
    labels = (3 * torch.arange(len(sizes)) + 2).repeat_interleave(counts)
    return labels[torch.randperm(len(labels), generator=generator(seed))]


def tied_rows(call: Call, z: Tensor, labels: Tensor) -> Tensor:
    """The rows whose two best matches in some class are so close that either may win."""
    z = literal.unit_rows(z) if call.normalizes else z
    if literal.kind(call.similarity) in ("Dot", "Cosine"):
        scores = literal.pairwise_similarity(z, similarity=call.similarity)
    else:
        scores = -literal.pairwise_distances(z, squared=True)
    tied = torch.zeros(len(z), dtype=torch.bool)
    classes, counts = labels.unique(return_counts=True)
    for label in classes[counts > 1]:
        best, second = scores[:, labels == label].topk(2).values.T
        tied |= best - second < 1e-5 * (1 + best.abs())
    return tied


def draw(
    call: Call,
    sizes: Sequence[int] = SIZES,
    width: int = 5,
    *,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    seed: int = 0,
    centres: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Rows within about 1 of `centres`, at which `call` has one gradient only, and their labels."""
    labels = shuffled_labels(sizes, seed)

    def rows(attempt: int) -> Tensor:
        noise = randn(len(labels), width, seed=1000 * seed + attempt) + 0.3
        return (centres + noise / width**0.5).to(dtype)

    z = rows(0)
    for attempt in range(1, 100):
        if not call.takes_max or not (tied := tied_rows(call, z, labels)).any():
            return z.to(device), labels.to(device)
        z[tied] = rows(attempt)[tied]
    raise ValueError(f"{len(z)} rows of width {width} are too crowded to be free of ties")
