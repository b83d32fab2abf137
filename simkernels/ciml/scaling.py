"""The transform of the input, chosen from the training rows alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simkernels.files.arrays import Array

# In standard deviations. A value far outside the training range must not drown the other columns.
LIMIT = 10.0


@dataclass(frozen=True)
class Scaling:
    """For each column of one view: a cube root if it was never negative, then standardising.

    The root evens out counts and histograms, and is defined for a negative value that comes later.
    """

    rooted: Array  # [d] bool
    mean: Array  # [d]
    gain: Array  # [d], and 0 for a constant column, about which the model learns nothing

    @classmethod
    def fit(cls, view: Array) -> Scaling:
        """Rows with NaN are left out."""
        view = view[~np.isnan(view).any(axis=1)]
        if not len(view):
            raise ValueError("One of the views has no complete row to learn from. Leave it out.")
        rooted = view.min(axis=0) >= 0
        values = _root(view, rooted)
        varies = values.max(axis=0) > values.min(axis=0)
        peak = np.where(varies, np.abs(values).max(axis=0), 1.0)
        values /= peak  # so that squares neither overflow nor vanish
        gain = np.divide(1, values.std(axis=0) * peak, out=np.zeros(len(peak)), where=varies)
        return cls(rooted, values.mean(axis=0) * peak, gain)

    def __call__(self, view: Array) -> Array:
        values = _root(view, self.rooted)
        values -= self.mean
        with np.errstate(over="ignore"):
            values *= self.gain
        return values.clip(-LIMIT, LIMIT, out=values).astype(np.float32)


def _root(view: Array, rooted: Array) -> Array:
    values = np.array(view, dtype=np.float64, order="C")
    np.cbrt(values, out=values, where=rooted)
    return values
