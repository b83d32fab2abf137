"""Graph cut and facility location in KeOps, which is imported only when they are called."""

import torch
from torch import Tensor

from benchmarks.peers import LAM, TAU
from simkernels.cli import dense

# KeOps unrolls the width into registers, so wider rows take minutes to compile.
MAX_WIDTH = 256


def graph_cut(z: Tensor, labels: Tensor) -> Tensor:
    from pykeops.torch import LazyTensor

    names = labels.to(z.dtype)[:, None]
    squared = LazyTensor(z[:, None]).sqdist(LazyTensor(z[None]))
    same = (0.5 - LazyTensor(names[:, None]).sqdist(LazyTensor(names[None]))).step()
    return ((squared * (-0.5 / TAU**2)).exp() * (LAM - same)).sum(1).sum()


def facility_location(z: Tensor, labels: Tensor) -> Tensor:
    """KeOps cannot differentiate a minimum, so it finds the winners and torch does the rest."""
    from pykeops.torch import LazyTensor

    members, _ = dense.padded_classes(labels)  # [K, largest]
    rows = z.detach()
    squared = LazyTensor(rows[None, :, None]).sqdist(LazyTensor(rows[members][:, None]))
    winners = members.gather(1, squared.argmin(2)[..., 0].long())  # [K, N]
    nearest = z.index_select(0, winners.flatten()).view(*winners.shape, -1)
    return torch.exp((nearest - z).square().sum(2) * (-0.5 / TAU**2)).sum()
