"""Log-determinants through torch.linalg."""

import numpy as np
import torch
from torch import Tensor

from simkernels.backends.closed_forms import inner_graph
from simkernels.backends.contract import Factoring
from simkernels.backends.panels import size_buckets
from simkernels.backends.precision import for_full_products
from simkernels.backends.reference.pairs import phi_values
from simkernels.backends.smaller_side import SmallerSide
from simkernels.batch import Batch, upload
from simkernels.similarity import Phi


def cholesky_logdet(matrices: Tensor, min_pivot: float, inverses: Tensor | None) -> Tensor:
    factors, info = torch.linalg.cholesky_ex(matrices / 2 + matrices.mT / 2)
    roots = factors.diagonal(dim1=1, dim2=2)
    sound = roots.square() > min_pivot * matrices.diagonal(dim1=1, dim2=2)
    if inverses is not None:
        # Unlike cholesky_inverse, this neither raises on a failed block nor waits for a GPU.
        factors = for_full_products(factors)
        eye = torch.eye(matrices.shape[1], dtype=factors.dtype, device=matrices.device)
        halves = torch.linalg.solve_triangular(factors, eye, upper=False)
        if halves.dtype == inverses.dtype:
            torch.matmul(halves.mT, halves, out=inverses)
        else:
            inverses.copy_(halves.mT @ halves)
    return torch.where((info == 0) & sound.all(1), 2 * roots.log().sum(1), torch.nan)


def _by_rows(batch: Batch, phi: Phi, how: Factoring) -> Tensor:
    rows, groups, grad = batch.rows, batch.groups, batch.grad
    logdets = rows.new_empty(len(groups))
    for bucket, members in size_buckets(groups, np.arange(len(groups))):
        real = upload(members >= 0, rows)
        # Padding repeats a row of the class, so that it does not move the class's centre far.
        index = upload(np.where(members >= 0, members, members[:, :1]), rows)
        eye = torch.eye(real.shape[1], dtype=torch.bool, device=rows.device)
        padding = ~(real[:, :, None] & real[:, None, :])
        diagonal = upload(np.where(members >= 0, how.jitter, 1.0), rows)
        padded = rows[index].requires_grad_(grad is not None)
        with inner_graph():
            wide = for_full_products(padded)
            blocks = phi_values(wide, wide, phi, eye | padding).to(rows).masked_fill(padding, 0)
        inverses = None if grad is None else torch.empty_like(blocks)
        logdets[upload(bucket, rows)] = cholesky_logdet(
            blocks.detach() + diagonal.diag_embed(), how.min_pivot, inverses
        )
        if grad is not None and inverses is not None:
            (block_grad,) = torch.autograd.grad(blocks, padded, inverses * how.weight)
            grad.index_add_(0, index.flatten(), block_grad.flatten(0, 1))
    return logdets


ragged_logdet = SmallerSide(_by_rows, cholesky_logdet).ragged_logdet
