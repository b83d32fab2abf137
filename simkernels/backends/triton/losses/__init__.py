"""Whole losses on unit rows, with the labels on the device: no wait, and about four launches.

`pack` sorts and packs the rows, a walk sums over their pairs, `finish` gives the value, and the
backward pass is `unpack`. `layout` says what they hand to each other.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from simkernels.backends import reference
from simkernels.backends.contract import (
    Contrast,
    LogMean,
    Matching,
    Recipe,
    Reduction,
    Volume,
    WholeLoss,
)
from simkernels.backends.precision import for_full_products
from simkernels.backends.triton import device
from simkernels.backends.triton.cholesky import largest_in_registers
from simkernels.backends.triton.device import ceil_div
from simkernels.backends.triton.losses import volume
from simkernels.backends.triton.losses.logits import MAX_BOUNDS
from simkernels.backends.triton.losses.rows import BLOCK, PackedRows
from simkernels.backends.triton.losses.walks import Walks

_LOG2_E = math.log2(math.e)
# Base-2 logits span twice the gain. Up to this one their exponentials fit float32 with no running
# maximum, which only a contrast can keep. A volume's condition number is at most 1 + its gain, so
# up to the same it needs no check of its pivots.
MAX_GAIN = 100
# Up to this gain float16 holds every weight. Above it, a walk first finds the largest.
MAX_GAIN_WITHOUT_PEAK = 10
# Offsets within one tile are 32-bit.
MAX_SIDE = 2**23
# The general path refuses a larger matrix, and says why.
MAX_VOLUME_SIDE = 16_384


def _gain(recipe: Recipe) -> float:
    """What a cosine is multiplied by, in a base-2 logit or in a Gram matrix."""
    if isinstance(recipe, LogMean):
        return _LOG2_E * 2 * recipe.decay
    return recipe.gain if isinstance(recipe, Volume) else _LOG2_E * recipe.gain


def whole_loss(z: Tensor, recipe: Recipe) -> WholeLoss | None:
    width = z.shape[-1]
    count = z.numel() // width
    is_served = (
        z.dtype != torch.float64
        and 0 < count < MAX_SIDE
        and width < MAX_SIDE
        and (_gain(recipe) <= MAX_GAIN or isinstance(recipe, Contrast | Matching))
        and not (isinstance(recipe, Volume) and min(count, width) > MAX_VOLUME_SIDE)
        and device.describe(z.device).capability >= 80
    )
    return partial(_forward, recipe) if is_served else None


def _forward(
    recipe: Recipe,
    labels: Tensor | None,
    grad_dtype: torch.dtype,
    wants_grad: bool,
    z: Tensor,
    temperature: Tensor | None = None,
) -> tuple[Tensor, Callable[..., tuple[Tensor, ...]], tuple[Tensor | None, ...]]:
    pairs = recipe.pairs if isinstance(recipe, Matching) else 0
    rows = PackedRows(z, wants_grad, pairs, temperature)
    if isinstance(recipe, LogMean):
        _log_mean(rows, labels, recipe)
    elif isinstance(recipe, Volume):
        _volume(rows, labels, recipe)
    else:
        one_way = isinstance(recipe, Matching) and not recipe.mirrored
        _contrast(rows, labels, _gain(recipe), rows.plan.border if one_way else rows.plan.padded)
    return rows.value, *rows.pullback(grad_dtype)


def _contrast(rows: PackedRows, labels: Tensor | None, gain: float, anchor_end: int) -> None:
    # A zero row is at a distance of 1 from a unit row, but its cosine is 0 and not 1/2.
    rows.pack(labels, gain, zero_row_square=1.0)
    is_sharp = gain > MAX_GAIN or rows.temperature is not None
    # Neither the sum of a row's exponentials nor its inverse may overflow.
    Walks(rows, gain, None if is_sharp else max(0.0, 2 * gain - 110), anchor_end).contrast()


def _log_mean(rows: PackedRows, labels: Tensor | None, recipe: LogMean) -> None:
    is_sum, walks = recipe.reduction == Reduction.SUM, Walks(rows, _gain(recipe))
    bounds = rows.notes.new_empty(rows.plan.padded // BLOCK)
    # A maximum is found before its class is weighed, since a weight would round the candidates.
    size_bias = recipe.row_power if is_sum else 0.0
    rows.pack(labels, walks.gain, bounds, size_bias, recipe.row_power + recipe.column_power)
    if walks.gain > MAX_GAIN_WITHOUT_PEAK:
        bounds = walks.peaks()
    if bounds.shape[0] > MAX_BOUNDS.value:
        bounds = bounds.amax(0, keepdim=True)
    sums = walks.cut(bounds) if is_sum else walks.nearest(recipe, bounds)
    # A sum has each pair twice, and the walk has given a row only the pairs that it leads.
    slope = recipe.weight * 2 * recipe.decay * (1 + is_sum)
    rows.finish_classes(recipe, slope, recipe.column_power + is_sum, bounds, sums)


def _volume(rows: PackedRows, labels: Tensor | None, recipe: Volume) -> None:
    rows.pack(labels)
    rows.finish_classes(recipe, slope=2 * recipe.weight)
    plan, count, width = rows.plan, rows.count, rows.width
    side = min(count, width)
    weighted, gram = rows.notes.new_empty(count, width), rows.notes.new_empty(side, side)
    volume.weigh_rows.launch(
        ceil_div(count, BLOCK),
        gram,
        **rows.arrays,
        out=weighted,
        gram=gram,
        count=count,
        width=width,
        side=side,
        gain=recipe.gain,
        row_power=recipe.row_power,
        ROWS=BLOCK,
        CHUNK=plan.chunk,
    )
    weighted = for_full_products(weighted)
    gram += weighted.T @ weighted if side == width else weighted @ weighted.T
    largest = largest_in_registers(gram)
    if side <= largest:
        volume.invert_gram.launch(
            1,
            gram,
            gram=gram,
            places=rows.places,
            value=rows.value,
            padded=plan.padded,
            weight=recipe.weight,
            TILE=largest if 2 * side > largest else largest // 2,
            num_warps=8,
        )
    else:
        stack = gram[None]
        logdets = reference.cholesky_logdet(stack, 0.0, None if rows.grad is None else stack)
        rows.value.add_(logdets[0], alpha=recipe.weight)
    if rows.grad is not None:
        inverse = for_full_products(gram)
        rows.grad[:count, :width] = weighted @ inverse if side == width else inverse @ weighted
