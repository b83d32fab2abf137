"""The walk over all pairs. A program holds a block of rows and streams tiles of columns past it.

The gradient of a row is a weighted sum of the other rows. Narrow rows keep that sum in registers.
For wide rows the weights go to a panel in memory, and a matrix product takes the sum.
"""

import triton
import triton.language as tl

from simkernels.backends.triton.launch import Kernel
from simkernels.backends.triton.losses import layout
from simkernels.backends.triton.losses.finish import finish_contrast, merge_sharp_sums
from simkernels.backends.triton.losses.layout import row_of
from simkernels.backends.triton.losses.logits import (
    column_logits,
    load_parts,
    shift_for,
    weight_parts,
)
from simkernels.backends.triton.losses.product import add_weighted
from simkernels.backends.triton.tile import own_columns

# What a walk takes from the pairs.
CUT_PEAK = tl.constexpr(0)  # the largest logit between two classes
CUT = tl.constexpr(1)  # the sum of the exponentials between classes, which are also the weights
CONTRAST_SUMS = tl.constexpr(2)  # each row's SHARE and POSITIVES, and then the value
CONTRAST = tl.constexpr(3)  # the weights of a contrast


@triton.jit
def _relative(logits: tl.tensor, peaks: tl.tensor) -> tl.tensor:
    """At most 1, since a row that is no anchor may never have met its peak."""
    return tl.exp2(tl.minimum(logits - peaks, 0.0))


