"""Declaring a kernel, sending its small arrays to the device, and starting it."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

Kernel: TypeAlias = Any

_ALIGNMENT = 16
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64}
_INTEGERS = {4: torch.int32, 8: torch.int64}


def kernel(function: Callable[..., None]) -> Kernel:
    """`triton.jit`, but no size causes a new compilation by being 1 or a multiple of 16.

    The exception is `stride`, which is always such a multiple. Triton specialises whatever is
    inside a tuple, so tuples hold only tensors.
    """
    parameters = inspect.signature(function).parameters.values()
    free = [p.name for p in parameters if p.annotation is not tl.constexpr and p.name != "stride"]
    return triton.jit(function, do_not_specialize=free)


def launch(kernel: Kernel, programs: int, like: Tensor, /, **arguments: Any) -> None:
    """Runs `kernel` on the device of `like`, in that device's current stream.

    The grid has one axis, since the other two end at 65,535. Products are not fused into
    sums, or a value would round differently in a kernel and in its gradient twin.
    """
    if not programs:
        return
    if like.is_cpu or like.get_device() == torch.cuda.current_device():
        kernel.run(grid=(programs,), warmup=False, enable_fp_fusion=False, **arguments)
    else:
        with torch.cuda.device(like.device):
            kernel.run(grid=(programs,), warmup=False, enable_fp_fusion=False, **arguments)


def upload_together(like: Tensor, *arrays: NDArray[Any]) -> tuple[Tensor, ...]:
    """Flat `arrays` on the device of `like`, floats in its dtype, in one copy with no wait."""
    real = _NUMPY[like.dtype]
    parts = [part.astype(real, copy=False) if part.dtype.kind == "f" else part for part in arrays]
    # Each part is followed by the gap that aligns the next.
    sizes = [size for part in parts for size in (part.nbytes, -part.nbytes % _ALIGNMENT)]
    staged = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=like.is_cuda)
    memory, start = staged.numpy(), 0
    for part, gap in zip(parts, sizes[1::2], strict=True):
        memory[start : start + part.nbytes].view(part.dtype)[:] = part
        start += part.nbytes + gap
    pieces = staged.to(like.device, non_blocking=True).split_with_sizes(sizes)[::2]
    return tuple(
        piece.view(like.dtype if part.dtype.kind == "f" else _INTEGERS[part.itemsize])
        for piece, part in zip(pieces, parts, strict=True)
    )


def int32(*values: int) -> NDArray[np.int32]:
    return np.array(values, np.int32)
