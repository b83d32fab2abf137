"""What the kernels of a whole loss hand to each other. Rows are in order of label throughout.

A unit row is `centre + scale * packed / ROW_UNIT`, where `packed` is float16:

- Half-precision rows are only multiplied by a power of two, so their products are exact. Their
  centre is 0, and their scale lies between 1/2 and 1.
- Float32 rows are `SPLIT` into a high and a low part, with a scale of 1. Their centre is amid the
  rows, so that an untrained network's nearly equal outputs keep their digits. Their weighted sums
  have the sum of the weights in column `depth`.

Arrays have `padded` rows, a multiple of every tile's side, so that no load needs a mask. A row
that is padding or dropped has a bias of -inf, and so a weight of 0 in every pair.

For a matching, the queries come first and the other rows start at a tile's border. The class of a
query is its key alone, that of a key is its query, and that of a negative is empty.
"""

import triton
import triton.language as tl

ROW_UNIT = tl.constexpr(2.0**14)
#: Weights are stored in float16 too, with the largest near 2^WEIGHT_BITS.
WEIGHT_BITS = tl.constexpr(14)
#: The low part of a split weight is stored times this, or it would underflow.
LOW_UNIT = tl.constexpr(2.0**11)
#: Stands for a logit of -inf where that would give NaN.
LOWEST = tl.constexpr(-(2.0**126))
#: The columns that follow `depth` in split rows. It keeps the rows aligned.
EXTRA_COLUMNS = tl.constexpr(16)

# The rows of `places`, which is int32. A count of finished programs follows them.
SOURCE = tl.constexpr(0)  # the row's number in the input; -1 for padding
FIRST = tl.constexpr(1)  # the first row of its class
END = tl.constexpr(2)  # the row after the last of its class
LOCK = tl.constexpr(3)  # 1 while a program merges its sums into those of the block from this row
PLACE_ROWS = tl.constexpr(4)

# The rows of `notes`, which is float32.
SCALE = tl.constexpr(0)  # NaN for a row that is not finite
BIAS = tl.constexpr(1)  # what the row adds to the base-2 logit of each of its pairs
INVERSE_LENGTH = tl.constexpr(2)  # of the row as it came; 0 for a zero row
SHARE = tl.constexpr(3)  # for a contrast: the sum of its exponentials, and then the inverse
POSITIVES = tl.constexpr(4)  # for a contrast: the sum of its logits within its class
FACTOR = tl.constexpr(5)  # of the row's weighted sum in its gradient
PEAK = tl.constexpr(6)  # for a sharp contrast: its largest logit, to which SHARE is relative
TILT = tl.constexpr(7)  # for a sharp contrast: the sum of its exponentials times their logits
NOTE_ROWS = tl.constexpr(8)
# These follow them.
PAIR_FACTOR = tl.constexpr(0)  # of the pairs' gradient; NaN if a row is not finite
PULL_FACTOR = tl.constexpr(1)  # of the variances' gradient
WEIGHT_SUM = tl.constexpr(2)  # over the rows
TEMPERATURE_SLOPE = tl.constexpr(3)  # of the value
CENTRE = tl.constexpr(16)  # [depth]


@triton.jit
def row_of(array: tl.tensor, row: tl.constexpr, padded: tl.tensor) -> tl.tensor:
    return array + padded.to(tl.int64) * row


@triton.jit
def gain_at(gain: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Divided by a temperature on the device, if there is one. A wrong one can only give NaN."""
    if temperature is not None:
        divisor = tl.load(temperature).to(tl.float32)
        gain = tl.where(divisor > 0, tl.div_rn(gain, divisor), float("nan"))
    return gain


@triton.jit
def is_kept(notes: tl.tensor, padded: tl.tensor, i: tl.tensor) -> tl.tensor:
    return tl.load(row_of(notes, BIAS, padded) + i) != float("-inf")


@triton.jit
def class_of(places: tl.tensor, padded: tl.tensor, i: tl.tensor) -> tl.tuple:
    """Where the class of each row begins and ends."""
    first = tl.load(row_of(places, FIRST, padded) + i)
    return first, tl.load(row_of(places, END, padded) + i)


@triton.jit
def partners(first: tl.tensor, end: tl.tensor, i: tl.tensor) -> tl.tensor:
    """How many other rows are in the class of each."""
    return end - first - ((first <= i) & (i < end)).to(tl.int32)


@triton.jit
def log_size(first: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.log2(tl.maximum(end - first, 1).to(tl.float32))


@triton.jit
def centred_rows(
    packed: tl.tensor,
    notes: tl.tensor,
    padded: tl.tensor,
    stride: tl.tensor,
    i: tl.tensor,
    k: tl.tensor,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    """Columns k of the unit rows i, less the centre, in float32."""
    at = packed + i.to(tl.int64)[:, None] * stride + k[None, :]
    entries = tl.load(at).to(tl.float32)
    if SPLIT:
        entries += tl.load(at + padded.to(tl.int64) * stride).to(tl.float32)
    return entries * (tl.load(row_of(notes, SCALE, padded) + i) * (1 / ROW_UNIT))[:, None]


@triton.jit
def is_last_to_finish(places: tl.tensor, padded: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in one program, which then sees all that the others stored. This saves a launch."""
    tl.debug_barrier()
    finished = tl.atomic_add(row_of(places, PLACE_ROWS, padded), 1, sem="acq_rel")
    return finished == programs - 1
