"""The model of "Towards Comprehensive Information-theoretic Multi-view Learning".

Equation numbers are the paper's. V is the number of views, P = V + 1 the number of parts of Z,
B the number of rows, K the number of classes, and D the width of the widest part.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simkernels.checks import non_negative
from simkernels.ciml import checks
from simkernels.ciml.information import Critics, gaussian_entropy, gaussian_kl
from simkernels.ciml.layers import (
    Activation,
    BatchNorm,
    StackedLinear,
    ViewNetworks,
    side_by_side,
    stacked,
)
from simkernels.ciml.missing import fill_missing

type EmbeddingLoss = Callable[[Tensor, Tensor], Tensor]

# Posteriors start narrow, or their noise would drown the untrained means.
LOG_VARIANCE_OFFSET = -2.0


class Output(NamedTuple):
    """What `CIML` returns. Without labels, `terms` is empty and `loss` is None."""

    logits: Tensor  # [B, K]
    z: Tensor  # [B, common_dim + V * unique_dim]: samples in training, and otherwise the means
    parts: dict[str, Tensor]  # "common", "unique_1", ...: slices of z
    terms: dict[str, Tensor]  # each term of Eq. 19, before its weight
    loss: Tensor | None


class Layers(NamedTuple):
    """One pass through the network. The parts are padded to the width D."""

    linear: Tensor  # [V, B, hidden_sizes[0]]: each view's first linear map
    hidden: Tensor  # [V, B, H]: each view's last hidden layer
    f: Tensor  # [V, B, common_dim]
    c: Tensor  # [B, common_dim]
    mean: Tensor  # [P, B, D]
    log_variance: Tensor  # [P, B, D]
    parts: Tensor  # [P, B, D]
    z: Tensor
    logits: Tensor


class CIML(nn.Module):
    """Splits several views into a common part and one unique part each, and classifies them.

    Args:
        view_sizes: the width of each view, or with `encoders` the width of each one's output.
        n_classes: labels run from 0 to n_classes - 1.
        encoders: one module for each view, run ahead of the built-in layers.
        sparse_views: the indices of the views that come as sparse COO tensors. The first layer of
            each has a sparse gradient, and drops the share `sparse_dropout` of its entries.
        hidden_sizes: the built-in hidden layers of each view; () leaves only a linear map.
        classifier_size: the hidden layer between Z and the logits.
        common_dim, unique_dim: the widths of Z_c and of each Z_u.
        beta1, beta2: the weights of the KL terms of Z_c and of the Z_u.
        beta3, beta4: the weights of the common loss (Eq. 10) and of the unique loss (Eq. 17).
        gk_weight: the weight of Eq. 1, taken for each dimension of C, within Eq. 10.
        mine_weight: the weight of the MINE terms within Eq. 17. The paper has 1. At 0 there are
            no critics.
        sim_loss, sim_weight: a loss of (Z, labels) to add, such as sk.GraphCutLoss().
    """

    columns: Tensor  # [P, 1, D]: which columns of each padded part are real
    membership: Tensor  # [terms, pieces]: which pieces each term adds up

    def __init__(
        self,
        view_sizes: Sequence[int],
        n_classes: int,
        *,
        encoders: Sequence[nn.Module] | None = None,
        sparse_views: Collection[int] = (),
        hidden_sizes: Sequence[int] = (256, 128),
        classifier_size: int = 256,
        common_dim: int = 32,
        unique_dim: int = 32,
        dropout: float = 0.25,
        sparse_dropout: float = 0.6,
        label_smoothing: float = 0.1,
        beta1: float = 1e-4,
        beta2: float = 1e-4,
        beta3: float = 1.0,
        beta4: float = 0.3,
        gk_weight: float = 0.1,
        mine_weight: float = 0.01,
        sim_loss: EmbeddingLoss | None = None,
        sim_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.view_sizes = checks.view_sizes(view_sizes)
        views = len(self.view_sizes)
        if encoders is not None and len(encoders) != views:
            raise ValueError(f"encoders must hold {views} modules, but got {len(encoders)}.")
        if sim_loss is not None and (isinstance(sim_loss, type) or not callable(sim_loss)):
            raise TypeError(
                f"sim_loss must be a loss such as sk.GraphCutLoss(), but got {sim_loss!r}."
            )
        self.n_classes = checks.count("n_classes", n_classes, least=2)
        self.common_dim = checks.width("common_dim", common_dim)
        self.unique_dim = checks.width("unique_dim", unique_dim)
        self.label_smoothing = checks.share("label_smoothing", label_smoothing)
        self.beta1, self.beta2 = non_negative("beta1", beta1), non_negative("beta2", beta2)
        self.beta3, self.beta4 = non_negative("beta3", beta3), non_negative("beta4", beta4)
        self.gk_weight = non_negative("gk_weight", gk_weight)
        self.mine_weight = non_negative("mine_weight", mine_weight)
        self.sim_loss, self.sim_weight = sim_loss, non_negative("sim_weight", sim_weight)
        rate = checks.share("dropout", dropout)
        sparse_rate = checks.share("sparse_dropout", sparse_dropout)
        if not set(sparse_views) <= set(range(views)):
            raise ValueError(f"sparse_views must be from 0 to {views - 1}, but got {sparse_views}.")
        top = checks.width("classifier_size", classifier_size)

        widths = [self.common_dim] + [self.unique_dim] * views
        names = ["common", *(f"unique_{view + 1}" for view in range(views))]
        spans = zip(names, widths, accumulate(widths), strict=True)
        #: Each part's columns in Z.
        self.parts = {name: slice(end - width, end) for name, width, end in spans}
        widest = max(widths)
        columns = torch.arange(widest) < torch.tensor(widths)[:, None, None]
        self.register_buffer("columns", columns, persistent=False)
        # How many pieces each term has, in the order of `weights`: one, or one a view or a pair.
        pieces = [1, 1, views, 1, views, views, 1]
        pieces += [views, math.comb(views, 2)] if self.mine_weight else []
        membership = torch.block_diag(*(torch.ones(1, count) for count in pieces))
        self.register_buffer("membership", membership, persistent=False)

        self.encoders = None if encoders is None else nn.ModuleList(encoders)
        # Each view's network gives f_i, and the mean and log variance of its Z_u.
        layers = (*checks.widths("hidden_sizes", hidden_sizes), self.common_dim + 2 * widest)
        self.networks = ViewNetworks(self.view_sizes, layers, rate, sparse_views, sparse_rate)
        # With no gain, C can raise its entropy only by agreement and by using every direction.
        self.bound = BatchNorm(views * self.common_dim, affine=False)
        self.common_posterior = nn.Linear(self.common_dim, 2 * widest)
        self.heads = StackedLinear(views + 1, widest, self.n_classes)
        self.critics = Critics(views + 1, widest) if self.mine_weight else None
        self.classifier = nn.Sequential(
            nn.Linear(sum(widths), top, bias=False),
            Activation(top, rate),
            nn.Linear(top, self.n_classes),
        )

    def weights(self) -> dict[str, float]:
        """The factor of each term in Eq. 19."""
        gk = self.beta3 * self.gk_weight / self.common_dim
        weights = {
            "cross_entropy": 1.0,
            "common_label": self.beta3,
            "unique_label": self.beta4,
            "common_kl": self.beta3 * self.beta1,
            "unique_kl": self.beta4 * self.beta2,
            "common_distance": gk,
            "common_entropy": -gk,
        }
        if self.critics is not None:
            names = "unique_common_mi", "unique_unique_mi"
            weights |= dict.fromkeys(names, self.beta4 * self.mine_weight)
        return weights if self.sim_loss is None else weights | {"sim": self.sim_weight}

    def forward(
        self,
        views: Sequence[Tensor],
        labels: Tensor | None = None,
        present: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Output:
        """Run on a list of V tensors of B rows, with labels [B] if the loss is wanted.

        A row that is all NaN is a missing view. Or pass `present`, bool [V, B], and put rows of
        other samples in the gaps: that skips the search for NaN, which waits for a GPU.
        `targets` [B, K] replaces the labels in the label terms. A row's sum is its weight.
        """
        self._check_batch(views, labels, present, targets)
        if present is None:
            views, present = fill_missing(views)
        *_, f, c, mean, log_variance, parts, z, logits = self.layers(views, present)
        named = {name: z[:, span] for name, span in self.parts.items()}
        if labels is None:
            return Output(logits, z, named, {}, None)

        has_part = _with_common(present)
        shares = has_part.to(f.dtype) / len(z)
        # Classes go ahead of rows: a softmax over a short last axis does not vectorise.
        guesses = torch.cat([logits.T[None], self.heads(parts).mT])  # [1 + P, K, B]
        dtype = torch.promote_types(guesses.dtype, torch.float32)
        if targets is None:
            targets = F.one_hot(labels.long(), self.n_classes)
        wanted = targets.T.to(dtype).contiguous()
        smoothed = wanted.lerp(wanted.mean(dim=0), self.label_smoothing)
        losses = -(guesses.log_softmax(dim=1, dtype=dtype) * smoothed).sum(dim=1)
        offsets = f - c
        by_row = [losses, gaussian_kl(mean, log_variance), (offsets * offsets).sum(dim=2)]
        means = (torch.cat(by_row) * torch.cat([shares[:1], shares, shares, shares[1:]])).sum(dim=1)
        pieces = [means, gaussian_entropy(c)[None]]
        if self.critics is not None:
            pieces.append(self.critics(parts, has_part))
        # One product adds up every term, where slices would each cost a step of the backward pass.
        values = (self.membership * torch.cat(pieces)).sum(dim=1)
        if self.sim_loss is not None:
            values = torch.cat([values, self.sim_loss(z, labels).reshape(1)])
        weights = self.weights()
        loss = values.dot(values.new_tensor(list(weights.values())))
        return Output(logits, z, named, dict(zip(weights, values.unbind(), strict=True)), loss)

    def layers(self, views: Sequence[Tensor], present: Tensor) -> Layers:
        """The network without its loss, on views that hold no NaN."""
        linear, hidden, outputs = self.networks(self._encode(views))
        f, unique = outputs.split([self.common_dim, outputs.shape[2] - self.common_dim], dim=2)
        f = stacked(self.bound(side_by_side(f)), len(views))
        counted = _with_common(present).to(f.dtype)[..., None]  # [P, B, 1]
        c = (f * (counted[1:] / counted[1:].sum(dim=0))).sum(dim=0)

        mean, log_variance = torch.cat([self.common_posterior(c)[None], unique]).chunk(2, dim=2)
        mean = self._blank_padding(mean)
        log_variance = self._blank_padding(log_variance + LOG_VARIANCE_OFFSET)
        parts = mean
        if self.training:
            noise = self._blank_padding(torch.randn(mean.shape, dtype=f.dtype, device=f.device))
            parts = mean.addcmul((0.5 * log_variance).exp(), noise)
        z = self._join(parts * counted)
        return Layers(linear, hidden, f, c, mean, log_variance, parts, z, self.classifier(z))

    def _encode(self, views: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.encoders is not None:
            views = [encoder(view) for encoder, view in zip(self.encoders, views, strict=True)]
        for number, (view, size) in enumerate(zip(views, self.view_sizes, strict=True), start=1):
            if view.shape[1:] != (size,):
                source = "view" if self.encoders is None else "the output of encoder"
                raise ValueError(
                    f"{source} {number} must be [B, {size}], as view_sizes says, "
                    f"but got shape {list(view.shape)}."
                )
        return views

    def _blank_padding(self, padded: Tensor) -> Tensor:
        return padded if self.common_dim == self.unique_dim else padded * self.columns

    def _join(self, padded: Tensor) -> Tensor:
        if self.common_dim == self.unique_dim:
            return side_by_side(padded)
        common, unique = padded[0, :, : self.common_dim], padded[1:, :, : self.unique_dim]
        return torch.cat([common, side_by_side(unique)], dim=1)

    def _check_batch(
        self,
        views: Sequence[Tensor],
        labels: Tensor | None,
        present: Tensor | None,
        targets: Tensor | None,
    ) -> None:
        count = len(self.view_sizes)
        if len(views) != count or not all(isinstance(view, Tensor) for view in views):
            kinds = ", ".join(type(view).__name__ for view in views[: count + 1])
            raise ValueError(f"views must be a list of {count} tensors, but got [{kinds}].")
        rows = [len(view) for view in views]
        if len(set(rows)) > 1 or not rows[0]:
            raise ValueError(f"The views must have the same rows, at least one, but got {rows}.")
        if labels is not None and (labels.shape != (rows[0],) or labels.is_floating_point()):
            raise ValueError(
                f"labels must be {rows[0]} integers, but got {labels.dtype} {list(labels.shape)}."
            )
        if present is not None and (present.shape, present.dtype) != ((count, rows[0]), torch.bool):
            raise ValueError(
                f"present must be bool [{count}, {rows[0]}], "
                f"but got {present.dtype} {list(present.shape)}."
            )
        if targets is not None and targets.shape != (rows[0], self.n_classes):
            raise ValueError(
                f"targets must be [{rows[0]}, {self.n_classes}], but got {list(targets.shape)}."
            )


def _with_common(present: Tensor) -> Tensor:
    """[P, B]: which parts each row has."""
    return F.pad(present, (0, 0, 1, 0), value=True)
