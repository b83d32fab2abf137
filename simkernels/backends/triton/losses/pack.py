"""From embeddings and labels on the device to the arrays of `layout`, in one kernel."""

import triton
import triton.language as tl

from simkernels.backends.triton.launch import Kernel
from simkernels.backends.triton.losses import layout
from simkernels.backends.triton.losses.layout import row_of
from simkernels.batch import IGNORED_LABEL

IGNORED = tl.constexpr(IGNORED_LABEL)
_TINY = tl.constexpr(2.0**-126)  # a shorter row counts as a zero row


@triton.jit
def _rank_by_counting(
    labels: tl.tensor, samples: tl.tensor, sample: tl.tensor, STEP: tl.constexpr
) -> tl.tuple:
    """Each sample's place in a stable sort, and where its class begins and ends."""
    mine = tl.load(labels + sample)[:, None]
    lower = tl.zeros([sample.shape[0], STEP], tl.int32)
    equal = tl.zeros([sample.shape[0], STEP], tl.int32)
    for start in range(0, samples, STEP):
        j = start + tl.arange(0, STEP)[None, :]
        theirs = tl.load(labels + j, j < samples, 0)
        lower += ((j < samples) & (theirs < mine)).to(tl.int32)
        # The high half counts the equal labels that come earlier.
        equal += tl.where(
            (j < samples) & (theirs == mine), tl.where(j < sample[:, None], 2**16 + 1, 1), 0
        )
    first, equals = tl.sum(lower, 1), tl.sum(equal, 1)
    return first + (equals >> 16), first, first + (equals & (2**16 - 1))


@triton.jit
def _class_by_search(labels: tl.tensor, samples: tl.tensor, rank: tl.tensor) -> tl.tuple:
    """Where the class at each rank begins and ends, among sorted labels."""
    mine = tl.load(labels + rank)
    first, last, step = rank, rank, 1
    while 2 * step < samples:
        step *= 2
    while step > 0:
        before, after = tl.maximum(first - step, 0), tl.minimum(last + step, samples - 1)
        first = tl.where(tl.load(labels + before) == mine, before, first)
        last = tl.where(tl.load(labels + after) == mine, after, last)
        step //= 2
    return first, last + 1


@triton.jit
def _place_in_matching(
    i: tl.tensor, count: tl.tensor, pairs: tl.tensor, border: tl.tensor
) -> tl.tuple:
    """Each row's source, whether it has one, and where its class begins and ends."""
    is_query = i < border
    number = tl.where(is_query, i, i - border)  # on its own side
    source = tl.where(is_query, number, number + pairs)
    first = tl.minimum(number, pairs) + tl.where(is_query, border, 0)
    real = source < tl.where(is_query, pairs, count)
    return source, real, first, first + (number < pairs).to(tl.int32)


@triton.jit
def _is_dropped(labels: tl.tensor, index: tl.tensor) -> tl.tensor:
    if labels is None:
        return index < 0
    else:
        return tl.load(labels + index).to(tl.int64) == IGNORED


@triton.jit
def _entries(rows: tl.tensor, used: tl.tensor, k: tl.tensor, width: tl.tensor) -> tl.tensor:
    """In float64, where no square overflows or vanishes."""
    entries = tl.load(rows[:, None] + k[None, :], used[:, None] & (k < width)[None, :], 0.0)
    return entries.to(tl.float32).to(tl.float64)


@triton.jit
def _inverse_lengths(
    rows: tl.tensor, used: tl.tensor, width: tl.tensor, CHUNK: tl.constexpr
) -> tl.tuple:
    """0 for a row that is zero or not finite, and which rows are finite."""
    squares = tl.zeros([rows.shape[0], CHUNK], tl.float64)
    for at in range(0, width, CHUNK):
        entries = _entries(rows, used, at + tl.arange(0, CHUNK), width)
        squares = tl.fma(entries, entries, squares)
    lengths = tl.sqrt(tl.sum(squares, 1))
    finite = lengths < float("inf")
    return tl.where(finite & (lengths >= _TINY), 1 / lengths, 0.0), finite


