"""The estimates of entropy and mutual information in CIML's loss, in nats."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simkernels.ciml.layers import StackedLinear, side_by_side, stacked
from simkernels.ops import cholesky_logdet
from simkernels.ops.autograd import full_precision

# Keeps the entropy finite when a batch has fewer rows than C has columns.
ENTROPY_JITTER = 0.01
CRITIC_WIDTH = 32


def gaussian_entropy(rows: Tensor) -> Tensor:
    """logdet(Cov + jitter I) / 2: a Gaussian's entropy, less its constant d log(2 pi e) / 2."""
    with full_precision(rows):
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        centred = rows - rows.mean(dim=0)
        identity = torch.eye(rows.shape[1], dtype=rows.dtype, device=rows.device)
        covariance = identity.addmm(centred.T, centred, beta=ENTROPY_JITTER, alpha=1 / len(rows))
    return 0.5 * cholesky_logdet(covariance)


def gaussian_kl(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) || N(0, I)), summed over the last axis: Eq. A6."""
    return 0.5 * (log_variance.expm1() - log_variance).addcmul(mean, mean).sum(dim=-1)


class _ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return -upstream


class Critics(nn.Module):
    """MINE's lower bound on the mutual information of each unordered pair of parts.

    Descending the result trains the parts to lower the bound and the critics to raise it, so one
    optimiser and one backward pass serve both. Pairs come as (0, 1), (0, 2), ..., (1, 2), ...
    """

    pairs: Tensor  # [2, Q]

    def __init__(self, parts: int, width: int) -> None:
        super().__init__()
        self.register_buffer("pairs", torch.triu_indices(parts, parts, 1), persistent=False)
        count = self.pairs.shape[1]
        # T(a, b) = w . relu(A a + B b), so true and mismatched pairs share A a and B b.
        self.sides = StackedLinear(2 * count, width, CRITIC_WIDTH)
        self.score = StackedLinear(count, CRITIC_WIDTH, 1)

    def forward(self, parts: Tensor, present: Tensor) -> Tensor:
        """parts [P, B, d] and present [P, B] -> [Q]. A pair with too few rows gives 0."""
        count, size, _ = parts.shape
        if size == 1:
            return parts.new_zeros(self.pairs.shape[1])
        reverse: Any = _ReversedGradient.apply
        # After a shuffle each row's neighbour is a stranger, even in a batch sorted by class.
        order = torch.randperm(size, device=parts.device)
        rows = side_by_side(reverse(parts)).index_select(0, order)
        # Unstandardised, the encoders would lower the bound by changing their scale.
        standard = stacked(F.batch_norm(rows, None, None, training=True), count)
        a, b = self.sides(standard.index_select(0, self.pairs.flatten())).chunk(2)
        hidden = (a[:, None] + torch.stack([b, b.roll(1, dims=1)], dim=1)).flatten(1, 2).relu()
        joint, apart = self.score(hidden).view(-1, 2, size).unbind(dim=1)  # [Q, B] each

        has_a, has_b = present[:, order][self.pairs]
        has_joint, has_apart = has_a & has_b, has_a & has_b.roll(1, dims=1)
        joints, aparts = has_joint.sum(dim=1), has_apart.sum(dim=1)
        apart = apart.masked_fill(~has_apart, torch.finfo(apart.dtype).min)
        log_mean_exp = apart.logsumexp(dim=1) - aparts.to(apart.dtype).log()
        bounds = (joint * has_joint).sum(dim=1) / joints.clamp(min=1) - log_mean_exp
        reversed_bounds: Tensor = reverse(bounds.where(joints * aparts > 0, 0.0))
        return reversed_bounds
