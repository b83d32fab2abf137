"""A program's share of the pairs, and the raw values of one tile of them.

Row numbers are 32-bit, and become 64-bit before they are multiplied into an offset. Past the end
of a range they repeat its last row, so that loads need no masks.
"""

import triton
import triton.language as tl

from simkernels.backends.triton.phi import DOT, RBF


@triton.jit
def own_rows(
    row_begin: tl.tensor, row_end: tl.tensor, splits: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """The rows of this program, and which of them are not repeats."""
    i = row_begin + tl.program_id(0) // splits * ROWS + tl.arange(0, ROWS)
    return tl.minimum(i, row_end - 1), i < row_end


@triton.jit
def own_columns(
    begin: tl.tensor, end: tl.tensor, splits: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's share of the columns from begin to end. It may be empty.

    Any `splits` consecutive programs cover them all.
    """
    steps = (end - begin + (COLUMNS - 1)) // COLUMNS
    span = (steps + splits - 1) // splits * COLUMNS
    begin += tl.program_id(0) % splits * span
    return tl.minimum(begin, end), tl.minimum(begin + span, end)


@triton.jit
def classmates(layout: tl.tuple, i: tl.tensor) -> tl.tuple:
    """Where the classes of the rows i begin and end."""
    classes, offsets = layout
    first, last = tl.load(classes + tl.min(i, 0)), tl.load(classes + tl.max(i, 0))
    return tl.load(offsets + first), tl.load(offsets + last + 1)


@triton.jit
def differences(pairs: tl.tuple, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> tl.tensor:
    """y[j, k] - x[i, k], from the rows as they came."""
    sides, width, _stride, _square = pairs
    x = tl.load(sides[0] + i.to(tl.int64) * width + k)
    y = tl.load(sides[3] + j.to(tl.int64) * width + k)
    return y[None, :] - x[:, None]


@triton.jit
def raw_tile(
    pairs: tl.tuple,
    phi: tl.tuple,
    i: tl.tensor,
    j: tl.tensor,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The pairs' raw values, and whether any had to be taken from direct differences."""
    sides, width, stride, square = pairs
    _x, x_centred, x_lengths, _y, y_centred, y_lengths = sides
    kind, _gain, decay = phi
    dtype: tl.constexpr = x_centred.dtype.element_ty

    left = x_centred + i.to(tl.int64)[:, None] * stride + tl.arange(0, DEPTH)[None, :]
    right = y_centred + j.to(tl.int64)[None, :] * stride + tl.arange(0, DEPTH)[:, None]
    raw = tl.full([i.shape[0], j.shape[0]], 0, dtype)
    for at in range(0, width, DEPTH):
        raw = tl.dot(
            tl.load(left + at), tl.load(right + at), raw, input_precision=PRECISION, out_dtype=dtype
        )

    direct = tl.full([], 0, tl.int32)
    if kind != DOT:
        lengths = tl.load(x_lengths + i)[:, None] + tl.load(y_lengths + j)[None, :]
        itself = i[:, None] == tl.where(square != 0, j, -1)[None, :]
        raw = tl.where(itself, 0.0, lengths - 2 * raw)
        # That is off by a few roundings of `lengths`. Where such an error cannot show in phi, only
        # the gradient's W y - rowsum x cancels, and closer pairs can be trusted.
        if dtype == tl.float64:
            trusted = lengths * (1 / 4096)
        elif PRECISION == "tf32":  # the rows were rounded, which shows in any close pair's gap
            trusted = lengths * (1 / 32)
        else:
            harmless = tl.where(kind == RBF, 16 / decay, 0.0)
            trusted = lengths * tl.where(lengths < harmless, 1 / 4096, 1 / 32)
        # A NaN counts as close, since lengths can overflow where differences do not.
        far = itself | (raw >= trusted)
        direct = tl.max(tl.max(tl.where(far, 0, 1), 1), 0)
        # Only the close pairs change, so that a pair has one value in whatever tile it falls: the
        # gradient of a logsumexp depends on that. They count downwards, which saves holding a mask.
        # Under an `if`, Triton would compute all that follows twice, in two layouts.
        raw = tl.where(far, raw, 0.0)
        for k in range(direct * width):
            gaps = differences(pairs, i, j, k)
            raw = tl.where(raw > 0, raw, tl.fma(-gaps, gaps, raw))
        raw = tl.abs(raw)
    return raw, direct
