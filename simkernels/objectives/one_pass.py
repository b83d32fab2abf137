"""A formula on the backend's primitives, with the labels on the host."""

from collections.abc import Callable, Sequence

from torch import Tensor

from simkernels.backends.contract import Gathered
from simkernels.batch import Batch, Scalar
from simkernels.objectives.call import Call
from simkernels.objectives.sides import Sides
from simkernels.ops.autograd import Grads, Result
from simkernels.ops.entry import Sorting, guarded
from simkernels.ops.retry import NeedsFloat64, are_parallel


class OnePass:
    """A formula on sorted sides, and the way back for its gradient. It holds no rows."""

    def __init__(self, call: Call, sortings: list[Sorting], wanted: list[bool], unit: bool) -> None:
        self.call, self.sortings, self.unit_length = call, sortings, unit
        self.wanted, self.learns = wanted, call.temperature is not None and wanted[-1]

    def gather(
        self, sets: Sequence[Tensor], with_grad: bool
    ) -> tuple[Sides, Tensor | None, list[Gathered]]:
        sides, gathered, guard, is_parallel = [], [], None, False
        for z, sorting, is_wanted in zip(sets, self.sortings, self.wanted, strict=False):
            own = sorting.gather(z, self.unit_length, with_grad and (is_wanted or self.learns))
            sides.append(Batch(own.rows, sorting.groups, own.grad, scales=own.scales(z)))
            gathered.append(own)
            guard = own.guard if guard is None else guarded(guard, own.guard)
            is_parallel = is_parallel or (self.unit_length and are_parallel(own.rows))
        batch = Sides(sides, self.call)
        if batch.shard:  # all shards must take one path
            flag = batch.total(guarded(batch.rows.new_full((), is_parallel), guard))
            guard, is_parallel = (flag * 0 + 1).to(batch.rows), flag.is_cpu and bool(flag > 0)
        if is_parallel:
            raise NeedsFloat64
        return batch, guard, gathered

    def total(self, sets: Sequence[Tensor], formula: Callable[[Sides], Scalar]) -> Result:
        batch, guard, gathered = self.gather(sets, with_grad=True)
        batch.slope = 0.0 if self.learns else None
        has_rows = len(batch.row_classes) or any(len(side.groups) for side in batch.others)
        value = _as_tensor(formula(batch) if has_rows else 0.0, batch.rows)
        saved = [guard, None if batch.slope is None else _as_tensor(batch.slope, batch.rows)]
        for (rows, lengths, _, grad), is_wanted in zip(gathered, self.wanted, strict=False):
            # Without lengths, `scatter` reads only the shape of the rows, so they can go now.
            saved += [grad, grad if lengths is None else rows, lengths] if is_wanted else [None] * 3
        return guarded(value, guard), self._gradients, saved

    def _gradients(
        self, upstream: Tensor, guard: Tensor | None, slope: Tensor | None, *saved: Tensor
    ) -> Grads:
        scale = guarded(upstream, guard)
        grads = [
            sorting.scatter(scale, *saved[3 * at : 3 * at + 3]) if self.wanted[at] else None
            for at, sorting in enumerate(self.sortings)
        ]
        return [*grads, slope if slope is None else slope * scale][: len(self.wanted)]


def _as_tensor(value: Scalar, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(like.dtype)
    # new_full needs no copy to a GPU, but refuses to overflow to infinity.
    return like.new_full((), value) if abs(value) < 1e38 else like.new_tensor(value)
