"""The launches that visit pairs of rows, and the products of their panels of weights."""

import itertools
from typing import Any

import torch
from torch import Tensor

from simkernels.backends.contract import LogMean
from simkernels.backends.triton.losses import pairs
from simkernels.backends.triton.losses import plan as plans
from simkernels.backends.triton.losses.nearest import walk_nearest
from simkernels.backends.triton.losses.plan import Tiles, spans
from simkernels.backends.triton.losses.product import add_panel
from simkernels.backends.triton.losses.rows import PackedRows

#: The rows and the columns of one launch.
type Block = tuple[range, range]


class Walks:
    def __init__(
        self, rows: PackedRows, gain: float, shift: float | None = 0.0, anchor_end: int = 0
    ) -> None:
        """`shift` is added to a contrast's logits. None stands for minus each row's largest."""
        self.rows, self.plan, self.gain = rows, rows.plan, gain
        self.shift, self.is_sharp, self.anchor_end = shift or 0.0, shift is None, anchor_end
        self.everything = everything = range(rows.plan.padded)
        # Programs that share a row add to it in any order.
        self.may_share = not torch.are_deterministic_algorithms_enabled()
        #: It holds every pair in both directions, except in a matching, where it has one of them.
        self.block: Block = everything[: rows.plan.border or None], everything[rows.plan.border :]

    def contrast(self) -> None:
        """Gives the rows their value, and their weighted sums if they have a gradient."""
        plan, both_ways = self.plan, self.anchor_end == self.plan.padded
        # Summing a tile's columns too costs less than a product only if that is a wide one.
        mirror = both_ways and self.may_share and not (plan.resident or self.is_sharp)
        self._walk(
            pairs.CONTRAST_SUMS,
            [self.block],
            plan.without_gradient,
            self.may_share,
            self.rows.value,
            mirror=mirror,
            turn=both_ways and not mirror,
        )
        if self.rows.grad is not None:
            self._weigh_pairs(pairs.CONTRAST, self.rows.value)

    def peaks(self) -> Tensor:
        """Each program's largest logit between two classes."""
        return self._walk(pairs.CUT_PEAK, [self.block], self.plan.without_gradient)

    def cut(self, bounds: Tensor) -> Tensor:
        """Each program's sum of the weights between classes."""
        return self._weigh_pairs(pairs.CUT, None, bounds)

    def nearest(self, recipe: LogMean, bounds: Tensor) -> Tensor:
        """Each program's sum of the weights of the nearest rows in other classes."""
        everything, wants_grad = self.everything, self.rows.grad is not None
        panels = self.plan.panels(len(everything)) if wants_grad else [everything]
        launches = [self.plan.walk(self.plan.nearest, rows, len(everything)) for rows in panels]
        sums, done = self.rows.notes.new_empty(sum(launch.programs for launch in launches)), 0
        panel = self._new_panel(panels[0]) if wants_grad else None
        for rows, launch in zip(panels, launches, strict=True):
            if panel is not None:
                panel.zero_()
            walk_nearest.launch(
                launch.programs,
                sums,
                **self.rows.arrays,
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
                self._add_panel(panel, (rows, everything), rows, is_turned=False)
                self._add_panel(panel, (rows, everything), everything, is_turned=True)
        return sums

    def _weigh_pairs(self, task: Any, out: Tensor | None, bounds: Tensor | None = None) -> Tensor:
        """A walk that adds to the rows' weighted sums, if they have a gradient."""
        grad, plan = self.rows.grad, self.plan
        if grad is None:
            return self._walk(task, [self.block], plan.without_gradient, True, out, bounds)
        if plan.resident:
            down, across = (spans(side, plans.LONGEST_SUM) for side in self.block)
            blocks = list(itertools.product(down if plan.border else self.block[:1], across))
            tiles = plan.with_gradient
            return self._walk(task, blocks, tiles, self.may_share, out, bounds, grad, turn=True)
        # A panel's pairs with earlier rows were the mirror images of an earlier panel's.
        panels = plan.panels(plans.PANEL_ROWS)
        blocks = [(rows, self.everything[plan.border or rows.start :]) for rows in panels]
        panel = self._new_panel(panels[0])
        # Two exponentials to a pair need more registers than four warps have.
        tiles = plan.with_gradient._replace(warps=8) if self.is_sharp else plan.with_gradient
        return self._walk(task, blocks, tiles, True, out, bounds, None, panel, True)

    def _walk(
        self,
        task: Any,
        blocks: list[Block],
        tiles: Tiles,
        may_share: bool = True,
        out: Tensor | None = None,
        bounds: Tensor | None = None,
        grad: Tensor | None = None,
        panel: Tensor | None = None,
        mirror: bool = False,
        turn: bool = False,
    ) -> Tensor:
        """Returns `out`, which is by default a new number for each program.

        With `turn`, each launch of a matching also walks its block the other way.
        """
        turn = turn and self.plan.border > 0
        launches = [self.plan.walk_pairs(tiles, *block, may_share, turn) for block in blocks]
        programs, done = sum([launch.programs for launch in launches]), 0
        out = self.rows.notes.new_empty(programs) if out is None else out
        for (rows, columns), launch in zip(blocks, launches, strict=True):
            pairs.walk_pairs.launch(
                launch.programs,
                out,
                **self.rows.arrays,
                **launch.arguments,
                bounds=bounds,
                out=out,
                grad=grad,
                panel=panel,
                temperature=self.rows.temperature,
                bound_count=0 if bounds is None else bounds.shape[0],
                gain=self.gain,
                shift=self.shift,
                out_begin=done,
                anchor_end=self.anchor_end,
                all_programs=programs,
                TASK=task.value,
                MIRROR=mirror,
                SHARP=self.is_sharp,
            )
            done += launch.programs
            if panel is not None:
                self._add_panel(panel, (rows, columns), rows, is_turned=False)
                if later := columns[max(0, rows.stop - columns.start) :]:
                    self._add_panel(panel, (rows, columns), later, is_turned=True)
        return out

    def _new_panel(self, rows: range) -> Tensor:
        return self.rows.packed.new_empty(1 + self.plan.split, len(rows), self.plan.padded)

    def _add_panel(self, panel: Tensor, block: Block, sums: range, is_turned: bool) -> None:
        """Adds to the weighted sums of some of the block's rows or, if turned, of its columns."""
        plan, tiles, (rows, columns) = self.plan, self.plan.product, block
        chunks = plan.depth // tiles.depth
        for terms in spans(rows if is_turned else columns, plans.LONGEST_SUM):
            blocks = len(sums) // tiles.rows * chunks
            splits = plan.splits(tiles, blocks, len(terms), self.may_share)
            add_panel.launch(
                blocks * splits,
                panel,
                packed=self.rows.packed,
                panel=panel,
                grad=self.rows.grad,
                padded=plan.padded,
                stride=plan.stride,
                height=len(rows),
                length=len(columns),
                panel_row=rows.start,
                panel_column=columns.start,
                row_begin=sums.start,
                column_begin=terms.start,
                column_end=terms.stop,
                chunks=chunks,
                splits=splits,
                TURNED=is_turned,
                SPLIT=plan.split,
                **tiles.arguments(),
            )
