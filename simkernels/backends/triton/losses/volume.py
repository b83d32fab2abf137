"""The log-determinant of the weighted rows' Gram matrix, plus the identity."""

import triton.language as tl

from simkernels.backends.triton.cholesky import invert_in_registers
from simkernels.backends.triton.launch import Kernel
from simkernels.backends.triton.losses import layout
from simkernels.backends.triton.losses.layout import row_of


@Kernel
def weigh_rows(
    packed: tl.tensor,
    places: tl.tensor,
    notes: tl.tensor,
    out: tl.tensor,  # [count, width]: each unit row times the root of its weight
    gram: tl.tensor,  # [side, side], which becomes the identity
    count: tl.int32,
    width: tl.int32,
    side: tl.int32,
    padded: tl.int32,
    stride: tl.int32,
    gain: tl.float32,
    row_power: tl.float32,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first, end = layout.class_of(places, padded, i)
    scalars = row_of(notes, layout.NOTE_ROWS, padded)
    weights = tl.exp2(row_power * layout.log_size(first, end)) / tl.load(
        scalars + layout.WEIGHT_SUM
    )
    roots = tl.where(layout.is_kept(notes, padded, i), tl.sqrt_rn(gain * weights), 0.0)
    tl.store(row_of(notes, layout.FACTOR, padded) + i, roots)
    if tl.program_id(0) == 0:
        tl.store(row_of(places, layout.PLACE_ROWS, padded), side)
    rows = i.to(tl.int64)[:, None]
    for at in range(0, width, CHUNK):
        k = at + tl.arange(0, CHUNK)
        entries = layout.centred_rows(packed, notes, padded, stride, i, k, SPLIT)
        if SPLIT:
            entries += tl.load(scalars + layout.CENTRE + k)[None, :]
        k = k[None, :]
        tl.store(out + rows * width + k, entries * roots[:, None], (rows < count) & (k < width))
        tl.store(gram + rows * side + k, (rows == k).to(tl.float32), (rows < side) & (k < side))


@Kernel
def invert_gram(
    gram: tl.tensor,
    places: tl.tensor,  # `weigh_rows` has left the side of the matrix at their end
    value: tl.tensor,
    padded: tl.int32,
    weight: tl.float32,
    TILE: tl.constexpr,
) -> None:
    logdet = invert_in_registers(gram, row_of(places, layout.PLACE_ROWS, padded), 0.0, TILE)
    tl.store(value, tl.load(value) + weight * logdet)
