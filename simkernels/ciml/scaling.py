"""The transform of the input, chosen from the training rows alone. A missing row becomes zeros."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from simkernels.ciml.missing import nan_rows
from simkernels.files.arrays import Array, Matrix, dense, stored

# In standard deviations. A value far outside the training range must not drown the other columns.
LIMIT = 10.0
# Bags of words lie well within both bounds. Pixels and a few indicator columns lie outside.
LEAST_SPARSE_WIDTH, MOST_SPARSE_SHARE = 256, 0.1
LEAST_FILLED_SHARE = 0.9


def is_mostly_zeros(view: Matrix) -> bool:
    """The values decide, not their container, so that both containers give one model."""
    rows, width = view.shape
    if width < LEAST_SPARSE_WIDTH:
        return False
    values = stored(view)
    entries = np.count_nonzero(values) - np.isnan(values).sum()
    return bool(0 < entries <= MOST_SPARSE_SHARE * (rows - nan_rows(view).sum()) * width)


def fit_scaling(view: Matrix, is_sparse: bool) -> Scaling | SparseScaling:
    return SparseScaling.fit(view) if is_sparse else Scaling.fit(view)


@dataclass(frozen=True)
class Scaling:
    """For each column of one view: a cube root if it was never negative, then standardising.

    The root evens out counts and histograms, and is defined for a negative value that comes later.
    """

    rooted: Array  # [d] bool
    mean: Array  # [d]
    gain: Array  # [d], and 0 for a constant column, about which the model learns nothing

    @classmethod
    def fit(cls, view: Matrix) -> Scaling:
        view = dense(view[_complete_rows(view)])
        rooted = view.min(axis=0) >= 0
        values = _root(view, rooted)
        varies = values.max(axis=0) > values.min(axis=0)
        peak = np.where(varies, np.abs(values).max(axis=0), 1.0)
        values /= peak  # so that squares neither overflow nor vanish
        gain = np.divide(1, values.std(axis=0) * peak, out=np.zeros(len(peak)), where=varies)
        return cls(rooted, values.mean(axis=0) * peak, gain)

    @property
    def width(self) -> int:
        return len(self.gain)

    def fits(self, size: int) -> bool:
        return self.rooted.shape == self.mean.shape == self.gain.shape == (size,)

    def __call__(self, view: Matrix) -> Array:
        values = _root(dense(view), self.rooted)
        values -= self.mean
        with np.errstate(over="ignore"):
            values *= self.gain
        values[nan_rows(view)] = 0
        return values.clip(-LIMIT, LIMIT, out=values).astype(np.float32)


@dataclass(frozen=True)
class SparseScaling:
    """A cube root, times the column's inverse document frequency, in rows of unit length.

    Standardising would fill in the zeros, and let the rarest columns drown the rest. Only the
    columns that are nearly always filled get it, such as an age beside one-hot columns.
    """

    columns: Array  # the rare ones. Those with no entry in training cost the model nothing
    gain: Array  # one for each of `columns`
    filled: Array  # the other columns
    standard: Scaling  # of those
    entry: Array  # []: the size of a usual entry in a row of unit length

    @classmethod
    def fit(cls, view: Matrix) -> SparseScaling:
        entries = _entries(view[_complete_rows(view)])
        used, places, counts = np.unique(entries.indices, return_inverse=True, return_counts=True)
        rows, sizes = entries.shape[0], np.bincount(places, np.cbrt(np.abs(entries.data))) / counts
        # Over the column's usual size, so that its unit does not matter.
        gain = (1 + np.log((1 + rows) / (1 + counts))) / sizes
        rare = counts < LEAST_FILLED_SHARE * rows
        filled = used[~rare] if len(used) else np.arange(1)  # A layer needs one input.
        standard = Scaling.fit(_take(entries, filled))
        entry = np.array(max(1.0, entries.nnz / rows) ** -0.5)
        return cls(used[rare], gain[rare], filled, standard, entry)

    @property
    def width(self) -> int:
        return len(self.columns) + len(self.filled)

    def fits(self, size: int) -> bool:
        for columns in (self.columns, self.filled):
            if columns.dtype.kind != "i" or (np.diff(columns, prepend=-1, append=size) < 1).any():
                return False
        shaped = self.columns.shape == self.gain.shape and not self.entry.shape
        return shaped and self.standard.fits(len(self.filled))

    def __call__(self, view: Matrix) -> Matrix:
        entries = _entries(view)
        rare = _take(entries, self.columns)
        rare.data = np.cbrt(rare.data) * self.gain[rare.indices]
        filled = self.standard(_take(entries, self.filled)) * self.entry
        filled[nan_rows(view)] = 0
        parts = [normalize(rare) if rare.nnz else rare, sparse.csr_array(filled)]
        return sparse.csr_array(sparse.hstack(parts, format="csr"), dtype=np.float32)


def _complete_rows(view: Matrix) -> Array:
    complete = ~nan_rows(view)
    if not complete.any():
        raise ValueError("One of the views has no complete row to learn from. Leave it out.")
    return complete


def _take(entries: Matrix, columns: Array) -> Matrix:
    """Those sorted columns. scipy's indexing takes memory for every column, even of a hash."""
    kept = np.isin(entries.indices, columns, kind="sort")
    starts = np.append(0, kept.cumsum())[entries.indptr]
    places = np.searchsorted(columns, entries.indices[kept])
    return sparse.csr_array((entries.data[kept], places, starts), (len(starts) - 1, len(columns)))


def _root(view: Array, rooted: Array) -> Array:
    values = np.array(view, dtype=np.float64, order="C")
    np.cbrt(values, out=values, where=rooted)
    return values


def _entries(view: Matrix) -> Matrix:
    """A sparse copy, with one entry for each value that is not 0, and none in a missing row."""
    if not sparse.issparse(view):
        view = np.nan_to_num(view)
    entries = sparse.csr_array(view, dtype=np.float64, copy=True)
    entries.sum_duplicates()
    entries.data[nan_rows(entries).repeat(np.diff(entries.indptr))] = 0
    entries.eliminate_zeros()
    return entries
