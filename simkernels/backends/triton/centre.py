"""Rows in the layout that the products read: less a centre, and padded to an aligned width."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from simkernels.backends.triton.device import ceil_div
from simkernels.backends.triton.launch import Kernel

_ROWS = 32


class Side(NamedTuple):
    rows: Tensor  # [n, width]: centring rounds them, so exact differences need them as they came
    centred: Tensor  # [n, stride], padded with zeros
    lengths: Tensor  # [n]: the squared length of each centred row


@triton.jit
def as_multiplied(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Under TF32, x rounded to the nearest number that a tensor core reads whole.

    It would drop the other bits, so every product would be too small beside a sum taken from x.
    """
    if PRECISION == "tf32":
        bits = tl.minimum(x.to(tl.int32, bitcast=True), 0x7FFFE000)  # or a NaN would carry into -0
        x = ((bits + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return x


@Kernel
def _centre(
    rows: tl.tensor,
    centred: tl.tensor,
    lengths: tl.tensor,
    anchors: tl.tensor,  # [anchor_count, width]
    anchor_count: tl.int32,
    count: tl.int32,
    width: tl.int32,
    stride: tl.int32,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = i < count
    # Any point amid the rows will do. Each program finds the same one, the mean of an even sample,
    # which saves a launch for the true mean.
    sample = tl.arange(0, ROWS).to(tl.int64) * anchor_count // ROWS
    squares = tl.full([ROWS], 0, rows.dtype.element_ty)
    for at in range(0, stride, CHUNK):
        k = at + tl.arange(0, CHUNK)[None, :]
        sampled = tl.load(
            anchors + sample[:, None] * width + k, k < tl.where(anchor_count > 0, width, 0), 0.0
        )
        entries = tl.load(rows + i[:, None] * width + k, real[:, None] & (k < width), 0.0)
        entries = as_multiplied(entries - tl.sum(sampled * (1 / ROWS), 0)[None, :], PRECISION)
        tl.store(centred + i[:, None] * stride + k, entries, real[:, None])
        squares += tl.sum(entries * entries, 1)
    tl.store(lengths + i, squares, real)


def centre(rows: Tensor, anchors: Tensor | None, chunk: int, precision: str) -> Side:
    """`rows` less a point amid `anchors`, or as they are for None."""
    count, width = rows.shape
    stride = chunk * max(1, ceil_div(width, chunk))
    if anchors is None and stride == width and precision != "tf32":
        return Side(rows, rows, rows)  # a dot product reads no lengths
    side = Side(rows, rows.new_empty(count, stride), rows.new_empty(count))
    _centre.launch(
        ceil_div(count, _ROWS),
        rows,
        **side._asdict(),
        anchors=rows if anchors is None else anchors,
        anchor_count=0 if anchors is None else anchors.shape[0],
        count=count,
        width=width,
        stride=stride,
        ROWS=_ROWS,
        CHUNK=chunk,
        PRECISION=precision,
    )
    return side
