"""What can be asked of any array, dense or sparse."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

type Array = NDArray[Any]
type Matrix = Any  # an Array, or a csr_array, for which SciPy has no types
type Arrays = dict[str, Matrix]


def dense(array: Matrix) -> Array:
    return np.asarray(array.toarray() if sparse.issparse(array) else array)


def stored(array: Matrix) -> Array:
    """Its entries, less the zeros that a sparse matrix leaves out."""
    return np.asarray(array.data if sparse.issparse(array) else array)


def is_numeric(array: Matrix) -> bool:
    return array.dtype.kind in "biuf"


def is_vector(array: Matrix) -> bool:
    return math.prod(array.shape) in array.shape


def is_matrix(array: Matrix) -> bool:
    """Whether it holds numbers along two axes or more."""
    return is_numeric(array) and math.prod(array.shape) > max(array.shape, default=1)


def is_whole(array: Matrix) -> bool:
    if array.dtype.kind != "f":
        return is_numeric(array)
    return bool(np.isfinite(stored(array)).all() and (stored(array) % 1 == 0).all())


def is_binary(array: Matrix) -> bool:
    return is_matrix(array) and array.ndim == 2 and bool(np.isin(stored(array), (0, 1)).all())


def row_sums(matrix: Matrix) -> Array:
    """They show which rows hold NaN or infinity, at no cost in memory."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(matrix.sum(axis=1, dtype=np.float64))


def blanked(matrix: Matrix, absent: Array) -> Matrix:
    """With NaN in these rows. A sparse row stores one NaN, and nothing else."""
    if not sparse.issparse(matrix):
        return np.where(absent[:, None], np.nan, matrix)
    entries, rows = sparse.coo_array(matrix), np.flatnonzero(absent)
    marks = sparse.csr_array((rows * np.nan, (rows, rows * 0)), shape=matrix.shape)
    entries.data = np.where(absent[entries.row], 0.0, entries.data)
    return entries.tocsr() + marks
