"""phi for every pair, stored, and its gradient."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from simkernels.backends.triton.gradient import add_gradient
from simkernels.backends.triton.launch import Kernel, upload_together
from simkernels.backends.triton.phi import make_phi, phi_value
from simkernels.backends.triton.tile import own_columns, own_rows, raw_tile
from simkernels.backends.triton.walk import Pairs
from simkernels.similarity import Phi


@Kernel
def _pairwise(
    sides: tl.tuple,
    width: tl.int32,
    stride: tl.int32,
    square: tl.int32,
    kind: tl.int32,
    gain: tl.float64,
    decay: tl.float64,
    row_begin: tl.int32,
    row_end: tl.int32,
    column_begin: tl.int32,
    column_end: tl.int32,
    splits: tl.int32,
    out: tl.tensor,  # [row_end, column_end]
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    pairs = sides, width, stride, square
    phi = make_phi(kind, gain, decay, out.dtype.element_ty)
    i, real = own_rows(row_begin, row_end, splits, ROWS)
    begin, end = own_columns(column_begin, column_end, splits, COLUMNS)
    out += i.to(tl.int64)[:, None] * column_end
    for start in tl.range(begin, end, COLUMNS, disable_licm=True):
        places = start + tl.arange(0, COLUMNS)
        raw, _direct = raw_tile(pairs, phi, i, tl.minimum(places, end - 1), DEPTH, PRECISION)
        inside = real[:, None] & (places < end)[None, :]
        tl.store(out + places[None, :], phi_value(phi, raw), inside)


@triton.jit
def _weigh_pairs(
    layout: tl.tuple, terms: tl.tuple, i: tl.tensor, j: tl.tensor, values: tl.tensor
) -> tl.tensor:
    upstream, strides = terms
    down, across = tl.load(strides), tl.load(strides + 1)
    weights = tl.load(upstream + (i * down)[:, None] + (j * across)[None, :])
    if tl.load(strides + 2) != 0:
        weights += tl.load(upstream + (i * across)[:, None] + (j * down)[None, :])
    return weights


def pairwise(x: Tensor, y: Tensor | None, phi: Phi) -> Tensor:
    values = x.new_empty(x.shape[0], (x if y is None else y).shape[0])
    if values.numel():
        pairs = Pairs.of(x, y, phi)
        pairs.run(_pairwise, pairs.walk(), out=values, COLUMNS=pairs.tiles.few_columns)
    return values


def pairwise_grad(
    x: Tensor, y: Tensor | None, phi: Phi, values: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor | None]:
    x_grad, y_grad = torch.zeros_like(x), None if y is None else torch.zeros_like(y)
    if not values.numel():
        return x_grad, y_grad
    pairs, length = Pairs.of(x, y, phi), values.shape[1]
    # The strides of `upstream`, and whether a pair's mirror image is in it too.
    straight, turned = upload_together(
        x, np.array([length, 1, y is None], np.int64), np.array([1, length, False], np.int64)
    )
    add_gradient(pairs, pairs.walk(), _weigh_pairs, None, (upstream, straight), x_grad)
    if y is not None:
        pairs = pairs.flipped()
        add_gradient(pairs, pairs.walk(), _weigh_pairs, None, (upstream, turned), y_grad)
    return x_grad, y_grad
