"""Tables of rows by classes, summed over the rows of each class."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from simkernels.backends import backend_for
from simkernels.backends.closed_forms import sum_by_class
from simkernels.backends.contract import Reduction
from simkernels.backends.panels import panels, piece_entries
from simkernels.batch import Batch, Groups, upload
from simkernels.ops.autograd import differentiable
from simkernels.ops.reductions import class_table, panel_sums
from simkernels.similarity import Phi


def reduce_blocks(batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
    """[K, K]: entry (a, c) sums, over the rows of class a, their reduction over class c."""
    return differentiable(partial(blocks_step, batch.groups, phi, reduction), batch.rows)


def blocks_step(
    groups: Groups, phi: Phi, reduction: Reduction, wants_grad: bool, rows: Tensor
) -> Any:
    size = rows.shape[0]
    # With classes of a few rows, the whole table is little larger than the result.
    if size <= 4 * len(groups) or size * len(groups) <= piece_entries(rows):
        table, pullback, saved = class_table(groups, phi, reduction, wants_grad, rows)
        transposed = backend_for(rows).transposed
        blocks, spread, _ = sum_rows_step(groups, wants_grad, transposed(table))
        return (
            blocks,
            lambda upstream, *saved: pullback(transposed(*spread(upstream)), *saved),
            saved,
        )

    summarise = partial(sum_panel_by_class, groups)
    pieces = list(panels(range(size), len(groups), rows))
    return panel_sums(groups, phi, reduction, summarise, pieces, wants_grad, rows)


def sum_panel_by_class(groups: Groups, table: Tensor, panel: range) -> Tensor:
    """[K, R] -> [K, K]"""
    within = np.diff(groups.offsets.clip(panel.start, panel.stop))
    return sum_by_class(table.T.contiguous(), Groups.of_sizes(within))


def sum_rows_step(groups: Groups, wants_grad: bool, rows: Tensor) -> Any:
    def pullback(upstream: Tensor) -> tuple[Tensor]:
        return (upstream.index_select(0, upload(groups.classes(), upstream)),)

    return sum_by_class(rows, groups), pullback, ()
