"""Each row's nearest row in every other class, whose weight goes to a panel of zeros.

The number of classes is not known on the host, so no table by class is ever made.
"""

import triton
import triton.language as tl

from simkernels.backends.triton.launch import Kernel
from simkernels.backends.triton.losses import layout
from simkernels.backends.triton.losses.layout import row_of
from simkernels.backends.triton.losses.logits import (
    column_logits,
    load_parts,
    shift_for,
    weight_parts,
)
from simkernels.backends.triton.tile import own_columns


@triton.jit
def _next_class(places: tl.tensor, padded: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The first row, from this one on, that begins a class. The end of the rows counts as one."""
    return tl.load(row_of(places, layout.END, padded) + row - 1, row > 0, 0)


@Kernel
def walk_nearest(
    packed: tl.tensor,
    places: tl.tensor,
    notes: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,  # [programs]: the sums of the weights
    panel: tl.tensor,  # [parts, rows, padded], or None
    padded: tl.int32,
    stride: tl.int32,
    bound_count: tl.int32,
    gain: tl.float32,
    row_power: tl.float32,
    column_power: tl.float32,
    row_begin: tl.int32,
    row_end: tl.int32,
    splits: tl.int32,
    out_begin: tl.int32,
    RESIDENT: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = packed, notes, padded, stride, gain
    row_start = (row_begin // ROWS + tl.program_id(0) // splits) * ROWS
    i = row_start + tl.arange(0, ROWS)
    # A program takes whole classes, so that no maximum has to be merged with another's.
    begin, end = own_columns(0, padded, splits, COLUMNS)
    begin, end = _next_class(places, padded, begin), _next_class(places, padded, end)
    ends = row_of(places, layout.END, padded)

    x = load_parts(rows, row_start, 0, ROWS, DEPTH, SPLIT) if RESIDENT else None
    row_scales = tl.load(row_of(notes, layout.SCALE, padded) + i)
    own_first, own_end = layout.class_of(places, padded, i)
    row_biases = tl.load(row_of(notes, layout.BIAS, padded) + i)
    row_biases += shift_for(bounds, bound_count) + row_power * layout.log_size(own_first, own_end)
    if panel is not None:
        panel += (i - row_begin).to(tl.int64) * padded

    sums = tl.zeros([ROWS], tl.float32)
    peak, winner = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.int32)
    first, last = begin, tl.load(ends + begin, begin < end, 0)
    for step in range(begin // COLUMNS, tl.where(begin < end, tl.cdiv(end, COLUMNS), 0)):
        start = step * COLUMNS
        j, stop = start + tl.arange(0, COLUMNS), tl.minimum(start + COLUMNS, end)
        logits, _scales, _y = column_logits(
            rows, x, row_start, row_scales, start, COLUMNS, DEPTH, SPLIT
        )
        reached = first
        while reached < stop:
            following = tl.load(ends + last, last < padded, 0)
            keys = tl.where(((j >= first) & (j < last))[None, :], logits, float("-inf"))
            best = tl.max(keys, 1)
            place = tl.min(tl.where(keys == best[:, None], j[None, :], last - 1), 1)
            winner = tl.where(best > peak, place, winner)
            peak, reached = tl.maximum(peak, best), last
            if last <= stop:
                logit = peak + (row_biases + column_power * layout.log_size(first, last))
                weight = tl.where(own_first == first, 0.0, tl.exp2(logit))
                sums += weight
                if panel is not None:
                    if not SPLIT:
                        weight *= row_scales * tl.load(row_of(notes, layout.SCALE, padded) + winner)
                    high, low = weight_parts(weight)
                    tl.store(panel + winner, high, weight > 0)
                    if SPLIT:
                        tl.store(
                            panel + (row_end - row_begin).to(tl.int64) * padded + winner,
                            low,
                            weight > 0,
                        )
                peak = tl.full([ROWS], float("-inf"), tl.float32)
                first, last = last, following
    tl.store(out + out_begin + tl.program_id(0), tl.sum(sums, 0))
