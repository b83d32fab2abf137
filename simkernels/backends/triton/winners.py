"""The gradient of a table of maxima as a scatter, which visits the winning pairs alone."""

import torch
import triton.language as tl
from torch import Tensor

from simkernels.backends.contract import Table
from simkernels.backends.triton.device import ceil_div, describe
from simkernels.backends.triton.launch import Kernel
from simkernels.backends.triton.phi import DOT, make_phi, phi_arguments, phi_slope
from simkernels.batch import Batch, Groups
from simkernels.similarity import Phi

_ROWS, _CHUNK = 16, 128
# Estimated from an H100's rates: a pair costs about this many times more in atomic additions than
# in the products of a dense walk.
MIN_MEAN_CLASS = 32


def are_few(groups: Groups) -> bool:
    """Whether to scatter. Otherwise a dense walk is quicker, or is needed for its fixed order."""
    few = groups.offsets[-1] >= MIN_MEAN_CLASS * len(groups)
    return bool(few) and not torch.are_deterministic_algorithms_enabled()


@Kernel
def _scatter_winners(
    rows: tl.tensor,  # [n, width]
    columns: tl.tensor,  # [m, width]
    values: tl.tensor,  # [K, R]
    winners: tl.tensor,  # [K, R]
    upstream: tl.tensor,  # [K, R]
    grad: tl.tensor,  # [n, width], or None
    column_grad: tl.tensor,  # [m, width], or None
    square: tl.int32,
    width: tl.int32,
    kind: tl.int32,
    gain: tl.float64,
    decay: tl.float64,
    panel_start: tl.int32,
    panel_size: tl.int32,
    class_count: tl.int32,
    splits: tl.int32,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    dtype: tl.constexpr = rows.dtype.element_ty
    phi = make_phi(kind, gain, decay, dtype)
    place = (tl.program_id(0) // splits).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    i, real = panel_start + place, place < panel_size
    for at in range(0, width, CHUNK):
        k = at + tl.arange(0, CHUNK)[None, :]
        inside = real & (k < width)
        x = tl.load(rows + i * width + k, inside, 0.0)
        pull = tl.full([ROWS, CHUNK], 0, dtype)
        for c in range(tl.program_id(0) % splits, class_count, splits):
            entry = tl.cast(c, tl.int64) * panel_size + place
            j = tl.load(winners + entry, real, 0).to(tl.int64)
            slope = phi_slope(phi, tl.load(values + entry, real, 0.0))
            weight = tl.load(upstream + entry, real, 0.0) * slope
            weight = tl.where(j == tl.where((kind == DOT) | (square == 0), -1, i), 0.0, weight)
            y = tl.load(columns + j * width + k, inside, 0.0)
            towards = weight * tl.where(kind == DOT, y, y - x)
            pull += towards
            if column_grad is not None:
                back, is_used = tl.where(kind == DOT, weight * x, -towards), inside & (weight != 0)
                tl.atomic_add(column_grad + j * width + k, back, is_used, sem="relaxed")
        if grad is not None:
            tl.atomic_add(grad + i * width + k, pull, inside, sem="relaxed")


def add_gradient(
    x: Batch, y: Batch, phi: Phi, panel: range, table: Table, upstream: Tensor
) -> None:
    rows, class_count = x.rows, len(y.groups)
    blocks = ceil_div(len(panel), _ROWS)
    # It waits on memory, so each processor needs many programs to choose from.
    splits = min(class_count, ceil_div(8 * describe(rows.device).processors, blocks))
    _scatter_winners.launch(
        blocks * splits,
        rows,
        rows=rows,
        columns=y.rows,
        values=table.values,
        winners=table.winners,
        upstream=upstream,
        grad=x.grad,
        column_grad=y.grad,
        square=int(x is y),
        width=rows.shape[1],
        **phi_arguments(phi, rows.dtype),
        panel_start=panel.start,
        panel_size=len(panel),
        class_count=class_count,
        splits=splits,
        ROWS=_ROWS,
        CHUNK=_CHUNK,
        num_warps=8,
    )
