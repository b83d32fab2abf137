"""Cuts work into pieces whose memory stays in proportion to the input."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from simkernels.backends.closed_forms import add_up
from simkernels.backends.contract import Backend, PairWeights, Reduction
from simkernels.batch import Batch, Floats, Groups, Integers, Scalar, upload
from simkernels.similarity import Phi

# Below these sizes memory is no concern, and more pieces would only add calls.
CPU_ENTRIES, GPU_ENTRIES = 2**19, 2**25

#: weigh(table [K, R], panel) gives a new table of weights, which count as constants.
type Weigh = Callable[[Tensor, range], Tensor]


def piece_entries(rows: Tensor) -> int:
    """How large a piece of work may be: twice the size of `rows`."""
    return max(2 * rows.numel(), CPU_ENTRIES if rows.is_cpu else GPU_ENTRIES)


def panels(span: range, entries_per_row: int, rows: Tensor) -> Iterator[range]:
    """Even pieces of `span`, each with a table of at most `piece_entries`."""
    count = -(-len(span) // max(1, piece_entries(rows) // max(1, entries_per_row)))
    for piece in range(count):
        yield span[len(span) * piece // count : len(span) * (piece + 1) // count]


def size_buckets(groups: Groups, classes: Integers) -> Iterator[tuple[Integers, Integers]]:
    """Splits `classes` into buckets of like size, so that padding them wastes little.

    Gives each bucket's classes, [B], and their rows, [B, largest size], padded with -1.
    """
    levels = np.ceil(2 * np.log2(groups.counts[classes]))
    for level in np.unique(levels):
        bucket = classes[levels == level]
        places = np.arange(groups.counts[bucket].max())
        members = groups.offsets[bucket, None] + places
        yield bucket, np.where(places < groups.counts[bucket, None], members, -1)


def padded_rows(rows: Tensor, members: Integers) -> tuple[Tensor, Tensor]:
    """A flat index of a bucket's `members`, and their rows, [B, largest size, d], padded with 0."""
    index = upload(members.ravel().clip(0), rows)
    padded = rows.index_select(0, index).view(*members.shape, -1)
    return index, padded.mul_(upload(members >= 0, rows)[..., None])


def larger_rows(x: Batch, y: Batch) -> Tensor:
    """The rows by which to size the panels of two sides."""
    return x.rows if x.rows.shape[0] >= y.rows.shape[0] else y.rows


def total_by_panels(
    backend: Backend,
    x: Batch,
    y: Batch,
    phi: Phi,
    reduction: Reduction,
    weights: PairWeights | Weigh,
) -> Scalar:
    """`weighted_total`, for any reduction and any weights, from a backend's `class_reduce`."""
    weigh = fixed_weights(x, y, weights) if isinstance(weights, PairWeights) else weights

    def panel_total(panel: range) -> Scalar:
        table = backend.class_reduce(x, y, phi, reduction, panel)
        upstream = weigh(table.values, panel).contiguous()
        if x.grad is not None or y.grad is not None:
            backend.class_reduce_grad(x, y, phi, reduction, panel, table, upstream)
        total = upstream.mul_(table.values).sum()
        return total.item() if total.is_cpu else total

    pieces = panels(range(x.rows.shape[0]), len(y.groups), larger_rows(x, y))
    return add_up(map(panel_total, pieces))


def fixed_weights(x: Batch, y: Batch, weights: PairWeights) -> Weigh:
    same, between, factor, _ = weights
    if all(isinstance(part, float) for part in weights[:3]) and same == between * factor:
        return lambda table, _: torch.full_like(table, float(same))
    own, row, column = weights.arrays(x, y)
    places = x.groups.places_in(y.groups)
    # A class that y lacks writes the first class's usual weight over itself.
    own = np.where(places >= 0, own, row * column[:1].sum())
    own_class, own_weight, row_weight = (
        upload(part.repeat(x.groups.counts), x.rows) for part in (places.clip(0), own, row)
    )
    columns = upload(column, x.rows)

    def weigh(table: Tensor, panel: range) -> Tensor:
        here = slice(panel.start, panel.stop)
        table = torch.outer(columns, row_weight[here])
        if len(column):
            table.scatter_(0, own_class[None, here], own_weight[None, here])
        return table

    return weigh


def excess_by_panels(
    pairwise: Callable[[Tensor, Tensor, Phi], Tensor],
    x: Tensor,
    y: Tensor,
    phi: Phi,
    low: Floats,
    high: Floats,
    mirrored: bool = False,
) -> Floats:
    """`excess_sums`, from a backend's `pairwise`."""
    floors, caps, count = upload(low, x), upload(high, x), len(x)
    bases = floors.nan_to_num(neginf=0).double()
    sums = bases.new_zeros(count + len(y))
    for panel in panels(range(count, len(sums)), count, y):
        here = slice(panel.start, panel.stop)
        values = pairwise(x, y[panel.start - count : panel.stop - count], phi)
        if mirrored:
            sums[:count] += values.clamp(floors[here], caps[here]).sum(1, dtype=torch.float64)
        values.clamp_(floors[:count, None], caps[:count, None])
        sums[here] = values.sum(0, dtype=torch.float64) - bases[:count].sum()
    sums[:count] -= bases[count:].sum()
    return sums[0 if mirrored else count :].numpy(force=True)
