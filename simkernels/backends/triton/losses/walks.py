"""The launches that visit pairs of rows, and the products of their panels of weights."""

from typing import Any

import torch
from torch import Tensor

from simkernels.backends.contract import LogMean
from simkernels.backends.triton.losses import layout, pairs, plan
from simkernels.backends.triton.losses.nearest import walk_nearest
from simkernels.backends.triton.losses.plan import Launch, spans
from simkernels.backends.triton.losses.rows import PackedRows


class Walks:
    def __init__(self, rows: PackedRows, gain: float) -> None:
        self.rows, self.plan, self.gain = rows, rows.plan, gain
        self.everything = range(rows.plan.padded)
        # Programs that share a row add to it in any order.
        self.may_share = not torch.are_deterministic_algorithms_enabled()

    def contrast(self, shift: float) -> None:
        """Gives the rows their value, and their weighted sums if they have a gradient."""
        everything, tiles = self.everything, self.plan.without_gradient
        launch = self.plan.walk(tiles, everything, len(everything), self.may_share)
        mirror = self.may_share and not self.plan.resident
        value = self.rows.value
        self._walk(pairs.CONTRAST_SUMS, launch, everything, value, shift=shift, mirror=mirror)
        if self.rows.grad is not None:
            self._weigh_pairs(pairs.CONTRAST, None, shift)

    def peaks(self) -> Tensor:
        """Each program's largest logit between two classes."""
        launch = self.plan.walk(self.plan.without_gradient, self.everything, len(self.everything))
        found = self._one_for_each([launch])
        self._walk(pairs.CUT_PEAK, launch, self.everything, found)
        return found

    def cut(self, bounds: Tensor) -> Tensor:
        """Each program's sum of the weights between classes."""
        sums = self._weigh_pairs(pairs.CUT, bounds)
        assert sums is not None
        return sums

    def nearest(self, recipe: LogMean, bounds: Tensor) -> Tensor:
        """Each program's sum of the weights of the nearest rows in other classes."""
        everything, wants_grad = self.everything, self.rows.grad is not None
        panels = self.plan.panels(len(everything)) if wants_grad else [everything]
        launches = [self.plan.walk(self.plan.nearest, rows, len(everything)) for rows in panels]
        sums, done = self._one_for_each(launches), 0
        memory = self._new_panel(panels[0]) if wants_grad else None
        for rows, launch in zip(panels, launches, strict=True):
            panel = None if memory is None else _front(memory, rows, everything).zero_()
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
                self._add_weighted(panel, rows, everything)
                self._add_weighted(panel.mT, everything, rows)
        return sums

    def _weigh_pairs(self, task: Any, bounds: Tensor | None, shift: float = 0.0) -> Tensor | None:
        """Adds to the rows' weighted sums. With `bounds`, returns parts of the weights' sum."""
        grad, everything, panel = self.rows.grad, self.everything, None
        tiles = self.plan.without_gradient if grad is None else self.plan.with_gradient
        if grad is None or self.plan.resident:
            blocks = [(everything, span) for span in spans(len(everything), plan.LONGEST_SUM)]
        else:
            # A panel's pairs with earlier rows were the mirror images of an earlier panel's.
            panels = self.plan.panels(plan.PANEL_ROWS)
            blocks = [(rows, everything[rows.start :]) for rows in panels]
            grad, panel = None, self._new_panel(panels[0])
        may_share = self.may_share or grad is None
        launches = [self.plan.walk(tiles, rows, len(span), may_share) for rows, span in blocks]
        sums, done = None if bounds is None else self._one_for_each(launches), 0
        for (rows, columns), launch in zip(blocks, launches, strict=True):
            mirror = panel is not None
            self._walk(task, launch, columns, sums, done, bounds, shift, grad, panel, mirror)
            done += launch.programs
            if panel is not None:
                weights = _front(panel, rows, columns)
                self._add_weighted(weights, rows, columns)
                if later := columns[len(rows) :]:
                    self._add_weighted(weights[:, :, len(rows) :].mT, later, rows)
        return sums

    def _walk(
        self,
        task: Any,
        launch: Launch,
        columns: range,
        out: Tensor | None,
        out_begin: int = 0,
        bounds: Tensor | None = None,
        shift: float = 0.0,
        grad: Tensor | None = None,
        panel: Tensor | None = None,
        mirror: bool = False,
    ) -> None:
        pairs.walk_pairs.launch(
            launch.programs,
            self.rows.notes,
            **self.rows.arrays,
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

    def _one_for_each(self, launches: list[Launch]) -> Tensor:
        return self.rows.notes.new_empty(sum([launch.programs for launch in launches]))

    def _new_panel(self, rows: range) -> Tensor:
        return self.rows.packed.new_empty(1 + self.plan.split, len(rows), self.plan.padded)

    def _add_weighted(self, weights: Tensor, rows: range, columns: range) -> None:
        """grad[rows] += weights @ packed[columns], for weights of [parts, rows, columns]."""
        assert self.rows.grad is not None
        grad, split = self.rows.grad[rows.start : rows.stop], self.plan.split
        for span in spans(len(columns), plan.LONGEST_SPLIT_SUM if split else plan.LONGEST_SUM):
            left = weights[:, :, span.start : span.stop]
            right = self.rows.packed[:, columns.start + span.start : columns.start + span.stop]
            _add_product(grad, left[0], right[0])
            if split:
                _add_product(grad, left[0], right[1])
                _add_product(grad, left[1], right[0], 1 / layout.LOW_UNIT.value)


def _front(panel: Tensor, rows: range, columns: range) -> Tensor:
    height, width = len(rows), len(columns)
    return panel.as_strided((panel.shape[0], height, width), (height * width, width, 1))


def _add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0) -> None:
    if total.is_cpu:  # in Triton's interpreter
        total.addmm_(left.float(), right.float(), alpha=alpha)
    else:
        torch.addmm(total, left, right, out_dtype=torch.float32, alpha=alpha, out=total)
