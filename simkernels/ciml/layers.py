"""Layers that run one small network for each view, part or pair in a single call."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class StackedLinear(nn.Module):
    """`count` separate linear layers: [count, B, inputs] -> [count, B, outputs]."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(count, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


def side_by_side(x: Tensor) -> Tensor:
    """[count, B, d] -> [B, count * d], in which one batch norm serves every network."""
    return x.transpose(0, 1).flatten(1)


def stacked(x: Tensor, count: int) -> Tensor:
    """The inverse of `side_by_side`."""
    return torch.unflatten(x, 1, (count, -1)).transpose(0, 1)


class BatchNorm(nn.BatchNorm1d):
    """Batch norm that trains on a batch of one row too, with its running statistics."""

    def forward(self, x: Tensor, scale: float = 1.0) -> Tensor:
        weight, bias = (scale * self.weight, scale * self.bias) if self.affine else (None, None)
        own_statistics = self.training and len(x) > 1
        return F.batch_norm(x, self.running_mean, self.running_var, weight, bias, own_statistics)


class Activation(nn.Module):
    """Batch norm, ReLU and dropout on [B, width], with `rate` rounded down to 256ths."""

    def __init__(self, width: int, rate: float) -> None:
        super().__init__()
        self.norm = BatchNorm(width)
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        threshold = int(self.rate * 256) if self.training else 0
        # Dropout's factor passes through ReLU, so it can go into the norm's few weights.
        x = self.norm(x, 256 / (256 - threshold))
        if threshold:
            # A byte decides each entry. F.dropout's draws cost a CPU more than the layer's product.
            words = torch.empty((x.numel() + 7) // 8, dtype=torch.int64, device=x.device)
            draws = words.random_(-(2**63), None).view(torch.uint8)[: x.numel()].view(x.shape)
            # Autograd need not see this: ReLU passes no gradient through a zero.
            x.detach().mul_(draws.ge_(threshold))
        return torch.relu_(x)


class SparseLinear(nn.Module):
    """A linear layer on sparse COO rows, with a sparse gradient. Training drops entries."""

    def __init__(self, inputs: int, outputs: int, rate: float) -> None:
        super().__init__()
        # Nearly 0, since a rare column's first weights would stay, as noise.
        self.weight = nn.Parameter(torch.empty(inputs, outputs).uniform_(-0.002, 0.002))
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        x = x.coalesce()
        places, values = x.indices(), x.values().to(self.weight.dtype)
        if self.training and self.rate:
            kept = (torch.rand_like(values) >= self.rate).nonzero().squeeze(1)
            places, values = places.index_select(1, kept), values[kept] / (1 - self.rate)
        starts = torch.searchsorted(places[0], torch.arange(len(x), device=x.device))
        return F.embedding_bag(
            places[1], self.weight, starts, mode="sum", per_sample_weights=values, sparse=True
        ).to(x.dtype)


class ViewNetworks(nn.Module):
    """One MLP for each view."""

    def __init__(
        self,
        view_sizes: Sequence[int],
        widths: Sequence[int],
        rate: float,
        sparse_views: Collection[int],
        sparse_rate: float,
    ) -> None:
        super().__init__()
        count = len(view_sizes)
        # The first layers stay apart: padding every view to the widest would cost more.
        self.first = nn.ModuleList(
            SparseLinear(size, widths[0], sparse_rate)
            if view in sparse_views
            else nn.Linear(size, widths[0], bias=False)
            for view, size in enumerate(view_sizes)
        )
        self.activations = nn.ModuleList(Activation(count * width, rate) for width in widths[:-1])
        self.later = nn.ModuleList(StackedLinear(count, *shape) for shape in pairwise(widths))
        self.hidden_size = widths[-2:][0]

    def forward(self, views: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """A list of [B, d_i] -> the first linear map, the last hidden layer and the output.

        Each is [V, B, its width]. With no hidden layer, all three are the output.
        """
        outputs = [layer(view) for layer, view in zip(self.first, views, strict=True)]
        x = linear = hidden = stacked(torch.cat(outputs, dim=1), len(views))
        for activation, layer in zip(self.activations, self.later, strict=True):
            hidden = stacked(activation(side_by_side(x)), len(views))
            x = layer(hidden)
        return linear, hidden, x
