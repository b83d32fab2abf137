"""Which rows that came in bfloat16 are multiplied in it. The others are multiplied in float32."""

from collections.abc import Sequence

import numpy as np

from simkernels.batch import Batch

# Below these, packing the rows and rounding the weights cost as much as the products save.
MIN_WIDTH, MIN_ROWS = 64, 32
# Exact rows cannot be centred. Where their mean holds a share s of their squared length, rounded
# weights can leave sqrt(1 + 1 / (1 - s)) times the error of rounding the gradient: 2 at s = 2/3.
_MAX_COMMON_SHARE = 0.6
_SAMPLES = 16


def suit_bfloat16(x: Batch, columns: Sequence[Batch]) -> bool:
    if x.scales is None or len(x.rows) < MIN_ROWS or x.rows.shape[1] < MIN_WIDTH:
        return False
    sides = {side for side in (x, *columns) if len(side.groups)}
    return all(side.scales is not None and _is_around_the_origin(side) for side in sides)


def _is_around_the_origin(side: Batch) -> bool:
    rows = side.rows.numpy()
    sample = rows[:: -(-len(rows) // _SAMPLES)]
    # einsum neither warns of an overflow nor wakes the threads of NumPy's BLAS.
    total, squares = np.einsum("ik->k", sample), float(np.einsum("ik,ik->", sample, sample))
    return float(np.einsum("k,k->", total, total)) < _MAX_COMMON_SHARE * len(sample) * squares
