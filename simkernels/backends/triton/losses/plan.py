"""The tiles and launches that suit a batch's shape. The labels play no part in them."""

import functools
from typing import Any, NamedTuple

import torch

from simkernels.backends.triton import device
from simkernels.backends.triton.device import ceil_div
from simkernels.backends.triton.losses import layout

# A panel has this many weights, or as many bytes as twice the rows in float32 if that is more.
PANEL_ENTRIES = 2**26
# Shorter panels would save more of a symmetric walk, but take longer to launch than to run.
PANEL_ROWS = 4096
# Tensor cores round their running sums towards zero, so none is left to run over more terms.
LONGEST_SUM = 2**15


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    at_once: int  # the programs that fit on one processor
    registers: int | None = None  # the most that a thread may take

    def arguments(self) -> dict[str, Any]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.registers,
        }


class Launch(NamedTuple):
    programs: int
    arguments: dict[str, Any]


class Plan(NamedTuple):
    padded: int
    border: int  # where the keys of a matching start, or 0
    depth: int  # the width, padded
    stride: int
    split: bool
    resident: bool  # whether a program can hold a block of rows and their gradient
    chunk: int  # the columns that a kernel which visits no pairs takes at a time
    class_rows: int  # the rows that one program of `finish_classes` takes
    without_gradient: Tiles
    with_gradient: Tiles
    nearest: Tiles
    product: Tiles
    processors: int

    def splits(self, tiles: Tiles, blocks: int, columns: int, may_share: bool) -> int:
        """How many programs share the columns of each block, so that they fill the GPU."""
        slots = self.processors * tiles.at_once
        # A step of a wide walk is a whole loop over the width, and it writes no gradient.
        overhead = 8 if self.resident or tiles is self.product else 1
        steps = columns // tiles.columns
        return device.split_count(blocks, steps, slots, overhead) if may_share else 1

    def walk(self, tiles: Tiles, rows: range, columns: int, may_share: bool = True) -> Launch:
        blocks = len(rows) // tiles.rows
        splits = self.splits(tiles, blocks, columns, may_share)
        arguments = tiles.arguments()
        arguments.update(
            row_begin=rows.start, row_end=rows.stop, splits=splits, RESIDENT=self.resident
        )
        return Launch(blocks * splits, arguments)

    def walk_pairs(
        self, tiles: Tiles, rows: range, columns: range, may_share: bool, turn: bool
    ) -> Launch:
        programs, arguments = self.walk(tiles, rows, len(columns), may_share)
        turned_blocks = len(columns) // tiles.rows * turn
        splits = self.splits(tiles, turned_blocks, len(rows), may_share and turn)
        arguments.update(
            column_begin=columns.start, column_end=columns.stop, turn=programs, turned_splits=splits
        )
        return Launch(programs + turned_blocks * splits, arguments)

    def panels(self, most_rows: int) -> list[range]:
        unit = max(
            self.with_gradient.rows,
            self.with_gradient.columns,
            self.nearest.rows,
            self.product.rows,
        )
        entries = max(PANEL_ENTRIES, 4 * self.padded * self.depth) // (1 + self.split)
        height = max(unit, min(most_rows, entries // self.padded) // unit * unit)
        return spans(range(self.border or self.padded), height)


def spans(whole: range, step: int) -> list[range]:
    return [whole[start : start + step] for start in range(0, len(whole), step)]


def tiles_for(depth: int, split: bool, capability: int) -> tuple[Tiles, Tiles, Tiles, Tiles]:
    """For a walk without a gradient, one with it, a search for nearest rows, and a product."""
    chunk, is_hopper = 64 if depth % 128 else 128, capability // 10 == 9
    product = Tiles(128, 64, chunk, 4, 3, 2) if is_hopper else Tiles(128, 64, chunk, 8, 3, 1)
    product = Tiles(128, 32, chunk, 8, 3, 1) if split else product
    # Hopper multiplies from shared memory. Others need registers for the operands too.
    widest = (64 if split else 128) * (1 + is_hopper)
    if depth > widest:
        wide = Tiles(128, 64, 32, 8, 3, 2) if split else Tiles(128, 64, 64, 4, 3, 2)
        return wide, wide, Tiles(64, 64, 32 if split else 64, 4, 3, 3), product
    tiles = Tiles(64, 64, depth, 4, 2, 2)
    is_full = depth == widest and (is_hopper or split)
    return tiles, tiles._replace(columns=32, stages=3) if is_full else tiles, tiles, product


@functools.lru_cache(maxsize=256)
def plan_for(count: int, pairs: int, width: int, split: bool, where: torch.device) -> Plan:
    facts = device.describe(where)
    if device.INTERPRETED:
        # So small that a batch of a few dozen narrow rows crosses several in each direction.
        unit, chunk, depth = 32, 16, 16 * ceil_div(width, 16)
        tiles = (Tiles(32, 16, 16, 1, 1, 1),) * 4
    else:
        unit, chunk, depth = 128, 64, 64 * ceil_div(width, 64)
        if depth == 192 and not split:
            depth = 256  # a resident block's width is a power of two
        tiles = tiles_for(depth, split, facts.capability)
    stride = depth + layout.EXTRA_COLUMNS.value * split
    border, resident = unit * ceil_div(pairs, unit), tiles[0].depth == depth
    padded = border + unit * ceil_div(count - pairs, unit)
    sizes = chunk, chunk if facts.capability // 10 == 9 else chunk // 2
    return Plan(padded, border, depth, stride, split, resident, *sizes, *tiles, facts.processors)
