"""Declaring a kernel, sending its small arrays to the device, and starting it."""

import inspect
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from simkernels.backends.failures import LaunchError, is_out_of_memory
from simkernels.batch import refuse_capture

_ALIGNMENT = 16
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64}
_INTEGERS = {4: torch.int32, 8: torch.int64}
_MULTIPLES_OF_16 = ("stride", "padded")


class Kernel:
    """`triton.jit` with a quicker launch, in which no size causes a new compilation.

    Triton would compile again for a size that is 1 or a multiple of 16. Here it is told only of
    the sizes that always are such multiples. It specialises whatever is inside a tuple, so tuples
    hold only tensors.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters
        kinds = {name: parameter.annotation for name, parameter in parameters.items()}
        numbers = [name for name, kind in kinds.items() if isinstance(kind, tl.dtype)]
        free = [name for name in numbers if name not in _MULTIPLES_OF_16]
        self.name = function.__name__
        self._jit = triton.jit(function, do_not_specialize=free)
        self._in_order = itemgetter(*kinds)
        self._constants = [name for name, kind in kinds.items() if kind is tl.constexpr]
        self._constants += ["num_warps", "num_stages", "maxnreg"]
        self._pointers = [name for name, kind in kinds.items() if kind in (tl.tensor, tl.tuple)]
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._failures: dict[tuple[Any, ...], str] = {}

    def launch(self, programs: int, like: Tensor, /, **arguments: Any) -> None:
        """Runs on the device of `like`, in that device's current stream.

        The grid has one axis, since the other two end at 65,535.
        """
        if not programs:
            return
        index = like.get_device()
        if index < 0:
            self._through_triton(programs, arguments)
        elif index == torch._C._cuda_getDevice():
            self._directly(programs, index, arguments)
        else:
            with torch.cuda.device(index):
                self._directly(programs, index, arguments)

    def _through_triton(self, programs: int, arguments: dict[str, Any]) -> Any:
        try:
            # Products are not fused into sums, or a value would round differently in a kernel and
            # in its gradient twin.
            return self._jit.run(
                grid=(programs,), warmup=False, enable_fp_fusion=False, **arguments
            )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {str(error).strip()[-500:]}"
            raise LaunchError(f"a kernel could not be compiled or started ({cause})") from error

    def _directly(self, programs: int, index: int, arguments: dict[str, Any]) -> None:
        """Triton takes longer to find a compiled kernel than a small batch takes to run."""
        pointers = [_pointer_type(arguments[name]) for name in self._pointers]
        key = (index, *map(arguments.get, self._constants), *pointers)
        compiled = self._compiled.get(key)
        if compiled is not None:
            stream = torch._C._cuda_getCurrentRawStream(index)
            compiled[programs, 1, 1](*self._in_order(arguments), stream=stream)
        elif key in self._failures:  # to fail again could take Triton many seconds
            raise LaunchError(self._failures[key])
        else:
            try:
                self._compiled[key] = self._through_triton(programs, arguments)
            except LaunchError as error:
                self._failures[key] = str(error)
                raise


def _pointer_type(argument: Tensor | tuple[Tensor, ...] | None) -> Any:
    """All that Triton knows of an argument when it compiles."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % _ALIGNMENT == 0
    return argument and tuple(map(_pointer_type, argument))


def upload_together(like: Tensor, *arrays: NDArray[Any]) -> tuple[Tensor, ...]:
    """Flat `arrays` on the device of `like`, floats in its dtype, in one copy with no wait."""
    refuse_capture(like)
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
