"""The host's plan for a walk over pairs: a program owns a block of rows and streams the columns."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from simkernels.backends.triton import device
from simkernels.backends.triton.centre import Side, centre
from simkernels.backends.triton.device import Tiles, ceil_div
from simkernels.backends.triton.launch import Kernel
from simkernels.backends.triton.phi import phi_arguments
from simkernels.batch import Groups
from simkernels.similarity import Kind, Phi


class Walk(NamedTuple):
    rows: range
    columns: range
    splits: int  # the programs that share one block of rows
    programs: int


@dataclass(slots=True)
class Pairs:
    """phi between the rows of x and those of y, ready for the kernels."""

    x: Side
    y: Side
    phi: Phi
    precision: str
    tiles: Tiles

    @classmethod
    def of(cls, x: Tensor, y: Tensor | None, phi: Phi, allow_tf32: bool = True) -> "Pairs":
        precision = device.precision_for(x, allow_tf32)
        tiles = device.tiles_for(precision)
        anchors = None if phi.kind == Kind.DOT else x if y is None else y
        first = centre(x, anchors, tiles.chunk, precision)
        second = first if y is None else centre(y, anchors, tiles.chunk, precision)
        return cls(first, second, phi, precision, tiles)

    def flipped(self) -> "Pairs":
        return replace(self, x=self.y, y=self.x)

    def walk(
        self, rows: range | None = None, columns: range | None = None, within: Groups | None = None
    ) -> Walk:
        """Over all pairs by default. With `within`, the kernel will visit only those in a class."""
        rows = range(self.x.rows.shape[0]) if rows is None else rows
        columns = range(self.y.rows.shape[0]) if columns is None else columns
        reach = len(columns)
        if within is not None:
            reach = min(reach, self.tiles.rows + int(within.counts.max()))
        blocks, steps = ceil_div(len(rows), self.tiles.rows), ceil_div(reach, self.tiles.columns)
        splits = device.split_count(blocks, steps, device.describe(self.x.rows.device).processors)
        return Walk(rows, columns, splits, blocks * splits if steps else 0)

    def run(self, kernel: Kernel, walk: Walk, /, **arguments: Any) -> None:
        rows, tiles = self.x.rows, self.tiles
        arguments.setdefault("COLUMNS", tiles.columns)
        kernel.launch(
            walk.programs,
            rows,
            sides=(*self.x, *self.y),
            width=rows.shape[1],
            stride=self.x.centred.shape[1],
            square=int(self.x is self.y),
            **phi_arguments(self.phi, rows.dtype),
            row_begin=walk.rows.start,
            row_end=walk.rows.stop,
            column_begin=walk.columns.start,
            column_end=walk.columns.stop,
            splits=walk.splits,
            ROWS=tiles.rows,
            DEPTH=tiles.depth,
            PRECISION=self.precision,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **arguments,
        )


def class_layout(groups: Groups) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each row's class, [n], and each class's first row, [K + 1]."""
    classes = np.arange(len(groups), dtype=np.int32).repeat(groups.counts)
    return classes, groups.offsets.astype(np.int32)


def shared_classes(*sides: Groups) -> list[NDArray[np.int32]]:
    """Each row's class on each side, numbered so that equal labels have equal numbers."""
    labels = np.unique(np.concatenate([side.labels for side in sides]))
    return [labels.searchsorted(side.labels).astype(np.int32).repeat(side.counts) for side in sides]
