"""Says how large a result is when there is no memory for it, and which call needs less."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from simkernels.batch import Labels, group, row_labels
from simkernels.ops.entry import working_dtype
from simkernels.ops.outside_graph import outside_graph

_FOR_ROWS_BY_CLASSES = (
    "For a sum over it, sk.total_information holds no such matrix, and with per_class=True gives "
    "one number for each class."
)
_FOR_CLASSES_BY_CLASSES = (
    "For the sum over the pairs of classes, sk.mutual_information without per_pair holds no such "
    "matrix."
)


def explain(error: RuntimeError, shape: tuple[int, int], rows: Tensor, advice: str) -> None:
    """Raises in place of an allocator's `error`, if a result of `shape` may be its cause."""
    if not _is_from_allocator(error) or math.prod(shape) <= rows.numel():
        return
    gibibytes = math.prod(shape) * working_dtype(rows).itemsize / 2**30
    size = f"{gibibytes:.3g} GiB" if gibibytes < 999 else f"{gibibytes / 1024:,.1f} TiB"
    # accelerate looks for " out of memory." when it searches for a batch size.
    raise torch.OutOfMemoryError(
        f"The call ran out of memory. It has to allocate a result of {shape[0]:,} × {shape[1]:,}, "
        f"which takes {size}. {advice}"
    ) from error


@outside_graph
def matrix_by_class(
    compute: Callable[[], Tensor], z: Tensor, labels: Labels | None, by_row: bool = False
) -> Tensor:
    """compute(), whose result is [K, K], or [N, K] with `by_row`."""
    try:
        return compute()
    except RuntimeError as error:
        if _is_from_allocator(error):
            ids = row_labels(z.shape, labels)
            classes = len(group(ids)[1])
            advice = _FOR_ROWS_BY_CLASSES if by_row else _FOR_CLASSES_BY_CLASSES
            explain(error, (len(ids) if by_row else classes, classes), z, advice)
        raise


def _is_from_allocator(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "CPUAllocator" in str(error)
