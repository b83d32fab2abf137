"""The tile shapes and the precision that suit a device. None depends on the size of a batch."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from simkernels.backends.precision import allows_tf32 as allows_tf32

INTERPRETED: bool = triton.knobs.runtime.interpret


class Device(NamedTuple):
    capability: int  # 90 for sm_90; 0 for a GPU that is not NVIDIA's
    processors: int


#: What CPU tensors are planned for, in the interpreter and when compiling ahead of time.
STAND_IN = Device(capability=90, processors=2)


class Tiles(NamedTuple):
    rows: int  # that one program owns
    columns: int  # that it takes in one step
    few_columns: int  # the same in a kernel that also holds a gradient, or a tile of addresses
    depth: int  # the part of the width in one product of rows with columns
    chunk: int  # the part of the width in one product of weights with columns
    warps: int
    stages: int


# Each of 8 warps takes 16 whole rows, so that sums along a row stay within a warp. Larger tiles
# spill registers, since tf32x3 holds each operand in two parts and a second accumulator.
_TENSOR_CORES = Tiles(128, columns=64, few_columns=32, depth=32, chunk=64, warps=8, stages=3)
# For float64, and for a device without TF32, such as a T4 with its 64 KB.
_PLAIN = Tiles(32, columns=32, few_columns=32, depth=16, chunk=32, warps=4, stages=2)
# So small that a batch of a few dozen narrow rows crosses several in each direction.
_INTERPRETER = Tiles(32, columns=32, few_columns=16, depth=16, chunk=16, warps=1, stages=1)


def takes(tensor: Tensor) -> bool:
    return tensor.is_cuda or (INTERPRETED and tensor.is_cpu)


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type == "cpu":
        return STAND_IN
    facts = torch.cuda.get_device_properties(device)
    capability = 0 if torch.version.hip else 10 * facts.major + facts.minor
    return Device(capability, facts.multi_processor_count)


def precision_for(rows: Tensor, allow_tf32: bool) -> str:
    if rows.dtype == torch.float64 or describe(rows.device).capability < 80:
        return "ieee"
    return "tf32" if allow_tf32 and allows_tf32() else "tf32x3"


def tiles_for(precision: str) -> Tiles:
    if INTERPRETED:
        return _INTERPRETER
    return _PLAIN if precision == "ieee" else _TENSOR_CORES


@functools.lru_cache(maxsize=1024)
def split_count(blocks: int, steps: int, processors: int, overhead: int = 1) -> int:
    """How many programs should share the steps of each block of rows, to finish soonest.

    Starting a program and writing out its result take as long as `overhead` steps.
    """

    def duration(splits: int) -> int:
        return ceil_div(blocks * splits, processors) * (ceil_div(steps, splits) + overhead)

    most = min(steps, ceil_div(4 * processors, max(1, blocks)))
    return min(range(1, most + 1), key=duration, default=1)


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)
