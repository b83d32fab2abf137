"""phi, from a pair's raw value: the dot product for DOT, and otherwise the squared distance.

The kind is a run-time argument. Its branch costs little once for a tile, and one compilation then
serves every similarity.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from simkernels.backends.contract import Reduction
from simkernels.similarity import Kind, Phi

DOT = tl.constexpr(Kind.DOT.value)
DISTANCE = tl.constexpr(Kind.DISTANCE.value)
RBF = tl.constexpr(Kind.RBF.value)

SUM = tl.constexpr(Reduction.SUM.value)
MAX = tl.constexpr(Reduction.MAX.value)
LOGSUMEXP = tl.constexpr(Reduction.LOGSUMEXP.value)


def phi_arguments(phi: Phi, dtype: torch.dtype) -> dict[str, Any]:
    # An infinite decay would turn a distance of 0 into NaN.
    decay = min(float(phi.decay), torch.finfo(dtype).max / 4)
    return {"kind": int(phi.kind), "gain": float(phi.gain), "decay": decay}


@triton.jit
def make_phi(kind: tl.tensor, gain: tl.tensor, decay: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    return kind, tl.full([], gain, dtype), tl.full([], decay, dtype)


@triton.jit
def phi_value(phi: tl.tuple, raw: tl.tensor) -> tl.tensor:
    kind, gain, decay = phi
    if kind == RBF:
        raw = tl.exp(raw * -decay)
    elif kind == DISTANCE:
        raw = tl.sqrt(raw)
    return gain * raw


@triton.jit
def phi_slope(phi: tl.tuple, value: tl.tensor) -> tl.tensor:
    """The gradient of phi(x, y) in x is slope * y for DOT, and slope * (y - x) for the others."""
    kind, gain, decay = phi
    if kind == RBF:
        slope = 2 * decay * value
    elif kind == DISTANCE:
        slope = tl.where(value == 0, 0.0, -gain * (gain / value))
    else:
        slope = tl.broadcast_to(tl.where(kind == DOT, gain, -2 * gain), value.shape)
    return slope


@triton.jit
def share_of(logsumexp: tl.tensor, value: tl.tensor) -> tl.tensor:
    """A term's weight in the gradient of a logsumexp.

    A product and its mirror image may differ in their last bits. A term that is within that
    rounding of the whole has all the weight, or the error would grow with the size of the values.
    """
    roundings: tl.constexpr = 2.0 ** (2 - value.dtype.fp_mantissa_width)
    gap = value - logsumexp
    return tl.exp(tl.where(gap > -roundings * tl.abs(logsumexp), 0.0, gap))


@triton.jit
def add_exponentials(peak: tl.tensor, total: tl.tensor, terms: tl.tensor) -> tl.tuple:
    """One step of each row's logsumexp, which is peak + log(total). A term of -inf adds nothing."""
    higher = tl.maximum(peak, tl.max(terms, 1))
    base = tl.where(higher == float("-inf"), 0.0, higher)
    return higher, total * tl.exp(peak - base) + tl.sum(tl.exp(terms - base[:, None]), 1)
