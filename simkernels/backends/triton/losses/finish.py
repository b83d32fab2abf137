"""A loss's value, and the factors of its gradient, from what the walks have summed."""

import math

import triton
import triton.language as tl

from simkernels.backends.triton.launch import Kernel
from simkernels.backends.triton.losses import layout
from simkernels.backends.triton.losses.layout import row_of
from simkernels.backends.triton.losses.logits import shift_for

_LOG_2 = tl.constexpr(math.log(2))
_STEP = tl.constexpr(512)
#: The sums over classes that each program of `finish_classes` leaves: see there.
TALLIES = tl.constexpr(6)


@triton.jit
def merge_sharp_sums(
    places: tl.tensor, notes: tl.tensor, padded: tl.tensor, i: tl.tensor, own: tl.tuple
) -> None:
    """Adds a program's sums to those of its rows, which are relative to other peaks."""
    peaks, sums, tilts = own
    lock = row_of(places, layout.LOCK, padded) + tl.min(i, 0)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    at_peaks = row_of(notes, layout.PEAK, padded) + i
    at_sums = row_of(notes, layout.SHARE, padded) + i
    at_tilts = row_of(notes, layout.TILT, padded) + i
    earlier = tl.load(at_peaks, volatile=True)
    highest = tl.maximum(earlier, peaks)
    theirs, mine = tl.exp2(earlier - highest), tl.exp2(peaks - highest)
    sums = theirs * tl.load(at_sums, volatile=True) + mine * sums
    tilts = theirs * tl.load(at_tilts, volatile=True) + mine * tilts
    tl.debug_barrier()  # several threads may hold one row
    tl.store(at_peaks, highest)
    tl.store(at_sums, sums)
    tl.store(at_tilts, tilts)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def finish_contrast(
    places: tl.tensor,
    notes: tl.tensor,
    value: tl.tensor,
    padded: tl.tensor,
    gain: tl.tensor,
    temperature: tl.tensor,
    anchor_end: tl.tensor,
    SHARP: tl.constexpr,
) -> None:
    """Also turns each row's SHARE from the sum of its exponentials into their weight."""
    terms, anchors = tl.zeros([_STEP], tl.float32), tl.zeros([_STEP], tl.int32)
    growth = tl.zeros([_STEP], tl.float32)  # of the terms, with the logarithm of the gain
    for start in range(0, padded, _STEP):
        index = start + tl.arange(0, _STEP)
        i, real = tl.minimum(index, padded - 1), index < padded
        first, end = layout.class_of(places, padded, i)
        partners = layout.partners(first, end, i)
        is_anchor = (index < anchor_end) & layout.is_kept(notes, padded, i) & (partners > 0)
        shares = row_of(notes, layout.SHARE, padded) + i
        sums = tl.load(shares, cache_modifier=".cg")
        positives = tl.load(row_of(notes, layout.POSITIVES, padded) + i, cache_modifier=".cg")
        positives /= partners
        if SHARP:
            tilts = tl.load(row_of(notes, layout.TILT, padded) + i, cache_modifier=".cg")
            growth += tl.where(is_anchor, tilts / sums - positives, 0.0)
            positives -= tl.load(row_of(notes, layout.PEAK, padded) + i, cache_modifier=".cg")
        terms += tl.where(is_anchor, tl.log2(sums) - positives, 0.0)
        terms += 0 * tl.load(row_of(notes, layout.SCALE, padded) + i)  # NaN for a bad row
        anchors += is_anchor.to(tl.int32)
        tl.debug_barrier()
        tl.store(shares, tl.where(is_anchor, 1 / sums * 2**layout.WEIGHT_BITS, 0.0), real)
    total, share = tl.sum(terms, 0) + 0 * gain, 1 / tl.maximum(tl.sum(anchors, 0), 1) * _LOG_2
    # Rounding can take a loss that has converged below 0.
    tl.store(value, tl.where(total < 0, 0.0, total * share))
    factors = row_of(notes, layout.NOTE_ROWS, padded)
    tl.store(factors + layout.PAIR_FACTOR, gain * share / 2**layout.WEIGHT_BITS + 0 * total)
    if temperature is not None:
        slope = -share * tl.sum(growth, 0) / tl.load(temperature).to(tl.float32)
        tl.store(factors + layout.TEMPERATURE_SLOPE, slope + 0 * total)


@triton.jit
def pull_weights(first: tl.tensor, end: tl.tensor, row_power: tl.tensor) -> tl.tensor:
    """The weight of each row's squared distance from the mean of its class."""
    return tl.exp2((1 + row_power) * layout.log_size(first, end)) / tl.maximum(end - first - 1, 1)


