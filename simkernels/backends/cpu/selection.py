"""The passes of selection on the C++ kernels."""

import numpy as np
import torch
from torch import Tensor

from simkernels.backends.cpu.extension import KERNELS
from simkernels.batch import Floats, Integers
from simkernels.similarity import Phi


def pairwise_streamed(x: Tensor, y: Tensor, phi: Phi) -> Tensor:
    values = x.new_empty(x.shape[0], y.shape[0])
    KERNELS[x.dtype].pairwise_streamed(x, y, phi, values)
    return values


def excess_sums(
    x: Tensor, y: Tensor, phi: Phi, low: Floats, high: Floats, mirrored: bool = False
) -> Floats:
    sums = np.empty(mirrored * x.shape[0] + y.shape[0])
    KERNELS[x.dtype].excess_sums(x, y, phi, low, high, mirrored, sums)
    return sums


class PairList:
    def __init__(self, rows: int, y: Tensor, phi: Phi, capacity: int) -> None:
        self._y, self._phi, self._kernels = y, phi, KERNELS[y.dtype]
        self._starts, self._listed = np.zeros(rows + 1, np.int64), 0
        self._pairs = y.new_empty(capacity, dtype=torch.int32), y.new_empty(capacity)

    def extend(self, x: Tensor, floors: Floats) -> bool:
        starts = self._starts[self._listed : self._listed + len(floors) + 1]
        self._listed += len(floors)
        return bool(self._kernels.list_pairs(x, self._y, self._phi, floors, starts, *self._pairs))

    def excess_sums(self, rows: Integers, low: Floats, high: Floats) -> Floats:
        sums = np.empty(self._y.shape[0])
        self._kernels.listed_excess_sums(self._starts, *self._pairs, rows, low, high, sums)
        return sums
