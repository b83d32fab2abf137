"""Whole losses on unit rows, with the labels on the device: no wait, and about four launches.

`pack` sorts and packs the rows, a walk sums over their pairs, `finish` gives the value, and the
backward pass is `unpack`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from simkernels.backends.contract import Contrast, LogMean, Recipe, Reduction, WholeLoss
from simkernels.backends.triton import device
from simkernels.backends.triton.device import ceil_div
from simkernels.backends.triton.losses import layout, pairs, plan
from simkernels.backends.triton.losses.finish import TALLIES, finish_log_mean
from simkernels.backends.triton.losses.logits import MAX_BOUNDS
from simkernels.backends.triton.losses.nearest import walk_nearest
from simkernels.backends.triton.losses.pack import pack
from simkernels.backends.triton.losses.plan import Launch, Plan, plan_for, spans
from simkernels.backends.triton.losses.unpack import unpack

_LOG2_E = math.log2(math.e)
# Base-2 logits span twice the gain. Up to this one their exponentials fit float32 with no running
# maximum, and a cosine's rounding stays within the promised accuracy.
MAX_GAIN = 100
# Up to this gain float16 holds every weight. Above it, a walk first finds the largest.
MAX_GAIN_WITHOUT_PEAK = 10
# Ranking by counting is quadratic, but up to here it is quicker than a sort's many launches.
MAX_SAMPLES_TO_COUNT = 8192
# Offsets within one tile are 32-bit.
MAX_SIDE = 2**23
_BLOCK = 16  # the rows of one program of `pack` and `unpack`


def _gain(recipe: Recipe) -> float:
    """What a cosine is multiplied by in a base-2 logit."""
    return _LOG2_E * (recipe.gain if isinstance(recipe, Contrast) else 2 * recipe.decay)


def whole_loss(z: Tensor, recipe: Recipe) -> WholeLoss | None:
    is_served = (
        z.dtype != torch.float64
        and 0 < z.numel() // z.shape[-1] < MAX_SIDE
        and z.shape[-1] < MAX_SIDE
        and _gain(recipe) <= MAX_GAIN
        and device.describe(z.device).capability >= 80
        # With this set, torch refuses a float32 product of float16 matrices.
        and not torch.backends.cuda.matmul.allow_fp16_accumulation
    )
    return partial(_forward, recipe) if is_served else None


def _forward(
    recipe: Recipe, labels: Tensor | None, grad_dtype: torch.dtype, wants_grad: bool, z: Tensor
) -> tuple[Tensor, Callable[..., tuple[Tensor]], tuple[Tensor | None, ...]]:
    call = _Call(z, wants_grad, _gain(recipe))
    if isinstance(recipe, Contrast):
        call.contrast(labels)
        means, pull_power = None, 0.0
    else:
        means, pull_power = call.log_mean(labels, recipe), recipe.pull_power
    pullback = partial(_gradient, call.plan, z.shape, grad_dtype, pull_power)
    return call.value, pullback, (call.packed, call.places, call.notes, call.grad, means)


def _alignment(width: int) -> int:
    return 1 if width % 8 else 8


def _gradient(
    shapes: Plan,
    shape: torch.Size,
    dtype: torch.dtype,
    pull_power: float,
    upstream: Tensor,
    packed: Tensor,
    places: Tensor,
    notes: Tensor,
    grad: Tensor,
    means: Tensor | None,
) -> tuple[Tensor]:
    out, width = grad.new_empty(shape, dtype=dtype), shape[-1]
    count = out.numel() // width
    unpack.launch(
        ceil_div(count, _BLOCK),
        grad,
        packed=packed,
        places=places,
        notes=notes,
        grad=grad,
        means=means,
        upstream=upstream,
        out=out,
        count=count,
        width=width,
        padded=shapes.padded,
        stride=shapes.stride,
        pull_power=pull_power,
        SPLIT=shapes.split,
        ALIGNMENT=_alignment(width),
        ROWS=_BLOCK,
        CHUNK=shapes.chunk,
    )
    return (out,)


class _Call:
    """The arrays of one forward pass, and its launches."""

    def __init__(self, z: Tensor, wants_grad: bool, gain: float) -> None:
        self.z, self.gain, width = z.contiguous(), gain, z.shape[-1]
        # Float16 has the digits of TF32, so where that is allowed one part is enough.
        split = z.dtype == torch.float32 and not device.allows_tf32()
        self.plan = shapes = plan_for(z.numel() // width, width, split, z.device)
        padded, stride = shapes.padded, shapes.stride
        self.packed = z.new_empty(1 + split, padded, stride, dtype=torch.float16)
        self.places = z.new_empty(layout.PLACE_ROWS.value * padded + 1, dtype=torch.int32)
        note_count = layout.NOTE_ROWS.value * padded + layout.CENTRE.value + stride
        self.notes = z.new_empty(note_count, dtype=torch.float32)
        self.value = self.notes.new_empty(())
        self.grad = self.notes.new_empty(padded, stride) if wants_grad else None
        self.arrays = {"packed": self.packed, "places": self.places, "notes": self.notes}
        # Programs that share a row add to it in any order.
        self.most_splits = 1 if torch.are_deterministic_algorithms_enabled() else 2**30

    def contrast(self, labels: Tensor | None) -> None:
        # A zero row is at a distance of 1 from a unit row, but its cosine is 0 and not 1/2.
        self._pack(labels, None, zero_row_bias=-0.5 * self.gain)
        shapes, shift = self.plan, max(0.0, 2 * self.gain - 110)
        tiles, everything = shapes.without_gradient, range(shapes.padded)
        mirror = not shapes.resident and self.most_splits > 1
        launch = shapes.walk(tiles, everything, shapes.padded, self.most_splits)
        self._walk(pairs.CONTRAST_SUMS, launch, everything, self.value, shift=shift, mirror=mirror)
        if self.grad is not None:
            self._weigh_pairs(pairs.CONTRAST, None, shift)

    def log_mean(self, labels: Tensor | None, recipe: LogMean) -> Tensor | None:
        """Returns the means of the classes, if there is a gradient to take."""
        shapes, is_sum = self.plan, recipe.reduction == Reduction.SUM
        bounds = self.notes.new_empty(shapes.padded // _BLOCK)
        size_bias = recipe.row_power if is_sum else 0.0
        self._pack(labels, bounds, size_bias, recipe.row_power + recipe.column_power)
        if self.gain > MAX_GAIN_WITHOUT_PEAK:
            everything = range(shapes.padded)
            launch = shapes.walk(shapes.without_gradient, everything, shapes.padded)
            bounds = self.notes.new_empty(launch.programs)
            self._walk(pairs.CUT_PEAK, launch, everything, bounds)
        if bounds.shape[0] > MAX_BOUNDS.value:
            bounds = bounds.amax(0, keepdim=True)
        sums = self._weigh_pairs(pairs.CUT, bounds) if is_sum else self._nearest(recipe, bounds)

        rows, chunks = shapes.chunk, shapes.depth // shapes.chunk
        programs = shapes.padded // rows * chunks
        means = None if self.grad is None else torch.empty_like(self.grad)
        finish_log_mean.launch(
            programs,
            self.notes,
            **self.arrays,
            bounds=bounds,
            sums=sums,
            tallies=self.notes.new_empty(TALLIES.value * programs, dtype=torch.float64),
            means=means,
            value=self.value,
            padded=shapes.padded,
            stride=shapes.stride,
            bound_count=bounds.shape[0],
            sum_count=sums.shape[0],
            chunks=chunks,
            weight=recipe.weight,
            # A sum has each pair twice, and the walk has given a row only the pairs that it leads.
            slope=recipe.weight * 2 * recipe.decay * (1 + is_sum),
            row_power=recipe.row_power + 1,
            column_power=recipe.column_power + is_sum,
            pull=recipe.pull,
            pull_power=recipe.pull_power,
            SPLIT=shapes.split,
            ROWS=rows,
            CHUNK=shapes.chunk,
            num_warps=8,
        )
        return means

    def _pack(
        self,
        labels: Tensor | None,
        bounds: Tensor | None,
        size_bias: float = 0.0,
        size_bound: float = 0.0,
        zero_row_bias: float = 0.0,
    ) -> None:
        z, shapes, order = self.z, self.plan, None
        if labels is not None and z.shape[0] > MAX_SAMPLES_TO_COUNT:
            labels, order = labels.view(-1).sort(stable=True)
        pack.launch(
            shapes.padded // _BLOCK,
            z,
            z=z,
            labels=labels,
            order=order,
            **self.arrays,
            bounds=bounds,
            grad=self.grad,
            samples=z.shape[0],
            views=z.shape[1] if z.dim() == 3 else 1,
            width=z.shape[-1],
            padded=shapes.padded,
            stride=shapes.stride,
            gain=self.gain,
            size_bias=size_bias,
            size_bound=size_bound,
            zero_row_bias=zero_row_bias,
            SPLIT=shapes.split,
            ALIGNMENT=_alignment(z.shape[-1]),
            ROWS=_BLOCK,
            CHUNK=2 * shapes.chunk,
            num_warps=8,
        )

    def _walk(
        self,
        task: Any,
        launch: Launch,
        columns: range,
        out: Tensor | None,
        *,
        out_begin: int = 0,
        bounds: Tensor | None = None,
        shift: float = 0.0,
        grad: Tensor | None = None,
        panel: Tensor | None = None,
        mirror: bool = False,
    ) -> None:
        pairs.walk_pairs.launch(
            launch.programs,
            self.notes,
            **self.arrays,
            **launch.arguments,
            bounds=bounds,
            out=out,
            grad=grad,
            panel=panel,
            bound_count=0 if bounds is None else bounds.shape[0],
            gain=self.gain,
            shift=shift,
            column_begin=columns.start,
            column_end=columns.stop,
            out_begin=out_begin,
            TASK=task.value,
            MIRROR=mirror,
        )

    def _weigh_pairs(self, task: Any, bounds: Tensor | None, shift: float = 0.0) -> Any:
        """Adds the weighted rows to `grad`. With `bounds`, returns parts of the weights' sum."""
        shapes, grad, everything = self.plan, self.grad, range(self.plan.padded)
        tiles = shapes.without_gradient if grad is None else shapes.with_gradient
        panel, most_splits = None, self.most_splits
        if grad is None or shapes.resident:
            blocks = [(everything, columns) for columns in spans(shapes.padded, plan.LONGEST_SUM)]
        else:
            # A panel's pairs with earlier rows were the mirror images of an earlier panel's.
            blocks = [(rows, everything[rows.start :]) for rows in shapes.panels(plan.PANEL_ROWS)]
            panel = self.packed.new_empty(1 + shapes.split, len(blocks[0][0]), shapes.padded)
            grad, most_splits = None, 2**30
        launches = [shapes.walk(tiles, rows, len(columns), most_splits) for rows, columns in blocks]
        sums = None if bounds is None else self._new_sums(launches)
        done = 0
        for (rows, columns), launch in zip(blocks, launches, strict=True):
            self._walk(
                task,
                launch,
                columns,
                sums,
                out_begin=done,
                bounds=bounds,
                shift=shift,
                grad=grad,
                panel=panel,
                mirror=panel is not None,
            )
            done += launch.programs
            if panel is not None:
                weights = _front(panel, len(rows), len(columns))
                self._add_weighted(weights, rows, columns)
                if len(columns) > len(rows):
                    self._add_weighted(weights[:, :, len(rows) :].mT, columns[len(rows) :], rows)
        return sums

    def _nearest(self, recipe: LogMean, bounds: Tensor) -> Tensor:
        shapes, everything = self.plan, range(self.plan.padded)
        panels = [everything] if self.grad is None else shapes.panels(shapes.padded)
        launches = [shapes.walk(shapes.nearest, rows, shapes.padded) for rows in panels]
        sums, done = self._new_sums(launches), 0
        for rows, launch in zip(panels, launches, strict=True):
            panel = None
            if self.grad is not None:
                panel = self.packed.new_empty(1 + shapes.split, len(rows), shapes.padded).zero_()
            walk_nearest.launch(
                launch.programs,
                self.notes,
                **self.arrays,
                **launch.arguments,
                bounds=bounds,
                out=sums,
                panel=panel,
                bound_count=bounds.shape[0],
                gain=self.gain,
                row_power=recipe.row_power,
                column_power=recipe.column_power,
                out_begin=done,
            )
            done += launch.programs
            if panel is not None:
                self._add_weighted(panel, rows, everything)
                self._add_weighted(panel.mT, everything, rows)
        return sums

    def _new_sums(self, launches: list[Launch]) -> Tensor:
        return self.notes.new_empty(sum([launch.programs for launch in launches]))

    def _add_weighted(self, weights: Tensor, rows: range, columns: range) -> None:
        """grad[rows] += weights @ packed[columns], for weights of [parts, rows, columns]."""
        assert self.grad is not None
        grad, split = self.grad[rows.start : rows.stop], self.plan.split
        for span in spans(len(columns), plan.LONGEST_SPLIT_SUM if split else plan.LONGEST_SUM):
            left = weights[:, :, span.start : span.stop]
            right = self.packed[:, columns.start + span.start : columns.start + span.stop]
            _add_product(grad, left[0], right[0])
            if split:
                _add_product(grad, left[0], right[1])
                _add_product(grad, left[1], right[0], 1 / layout.LOW_UNIT.value)


def _front(panel: Tensor, rows: int, columns: int) -> Tensor:
    return panel.as_strided((panel.shape[0], rows, columns), (rows * columns, columns, 1))


def _add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0) -> None:
    if total.is_cpu:  # in Triton's interpreter
        total.addmm_(left.float(), right.float(), alpha=alpha)
    else:
        torch.addmm(total, left, right, out_dtype=torch.float32, alpha=alpha, out=total)
