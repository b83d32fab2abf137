"""Each row's logsumexp over all columns, less its mean logit with its own class."""

from collections.abc import Sequence

import torch
from torch import Tensor

from simkernels.backends.panels import panels
from simkernels.batch import Batch, upload


def contrast(
    x: Batch, columns: Sequence[Batch], gain: float, weights: Tensor | None, mirrored: bool = False
) -> Tensor:
    if not mirrored:
        return _one_way(x, columns, gain, weights)
    ours, theirs = (None, None) if weights is None else weights.tensor_split([len(x.rows)])
    return torch.cat([_one_way(x, columns, gain, ours), _one_way(columns[0], [x], gain, theirs)])


def _one_way(x: Batch, columns: Sequence[Batch], gain: float, weights: Tensor | None) -> Tensor:
    sizes = [len(y.rows) for y in columns]
    labels, *by_side = (
        upload(side.groups.labels.repeat(side.groups.counts), x.rows) for side in (x, *columns)
    )
    column_labels = torch.cat(by_side)
    largest = max((side.rows for side in (x, *columns)), key=len)
    terms = x.rows.new_empty(len(labels))
    for panel in panels(range(len(labels)), sum(sizes), largest):
        here = slice(panel.start, panel.stop)
        logits = torch.cat([x.rows[here] @ y.rows.T for y in columns], 1).mul_(gain)
        is_positive = labels[here, None] == column_labels
        parts = zip(columns, logits.split(sizes, 1), is_positive.split(sizes, 1), strict=True)
        for y, part, positives in parts:
            if y is x:
                part.diagonal(panel.start).fill_(-torch.inf)
                positives.diagonal(panel.start).fill_(False)
        counts = is_positive.sum(1, keepdim=True)
        surprises = logits.log_softmax(1).neg_()
        terms[here] = torch.where(is_positive, surprises / counts, 0).sum(1)
        if weights is None:
            continue
        slopes = surprises.neg_().exp_() - is_positive.to(logits) / counts
        slopes = torch.where(counts > 0, slopes * (gain * weights[here, None]), 0)
        for y, part in zip(columns, slopes.split(sizes, 1), strict=True):
            if x.grad is not None:
                x.grad[here].addmm_(part, y.rows)
            if y.grad is not None:
                y.grad.addmm_(part.T, x.rows[here])
    return terms
