"""A tile of base-2 logits from packed rows, and the range that float16 weights need."""

import triton
import triton.language as tl

from simkernels.backends.triton.losses import layout
from simkernels.backends.triton.losses.layout import row_of

MAX_BOUNDS = tl.constexpr(512)


@triton.jit
def load_parts(
    rows: tl.tuple,
    start: tl.tensor,
    at: tl.tensor,
    COUNT: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    """The high and low parts of COUNT rows, DEPTH columns from `at` on. Unsplit, both are high."""
    packed, _notes, padded, stride, _gain = rows
    within = tl.arange(0, COUNT)[:, None] * stride + tl.arange(0, DEPTH)[None, :]
    corner = packed + (tl.cast(start, tl.int64) * stride + at)
    high = tl.load(corner + within)
    return high, tl.load(corner + padded.to(tl.int64) * stride + within) if SPLIT else high


@triton.jit
def _add_products(x: tl.tuple, y: tl.tuple, total: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    if SPLIT:
        # Tensor cores round each sum towards zero, so small terms go first, and apart from `total`.
        small = tl.dot(x[0], y[1].T, tl.dot(x[1], y[0].T))
        products = tl.dot(x[0], y[0].T, small)
        return products if total is None else total + products
    else:
        return tl.dot(x[0], y[0].T, total)


@triton.jit
def column_logits(
    rows: tl.tuple,
    x: tl.tuple,  # the parts of the program's rows, or None if they are too wide to hold
    row_start: tl.tensor,
    row_scales: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    """The logits less each row's bias, the columns' scales, and the last parts that were read."""
    _packed, notes, padded, stride, gain = rows
    ROWS: tl.constexpr = row_scales.shape[0]
    if x is None:
        products, y = tl.zeros([ROWS, COLUMNS], tl.float32), row_scales
        for at in range(0, stride - layout.EXTRA_COLUMNS if SPLIT else stride, DEPTH):
            left = load_parts(rows, row_start, at, ROWS, DEPTH, SPLIT)
            right = load_parts(rows, start, at, COLUMNS, DEPTH, SPLIT)
            products = _add_products(left, right, products, SPLIT)
    else:
        y = load_parts(rows, start, 0, COLUMNS, DEPTH, SPLIT)
        products = _add_products(x, y, None, SPLIT)
    j = start + tl.arange(0, COLUMNS)
    scales = tl.load(row_of(notes, layout.SCALE, padded) + j)
    biases = tl.load(row_of(notes, layout.BIAS, padded) + j)
    if not SPLIT:
        products *= scales[None, :]
    gains = row_scales * (gain / (layout.ROW_UNIT * layout.ROW_UNIT))
    return tl.fma(products, gains[:, None], biases[None, :]), scales, y


@triton.jit
def shift_for(bounds: tl.tensor, count: tl.tensor) -> tl.tensor:
    """What to add to every logit, so that the largest weight is as large as float16 allows."""
    index = tl.arange(0, MAX_BOUNDS)
    highest = tl.max(tl.load(bounds + index, index < count, float("-inf")), 0)
    return tl.where(highest > float("-inf"), -highest + layout.WEIGHT_BITS, 0.0)


@triton.jit
def weight_parts(weights: tl.tensor) -> tl.tuple:
    high = weights.to(tl.float16)
    return high, ((weights - high.to(tl.float32)) * layout.LOW_UNIT).to(tl.float16)
