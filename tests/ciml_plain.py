"""CIML as a plain eager loop over views and pairs of views, in stock torch modules.

The tests check `CIML` against it, and the benchmark times it. It takes complete views.
"""

from itertools import combinations

import torch
import torch.nn.functional as F
from torch import nn


def linear(weight, bias=None):
    """nn.Linear holding a copy of weight [inputs, outputs]."""
    layer = nn.Linear(*weight.shape, bias=bias is not None, dtype=weight.dtype)
    layer.weight.data = weight.detach().T.contiguous().clone()
    if bias is not None:
        layer.bias.data = bias.detach().flatten().clone()
    return layer


def one_of(stack, index, inputs=None):
    return linear(stack.weight[index, :inputs], stack.bias[index])


def activation(ours, index, count):
    weight, bias = (p.detach().chunk(count)[index].clone() for p in ours.norm.parameters())
    norm = nn.BatchNorm1d(len(weight), dtype=weight.dtype)
    norm.weight.data, norm.bias.data = weight, bias
    return [norm, nn.ReLU(), nn.Dropout(int(ours.rate * 256) / 256)]


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: -upstream)


class Critic(nn.Module):
    def __init__(self, ours, index, widths):
        super().__init__()
        self.a = one_of(ours.sides, index, widths[0])
        self.b = one_of(ours.sides, ours.pairs.shape[1] + index, widths[1])
        self.score = one_of(ours.score, index)

    def forward(self, a, b):
        a, b = self.a(a), self.b(b)
        joint, apart = self.score((a + b).relu()), self.score((a + b.roll(1, 0)).relu())
        return Reverse.apply(joint.mean() - apart.exp().mean().log())


class PlainCIML(nn.Module):
    """A copy of a `CIML`. With no dropout, one seed gives both the same noise."""

    def __init__(self, ours):
        super().__init__()
        vars(self).update({k: v for k, v in vars(ours).items() if isinstance(v, int | float)})
        count, nets = len(ours.view_sizes), ours.networks
        self.widths = [ours.common_dim] + [ours.unique_dim] * count
        self.networks, self.bounds = nn.ModuleList(), nn.ModuleList()
        for view, first in enumerate(nets.first):
            layers = [linear(first.weight.T)]
            for between, layer in zip(nets.activations, nets.later, strict=True):
                layers += [*activation(between, view, count), one_of(layer, view)]
            self.networks.append(nn.Sequential(*layers))
            self.bounds.append(
                nn.BatchNorm1d(ours.common_dim, affine=False, dtype=first.weight.dtype)
            )
        self.common = linear(ours.common_posterior.weight.T, ours.common_posterior.bias)
        self.heads = nn.ModuleList(one_of(ours.heads, i, d) for i, d in enumerate(self.widths))
        self.pairs = list(combinations(range(count + 1), 2))
        self.critics = nn.ModuleList(
            Critic(ours.critics, index, (self.widths[i], self.widths[j]))
            for index, (i, j) in enumerate(self.pairs)
        )
        hidden, between, last = ours.classifier
        self.classifier = nn.Sequential(
            linear(hidden.weight.T), *activation(between, 0, 1), linear(last.weight.T, last.bias)
        )

    def forward(self, views, labels):
        def cross_entropy(logits):
            return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)

        d = self.common_dim
        outputs = [network(view) for network, view in zip(self.networks, views, strict=True)]
        f = [bound(output[:, :d]) for bound, output in zip(self.bounds, outputs, strict=True)]
        c = sum(f) / len(f)
        entropy = torch.logdet(torch.cov(c.T, correction=0) + 0.01 * torch.eye(d).to(c)) / 2
        distance = sum((own - c).square().sum(1).mean() for own in f)

        noise = torch.randn(len(self.widths), len(c), max(self.widths), dtype=c.dtype)
        parts, label, kl = [], [], []
        for i, posterior in enumerate([self.common(c), *(output[:, d:] for output in outputs)]):
            mean, spread = (half[:, : self.widths[i]] for half in posterior.chunk(2, 1))
            variance = (spread - 2).exp()
            parts.append(mean + variance.sqrt() * noise[i, :, : self.widths[i]])
            label.append(cross_entropy(self.heads[i](parts[i])))
            kl.append((variance + mean**2 - 1 - variance.log()).sum(1).mean() / 2)

        order = torch.randperm(len(c))
        standard = [F.batch_norm(Reverse.apply(z)[order], None, None, training=True) for z in parts]
        information = sum(
            critic(standard[i], standard[j])
            for critic, (i, j) in zip(self.critics, self.pairs, strict=True)
        )
        common = self.gk_weight * (distance - entropy) / d + label[0] + self.beta1 * kl[0]
        unique = sum(label[1:]) + self.beta2 * sum(kl[1:]) + self.mine_weight * information
        overall = cross_entropy(self.classifier(torch.cat(parts, 1)))
        return overall + self.beta3 * common + self.beta4 * unique
