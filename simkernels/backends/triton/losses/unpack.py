"""The backward pass: from weighted sums of packed rows to the gradient of the embeddings."""

import triton
import triton.language as tl

from simkernels.backends.triton.launch import Kernel
from simkernels.backends.triton.losses import layout
from simkernels.backends.triton.losses.finish import pull_weights
from simkernels.backends.triton.losses.layout import row_of


@triton.jit
def _unit_gradient(
    arrays: tl.tuple,
    factors: tl.tuple,
    means: tl.tensor,
    i: tl.tensor,
    k: tl.tensor,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    """Columns k of the unit rows i, and of their gradient."""
    packed, notes, grad, padded, stride = arrays
    pair_factors, own_factors, pulls, first = factors
    rows = layout.centred_rows(packed, notes, padded, stride, i, k, SPLIT)
    sums = tl.load(grad + i.to(tl.int64)[:, None] * stride + k[None, :])
    gradient = sums * pair_factors[:, None]
    if means is not None:
        centres = tl.load(means + first.to(tl.int64)[:, None] * stride + k[None, :])
        gradient += pulls[:, None] * (rows - centres)
    if SPLIT:
        gradient -= own_factors[:, None] * rows
        rows += tl.load(row_of(notes, layout.NOTE_ROWS, padded) + layout.CENTRE + k)[None, :]
    return rows, gradient


@Kernel
def unpack(
    packed: tl.tensor,
    places: tl.tensor,
    notes: tl.tensor,
    grad: tl.tensor,  # [padded, stride]
    means: tl.tensor,  # [padded, stride], or None without variances
    upstream: tl.tensor,
    out: tl.tensor,  # [count, width]
    slope: tl.tensor,  # the temperature's gradient, or None
    width: tl.int32,
    padded: tl.int32,
    stride: tl.int32,
    row_power: tl.float32,
    SPLIT: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # a divisor of the width
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    width = width // ALIGNMENT * ALIGNMENT
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first, end = layout.class_of(places, padded, i)
    scalars = row_of(notes, layout.NOTE_ROWS, padded)
    pair_factor = tl.load(scalars + layout.PAIR_FACTOR)
    pair_factors = pair_factor * tl.load(row_of(notes, layout.FACTOR, padded) + i)
    own_factors, pulls = pair_factors, pair_factors  # placeholders
    # Without a centre, the part along the row itself goes with the normalisation.
    if SPLIT:
        sums = grad + i.to(tl.int64) * stride + (stride - layout.EXTRA_COLUMNS)
        own_factors = pair_factor * tl.load(sums)
    if means is not None:
        pulls = tl.load(scalars + layout.PULL_FACTOR) * pull_weights(first, end, row_power)
    arrays = packed, notes, grad, padded, stride
    factors = pair_factors, own_factors, pulls, first

    along = tl.zeros([ROWS, CHUNK], tl.float32)
    for at in range(0, width, CHUNK):
        rows, gradient = _unit_gradient(arrays, factors, means, i, at + tl.arange(0, CHUNK), SPLIT)
        along = tl.fma(rows, gradient, along)
    radial = tl.sum(along, 1)[:, None]

    inverse_lengths = tl.load(row_of(notes, layout.INVERSE_LENGTH, padded) + i)
    kept, scale = layout.is_kept(notes, padded, i)[:, None], tl.load(upstream)
    if slope is not None:
        tl.store(slope, scale * tl.load(scalars + layout.TEMPERATURE_SLOPE), tl.program_id(0) == 0)
    source = tl.load(row_of(places, layout.SOURCE, padded) + i).to(tl.int64)[:, None]
    out += source * width
    for at in range(0, width, CHUNK):
        k = at + tl.arange(0, CHUNK)
        rows, gradient = _unit_gradient(arrays, factors, means, i, k, SPLIT)
        gradient = (gradient - radial * rows) * scale * inverse_lengths[:, None]
        inside = (source >= 0) & (k < width)[None, :]
        tl.store(out + k[None, :], tl.where(kept, gradient, 0.0), inside)
