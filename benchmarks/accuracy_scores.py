"""How `accuracy.py` scores embeddings. Rows have unit length, and scores are in %."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

NEIGHBOURS = 10


class Rows(NamedTuple):
    x: Tensor  # [N, features]
    y: Tensor  # [N], from 0 to K - 1

    def take(self, which: Tensor) -> "Rows":
        return Rows(self.x[which], self.y[which])


def by_centroid(known: Rows, z: Tensor) -> Tensor:
    """The class of the nearest centroid."""
    sums = z.new_zeros(int(known.y.max()) + 1, z.shape[1]).index_add(0, known.y, known.x)
    return (z @ normalize(sums).T).argmax(1)


def by_neighbours(known: Rows, z: Tensor) -> Tensor:
    """The nearest rows' vote, each weighted by 1 / its class's size, as balanced accuracy wants."""
    sizes, classes = known.y.bincount(), known.y[(z @ known.x.T).topk(NEIGHBOURS).indices]
    return z.new_zeros(len(z), len(sizes)).scatter_add(1, classes, 1 / sizes[classes]).argmax(1)


def balanced_accuracy(predicted: Tensor, y: Tensor) -> float:
    """The mean recall over the classes that occur."""
    return 100 * float((y.bincount((predicted == y).float()) / y.bincount()).nanmean())


def map_at_r(rows: Rows) -> float:
    """MAP@R of "A Metric Learning Reality Check": each row queries the others."""
    relevant = rows.y.bincount()[rows.y] - 1
    ranks = torch.arange(1, int(relevant.max()) + 1)
    precisions = []
    for queries in torch.arange(len(rows.y)).split(1024):
        scores = (rows.x[queries] @ rows.x.T).scatter(1, queries[:, None], -torch.inf)
        hits = rows.y[scores.topk(len(ranks)).indices] == rows.y[queries, None]
        hits &= ranks <= relevant[queries, None]
        precisions.append((hits * hits.cumsum(1) / ranks).sum(1) / relevant[queries])
    return 100 * float(torch.cat(precisions).nanmean())  # a row alone in its class is no query
