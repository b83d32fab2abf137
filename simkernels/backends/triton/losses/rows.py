"""The arrays of one call, and the launches on them that visit no pairs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from simkernels.backends.contract import LogMean, Volume
from simkernels.backends.triton import device
from simkernels.backends.triton.losses import layout
from simkernels.backends.triton.losses.finish import TALLIES, finish_classes
from simkernels.backends.triton.losses.pack import pack
from simkernels.backends.triton.losses.plan import Plan, plan_for
from simkernels.backends.triton.losses.unpack import unpack

# Ranking by counting is quadratic, but up to here it is quicker than a sort's many launches.
MAX_SAMPLES_TO_COUNT = 8192
#: The rows of one program that treats each row alone.
BLOCK = 16

_PLACE_ROWS, _NOTE_ROWS = layout.PLACE_ROWS.value, layout.NOTE_ROWS.value


class PackedRows:
    def __init__(self, z: Tensor, wants_grad: bool, pairs: int, temperature: Tensor | None) -> None:
        self.z, self.width, self.pairs = z.contiguous(), z.shape[-1], pairs
        self.temperature = temperature
        self.count = z.numel() // self.width
        # Float16 has the digits of TF32, so where that is allowed one part is enough.
        split = z.dtype == torch.float32 and not device.allows_tf32()
        self.plan = plan_for(self.count, pairs, self.width, split, z.device)
        padded, stride = self.plan.padded, self.plan.stride
        self.packed = z.new_empty(1 + split, padded, stride, dtype=torch.float16)
        self.places = z.new_empty(_PLACE_ROWS * padded + 1, dtype=torch.int32)
        note_count = _NOTE_ROWS * padded + layout.CENTRE.value + stride
        self.notes = z.new_empty(note_count, dtype=torch.float32)
        self.value = self.notes.new_empty(())
        self.grad = self.notes.new_empty(padded, stride) if wants_grad else None
        self.means: Tensor | None = None
        self.row_power = 0.0
        #: The arguments that every kernel takes.
        self.arrays = _arrays(self.plan, self.packed, self.places, self.notes)

    def pack(
        self,
        labels: Tensor | None,
        gain: float = 0.0,
        bounds: Tensor | None = None,
        size_bias: float = 0.0,
        size_bound: float = 0.0,
        zero_row_square: float = 0.0,
    ) -> None:
        z, order = self.z, None
        if labels is not None and z.shape[0] > MAX_SAMPLES_TO_COUNT:
            labels, order = labels.view(-1).sort(stable=True)
        pack.launch(
            self.plan.padded // BLOCK,
            z,
            **self.arrays,
            z=z,
            labels=labels,
            order=order,
            bounds=bounds,
            grad=self.grad,
            temperature=self.temperature,
            samples=z.shape[0],
            views=self.count // z.shape[0],
            pairs=self.pairs,
            border=self.plan.border,
            width=self.width,
            gain=gain,
            size_bias=size_bias,
            size_bound=size_bound,
            zero_row_square=zero_row_square,
            ALIGNMENT=_alignment(self.width),
            ROWS=BLOCK,
            CHUNK=2 * self.plan.chunk,
            maxnreg=128,  # or the assembler spills a few, to fit one more program
            num_warps=8,
        )

    def finish_classes(
        self,
        recipe: LogMean | Volume,
        slope: float,
        column_power: float = 0.0,
        bounds: Tensor | None = None,
        sums: Tensor | None = None,
    ) -> None:
        chunk, self.row_power = self.plan.chunk, recipe.row_power
        chunks = self.plan.depth // chunk
        programs = self.plan.padded // self.plan.class_rows * chunks
        self.means = None if self.grad is None else torch.empty_like(self.grad)
        finish_classes.launch(
            programs,
            self.notes,
            **self.arrays,
            bounds=bounds,
            sums=sums,
            tallies=self.notes.new_empty(TALLIES.value * programs, dtype=torch.float64),
            means=self.means,
            value=self.value,
            bound_count=0 if bounds is None else bounds.shape[0],
            sum_count=0 if sums is None else sums.shape[0],
            chunks=chunks,
            weight=recipe.weight,
            slope=slope,
            row_power=recipe.row_power,
            column_power=column_power,
            pull=recipe.pull,
            size_limit=recipe.size_limit if isinstance(recipe, LogMean) else float("inf"),
            ROWS=self.plan.class_rows,
            CHUNK=chunk,
            num_warps=8,
        )

    def pullback(
        self, dtype: torch.dtype
    ) -> tuple[Callable[..., tuple[Tensor, ...]], tuple[Tensor | None, ...]]:
        """It holds no tensor itself, so that autograd can free or recompute those that it saves."""
        saved = self.packed, self.places, self.notes, self.grad, self.means, self.temperature
        return partial(_unpack, self.plan, self.z.shape, dtype, self.row_power), saved


def _arrays(plan: Plan, packed: Tensor, places: Tensor, notes: Tensor) -> dict[str, Any]:
    return {
        "packed": packed,
        "places": places,
        "notes": notes,
        "padded": plan.padded,
        "stride": plan.stride,
        "SPLIT": plan.split,
    }


def _alignment(width: int) -> int:
    return 1 if width % 8 else 8


def _unpack(
    plan: Plan,
    shape: torch.Size,
    dtype: torch.dtype,
    row_power: float,
    upstream: Tensor,
    packed: Tensor,
    places: Tensor,
    notes: Tensor,
    grad: Tensor,
    means: Tensor | None,
    temperature: Tensor | None,
) -> tuple[Tensor, ...]:
    out, width = grad.new_empty(shape, dtype=dtype), shape[-1]
    slope = None if temperature is None else torch.empty_like(temperature)
    unpack.launch(
        plan.padded // BLOCK,
        grad,
        **_arrays(plan, packed, places, notes),
        grad=grad,
        means=means,
        upstream=upstream,
        out=out,
        slope=slope,
        width=width,
        row_power=row_power,
        ALIGNMENT=_alignment(width),
        ROWS=BLOCK,
        CHUNK=plan.chunk,
    )
    return (out,) if slope is None else (out, slope)