@Kernel
def pack(
    z: tl.tensor,  # [samples * views, width]
    labels: tl.tensor,  # [samples], or None for a class to each sample
    order: tl.tensor,  # [samples] if the labels are sorted already, else None
    packed: tl.tensor,  # [parts, padded, stride]
    places: tl.tensor,
    notes: tl.tensor,
    bounds: tl.tensor,  # [programs]: no logit of a pair is above the largest; or None
    grad: tl.tensor,  # [padded, stride] to be zeroed, or None
    temperature: tl.tensor,  # or None
    samples: tl.int32,
    views: tl.int32,
    pairs: tl.int32,  # of a matching, or 0
    border: tl.int32,  # where its keys go
    width: tl.int32,
    padded: tl.int32,
    stride: tl.int32,
    gain: tl.float32,  # of a cosine in its base-2 logit
    size_bias: tl.float32,  # what a row's bias gains for each doubling of its class
    size_bound: tl.float32,  # the same for a pair's logit, if both classes double
    zero_row_square: tl.float32,  # what a zero row adds to its squared distances
    SPLIT: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # a divisor of the width
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    width = width // ALIGNMENT * ALIGNMENT
    count, own = samples * views, tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sample, view = tl.minimum(own // views, samples - 1), own % views
    rank, source = sample, sample
    if labels is None:
        first, end = sample, sample + 1
    elif order is None:
        rank, first, end = _rank_by_counting(labels, samples, sample, CHUNK)
    else:
        first, end = _class_by_search(labels, samples, sample)
        source = tl.load(order + sample).to(tl.int32)
    real = own < count
    i, source = tl.where(real, rank * views + view, own), source * views + view
    first, end = tl.where(real, first * views, count), tl.where(real, end * views, padded)
    if pairs > 0:
        source, real, first, end = _place_in_matching(own, count, pairs, border)
    kept = real & ~_is_dropped(labels, sample)
    tl.store(row_of(places, layout.SOURCE, padded) + i, tl.where(real, source, -1))
    tl.store(row_of(places, layout.FIRST, padded) + i, first)
    tl.store(row_of(places, layout.END, padded) + i, end)
    tl.store(row_of(places, layout.LOCK, padded) + i, 0)
    if tl.program_id(0) == 0:
        tl.store(row_of(places, layout.PLACE_ROWS, padded), 0)

    rows = z + source.to(tl.int64) * width
    inverse, finite = _inverse_lengths(rows, kept, width, CHUNK)
    factor = inverse
    if SPLIT:
        # Any point amid the rows will do. Each program finds the same one, from an even sample.
        pick = tl.arange(0, ROWS).to(tl.int64) * samples // ROWS
        picked = z + (pick if order is None else tl.load(order + pick)) * (
            views * width.to(tl.int64)
        )
        shares, _finite = _inverse_lengths(picked, ~_is_dropped(labels, pick), width, CHUNK)
        shares /= tl.maximum(tl.sum((shares > 0).to(tl.int32), 0), 1)
    else:
        # The next power of two above the inverse length.
        exponent = (inverse.to(tl.int64, bitcast=True) >> 52) + 1
        factor = (exponent << 52).to(tl.float64, bitcast=True)

    depth = stride - layout.EXTRA_COLUMNS if SPLIT else stride
    starts = i.to(tl.int64)[:, None] * stride
    squares = tl.zeros([ROWS, CHUNK], tl.float32)
    for at in range(0, stride, CHUNK):
        k = at + tl.arange(0, CHUNK)
        entries = _entries(rows, inverse > 0, k, width) * factor[:, None]
        if SPLIT:
            centre = tl.sum(_entries(picked, shares > 0, k, width) * shares[:, None], 0)
            centre = centre.to(tl.float32)
            entries -= centre.to(tl.float64)[None, :]
            if tl.program_id(0) == 0:
                tl.store(
                    row_of(notes, layout.NOTE_ROWS, padded) + layout.CENTRE + k, centre, k < depth
                )
        entries = entries.to(tl.float32) * layout.ROW_UNIT
        high = entries.to(tl.float16)
        stored, at_entries, inside = high.to(tl.float32), starts + k[None, :], (k < stride)[None, :]
        if SPLIT:
            low = (entries - stored).to(tl.float16)
            stored += low.to(tl.float32)
            tl.store(packed + padded.to(tl.int64) * stride + at_entries, low, inside)
        tl.store(packed + at_entries, high, inside)
        if grad is not None:
            tl.store(grad + at_entries, 0.0, inside)
        squares = tl.fma(stored, stored, squares)

    # Lengths come from the rows as they are stored, so that equal rows have a cosine of 1.
    square = tl.sum(squares, 1) * (1 / (layout.ROW_UNIT * layout.ROW_UNIT))
    scale = tl.full([ROWS], 1.0, tl.float32)
    if not SPLIT:
        scale = tl.where(inverse > 0, tl.div_rn(scale, tl.sqrt_rn(square)), 1.0)
        square = tl.where(inverse > 0, 1.0, 0.0)
    log_sizes = layout.log_size(first, end)
    square += tl.where(inverse > 0, 0.0, zero_row_square)
    bias = size_bias * log_sizes - 0.5 * layout.gain_at(gain, temperature) * square
    tl.store(row_of(notes, layout.SCALE, padded) + i, tl.where(finite, scale, float("nan")))
    tl.store(row_of(notes, layout.BIAS, padded) + i, tl.where(kept, bias, float("-inf")))
    tl.store(row_of(notes, layout.INVERSE_LENGTH, padded) + i, inverse.to(tl.float32))
    tl.store(row_of(notes, layout.FACTOR, padded) + i, 1 / (scale * layout.ROW_UNIT))
    tl.store(row_of(notes, layout.SHARE, padded) + i, 0.0)
    tl.store(row_of(notes, layout.POSITIVES, padded) + i, 0.0)
    tl.store(row_of(notes, layout.PEAK, padded) + i, layout.LOWEST)
    tl.store(row_of(notes, layout.TILT, padded) + i, 0.0)
    if bounds is not None:
        heaviest = tl.max(tl.where(kept, size_bound * log_sizes, float("-inf")), 0)
        tl.store(bounds + tl.program_id(0), heaviest)
