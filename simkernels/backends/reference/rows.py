"""Rows into class order and unit length, and their gradient back."""

import torch
from torch import Tensor

from simkernels.backends.contract import Gathered
from simkernels.batch import Integers, upload


def gather(
    z: Tensor, order: Integers | None, unit_length: bool, with_grad: bool = False
) -> Gathered:
    rows = z.clone() if order is None else z.index_select(0, upload(order, z))
    rows = rows.to(torch.promote_types(z.dtype, torch.float32)).contiguous()
    peaks = rows.abs().amax(1, keepdim=True)
    guard = (peaks * 0).sum() + 1
    grad = torch.zeros_like(rows) if with_grad else None
    if not unit_length:
        return Gathered(rows, None, guard, grad)
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    nonzero = peaks >= torch.finfo(rows.dtype).tiny
    rows = torch.where(nonzero, rows / peaks, 0)
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min(1)
    inverse_lengths = torch.where(nonzero, 1 / peaks / lengths, 0)[:, 0]
    return Gathered(rows / lengths, inverse_lengths, guard, grad)


def scatter(
    grad: Tensor, scale: Tensor, gathered: Gathered, order: Integers | None, size: int
) -> Tensor:
    rows, inverse_lengths = gathered.rows, gathered.inverse_lengths
    if inverse_lengths is not None:
        grad = grad - rows * (grad * rows).sum(1, keepdim=True)
        scale = scale * inverse_lengths[:, None]
    grad = grad * scale
    if order is None:
        return grad
    return grad.new_zeros(size, grad.shape[1]).index_copy_(0, upload(order, grad), grad)