@Kernel
def walk_pairs(
    packed: tl.tensor,
    places: tl.tensor,
    notes: tl.tensor,
    bounds: tl.tensor,  # for CUT; otherwise None, and `shift` is used
    out: tl.tensor,  # [programs] for CUT_PEAK and CUT, and the value for CONTRAST_SUMS
    grad: tl.tensor,  # [padded, stride], or None
    panel: tl.tensor,  # [parts, rows, columns] of this walk, or None
    temperature: tl.tensor,  # or None
    padded: tl.int32,
    stride: tl.int32,
    bound_count: tl.int32,
    gain: tl.float32,
    shift: tl.float32,
    row_begin: tl.int32,
    row_end: tl.int32,
    column_begin: tl.int32,
    column_end: tl.int32,
    splits: tl.int32,
    turn: tl.int32,  # from this program on, the rows and the columns change places
    turned_splits: tl.int32,
    out_begin: tl.int32,
    anchor_end: tl.int32,  # for a contrast: no row from here on has a term
    all_programs: tl.int32,  # of this task's launches together
    TASK: tl.constexpr,
    MIRROR: tl.constexpr,  # whether a pair past the diagonal also stands for its mirror image
    SHARP: tl.constexpr,  # whether a contrast's exponentials are relative to each row's largest
    RESIDENT: tl.constexpr,  # whether DEPTH is the whole width
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    gain = layout.gain_at(gain, temperature)
    rows = packed, notes, padded, stride, gain
    row_start = row_begin + tl.program_id(0) // splits * ROWS
    if tl.program_id(0) >= turn:
        row_start = column_begin + (tl.program_id(0) - turn) // turned_splits * ROWS
        column_begin, column_end, splits = row_begin, row_end, turned_splits
    row_start = row_start // ROWS * ROWS  # tells the compiler of the alignment
    i = row_start + tl.arange(0, ROWS)
    diagonal_end = row_end
    if MIRROR and panel is None:
        column_begin, diagonal_end = tl.maximum(column_begin, row_start), row_start + ROWS
    begin, end = own_columns(column_begin, column_end, splits, COLUMNS)
    begin, end = begin // COLUMNS, end // COLUMNS

    # Only the tiles of this band hold pairs within a class, so the rest need no masks.
    first, last = layout.class_of(places, padded, i)
    band_begin = tl.minimum(tl.maximum(tl.min(first, 0) // COLUMNS, begin), end)
    band_end = tl.minimum(tl.maximum(tl.cdiv(tl.max(last, 0), COLUMNS), band_begin), end)

    x = load_parts(rows, row_start, 0, ROWS, DEPTH, SPLIT) if RESIDENT else None
    row_scales = tl.load(row_of(notes, layout.SCALE, padded) + i)
    row_biases = tl.load(row_of(notes, layout.BIAS, padded) + i)
    row_biases += shift if bounds is None else shift_for(bounds, bound_count)
    shares, peaks = row_of(notes, layout.SHARE, padded), row_of(notes, layout.PEAK, padded)
    row_peaks = tl.full([ROWS], layout.LOWEST, tl.float32)
    if TASK == CONTRAST:
        row_shares, row_peaks = tl.load(shares + i), tl.load(peaks + i)
        # A pair attracts once for each of its rows that is an anchor.
        attraction = tl.where(anchor_end < padded, 1.0, 2.0) * 2**layout.WEIGHT_BITS
    if panel is not None:
        length = (column_end - column_begin) // COLUMNS * COLUMNS
        panel += (row_start - row_begin).to(tl.int64) * length - column_begin // COLUMNS * COLUMNS
        within = tl.arange(0, ROWS)[:, None] * length + tl.arange(0, COLUMNS)[None, :]

    sums = tl.full([ROWS], float("-inf") if TASK == CUT_PEAK else 0.0, tl.float32)
    positives, weight_sums = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    tilts, weighted = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DEPTH], tl.float32)
    for in_band in tl.static_range(2):
        band = band_end - band_begin
        # Triton 3.9 loses the alignment in a loop that starts at the result of a reduction.
        for step in range(band if in_band else end - begin - band):
            outside = begin + step + tl.where(begin + step < band_begin, 0, band)
            start = (band_begin + step if in_band else outside) * COLUMNS
            j = start + tl.arange(0, COLUMNS)
            logits, scales, y = column_logits(
                rows, x, row_start, row_scales, start, COLUMNS, DEPTH, SPLIT
            )
            logits += row_biases[:, None]
            times = tl.where(start >= diagonal_end, 2.0, 1.0) if MIRROR else 1.0
            if in_band:
                first, last = layout.class_of(places, padded, i)  # again, to free their registers
                same = (j[None, :] >= first[:, None]) & (j[None, :] < last[:, None])
                left_out = i[:, None] == j[None, :] if TASK >= CONTRAST_SUMS else same
                is_positive = same & ~left_out
                if TASK == CONTRAST_SUMS:
                    positives += times * tl.sum(tl.where(is_positive, logits, 0.0), 1)
                logits = tl.where(left_out, float("-inf"), logits)

            weights = tl.exp2(logits)
            if TASK == CUT_PEAK:
                sums = tl.maximum(sums, tl.max(logits, 1))
            elif TASK == CUT:
                sums += times * tl.sum(weights, 1)
            elif TASK == CONTRAST_SUMS and SHARP:
                highest = tl.maximum(row_peaks, tl.max(logits, 1))
                weights, fading = tl.exp2(logits - highest[:, None]), tl.exp2(row_peaks - highest)
                sums, row_peaks = sums * fading + tl.sum(weights, 1), highest
                if temperature is not None:
                    tilts = tilts * fading + tl.sum(weights * tl.maximum(logits, layout.LOWEST), 1)
            elif TASK == CONTRAST_SUMS:
                sums += tl.sum(weights, 1)
                if MIRROR:
                    tl.atomic_add(shares + j, tl.sum(weights, 0), j >= diagonal_end, sem="relaxed")
            else:
                column_shares = tl.load(shares + j)[None, :]
                if SHARP:
                    weights = row_shares[:, None] * _relative(logits, row_peaks[:, None])
                    weights += column_shares * _relative(logits, tl.load(peaks + j)[None, :])
                else:
                    weights *= row_shares[:, None] + column_shares
                if in_band:
                    # The two terms nearly cancel in a trained batch, so they meet before rounding.
                    pulls = attraction / tl.maximum(layout.partners(first, last, i), 1)
                    pulls = tl.where(row_biases != float("-inf"), pulls, 0.0)
                    weights -= tl.where(is_positive, pulls[:, None], 0.0)
                if SPLIT and grad is not None:
                    weight_sums += tl.sum(weights, 1)

            if not SPLIT:
                weights *= scales[None, :]
            if grad is not None:
                weighted = add_weighted(weight_parts(weights), y, weighted, SPLIT)
            if panel is not None:
                high, low = weight_parts(weights if SPLIT else weights * row_scales[:, None])
                tl.store(panel + start + within, high)
                if SPLIT:
                    tl.store(
                        panel + (row_end - row_begin).to(tl.int64) * length + start + within, low
                    )

    if grad is not None:
        grad += i.to(tl.int64) * stride
        columns = tl.arange(0, DEPTH)[None, :]
        tl.atomic_add(grad[:, None] + columns, weighted * row_scales[:, None], sem="relaxed")
        if SPLIT:
            tl.atomic_add(grad + DEPTH, sums if TASK == CUT else weight_sums, sem="relaxed")
    if TASK == CUT_PEAK:
        tl.store(out + out_begin + tl.program_id(0), tl.max(sums, 0))
    elif TASK == CUT:
        tl.store(out + out_begin + tl.program_id(0), tl.sum(sums, 0))
    elif TASK == CONTRAST_SUMS:
        if SHARP:
            merge_sharp_sums(places, notes, padded, i, (row_peaks, sums, tilts))
        else:
            tl.atomic_add(shares + i, sums, sem="relaxed")
        tl.atomic_add(row_of(notes, layout.POSITIVES, padded) + i, positives, sem="relaxed")
        if layout.is_last_to_finish(places, padded, all_programs):
            finish_contrast(places, notes, out, padded, gain, temperature, anchor_end, SHARP)
