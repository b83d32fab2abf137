"""The passes of selection on the C++ kernels."""

import numpy as np
from torch import Tensor

from simkernels.backends.contract import Bands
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
    def __init__(self, x: Tensor, y: Tensor, phi: Phi, capacity: int) -> None:
        self._pairs, self._columns = (x, y, phi), len(y)
        self._list = KERNELS[y.dtype].PairList(len(x), len(y), capacity)

    @property
    def is_whole(self) -> bool:
        return bool(self._list.is_whole)

    def survey(self, rows: range, bands: Bands, sums: Floats) -> None:
        self._list.survey(*self._pairs, rows.start, rows.stop, bands, sums)

    def excess_sums(self, rows: Integers, low: Floats, high: Floats) -> Floats:
        sums = np.zeros(self._columns)
        self._list.add_excess_sums(rows, low, high, sums)
        return sums