@triton.jit
def _total(parts: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros([_STEP], tl.float64)
    for start in range(0, count, _STEP):
        index = start + tl.arange(0, _STEP)
        total += tl.load(parts + index, index < count, 0.0, cache_modifier=".cg").to(tl.float64)
    return tl.sum(total, 0)


@Kernel
def finish_classes(
    packed: tl.tensor,
    places: tl.tensor,
    notes: tl.tensor,
    bounds: tl.tensor,
    sums: tl.tensor,  # [sum_count], from the walks; or None for the variances alone
    tallies: tl.tensor,  # [TALLIES, programs], float64
    means: tl.tensor,  # [padded, stride]: each class's mean goes to its first row; or None
    value: tl.tensor,
    padded: tl.int32,
    stride: tl.int32,
    bound_count: tl.int32,
    sum_count: tl.int32,
    chunks: tl.int32,
    weight: tl.float32,
    slope: tl.float32,  # of the pairs' gradient, before it is divided by their sum
    row_power: tl.float32,
    column_power: tl.float32,  # the power of its size that weighs a whole class as columns
    pull: tl.float32,
    size_limit: tl.float32,  # the mean class size above which the loss shrinks; may be infinite
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program sums one chunk of the classes that begin in its block of rows."""
    block_start = tl.program_id(0) // chunks * ROWS
    i, k = block_start + tl.arange(0, ROWS), tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)
    first, end = layout.class_of(places, padded, i)
    kept = layout.is_kept(notes, padded, i)
    leads, sizes = kept & (first == i), (end - first).to(tl.float32)

    rows = layout.centred_rows(packed, notes, padded, stride, i, k, SPLIT)
    same = (first[:, None] == first[None, :]).to(tl.float32)
    class_sums = tl.dot(same, rows, input_precision="tf32x3")
    # Only the last class can go on past the block.
    block_end = block_start + ROWS
    reach = tl.max(tl.where(leads, end, 0), 0)
    beyond = tl.zeros([2 * ROWS, CHUNK], tl.float32)
    for start in range(block_end, reach, 2 * ROWS):
        j = start + tl.arange(0, 2 * ROWS)
        more = layout.centred_rows(
            packed, notes, padded, stride, tl.minimum(j, reach - 1), k, SPLIT
        )
        beyond += tl.where((j < reach)[:, None], more, 0.0)
    class_sums += tl.where((end > block_end)[:, None], tl.sum(beyond, 0)[None, :], 0.0)
    class_means = class_sums / sizes[:, None]
    if means is not None:
        tl.store(means + i.to(tl.int64)[:, None] * stride + k[None, :], class_means, leads[:, None])

    pulls = tl.where(kept, pull_weights(first, end, row_power), 0.0)
    squares = tl.sum(rows * rows - tl.where(leads[:, None], class_sums * class_means, 0.0), 1)
    # One class may have nearly all the weight, so these are in float64.
    counted = leads & (tl.program_id(0) % chunks == 0)
    log_sizes = layout.log_size(first, end)
    as_rows = tl.where(counted, tl.exp2((1 + row_power) * log_sizes), 0.0).to(tl.float64)
    as_columns = tl.where(counted, tl.exp2(column_power * log_sizes), 0.0).to(tl.float64)
    programs, own = tl.num_programs(0), tallies + tl.program_id(0)
    tl.store(own, tl.sum(pulls * squares, 0))
    tl.store(own + programs, tl.sum(as_rows, 0))
    tl.store(own + 2 * programs, tl.sum(as_columns, 0))
    tl.store(own + 3 * programs, tl.sum(as_rows * as_columns, 0))
    if size_limit < float("inf"):
        tl.store(own + 4 * programs, tl.sum(tl.where(counted, sizes, 0.0), 0))
        tl.store(own + 5 * programs, tl.sum(counted.to(tl.float32), 0))

    if layout.is_last_to_finish(places, padded, programs):
        scatter, weight_sum = _total(tallies, programs), _total(tallies + programs, programs)
        factor = tl.full([], 1.0, tl.float32)
        if size_limit < float("inf"):
            row_count = tl.maximum(_total(tallies + 4 * programs, programs), 1.0)
            class_count = tl.maximum(_total(tallies + 5 * programs, programs), 1.0)
            factor = tl.sqrt(tl.minimum(size_limit * class_count / row_count, 1.0)).to(tl.float32)
        pull_share = tl.where(weight_sum > 0, factor * pull / weight_sum, 0.0)
        # A row that is not finite has made `scatter` NaN.
        result = pull_share * tl.where(scatter < 0, 0.0, scatter)
        pair_factor = factor * slope + 0 * scatter
        if sums is not None:
            pairs = weight_sum * _total(tallies + 2 * programs, programs)
            pairs -= _total(tallies + 3 * programs, programs)
            total = _total(sums, sum_count)
            logarithm = tl.log(total / pairs) - shift_for(bounds, bound_count) * _LOG_2
            # With one class there are no pairs.
            result += tl.where(pairs > 0, factor * weight * logarithm, 0.0)
            pair_factor *= tl.where(pairs > 0, 1 / total, 0.0)
        tl.store(value, result.to(tl.float32))
        scalars = row_of(notes, layout.NOTE_ROWS, padded)
        tl.store(scalars + layout.PAIR_FACTOR, pair_factor.to(tl.float32))
        tl.store(scalars + layout.PULL_FACTOR, (2 * pull_share).to(tl.float32))
        tl.store(scalars + layout.WEIGHT_SUM, weight_sum.to(tl.float32))
