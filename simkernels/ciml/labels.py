"""The labels that `CIMLClassifier` is given."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from simkernels.files.arrays import Array

_NOT_OBJECTS = ("integer", "floating", "mixed-integer-float", "boolean", "bytes")


def checked(y: Any, rows: int) -> Array:
    """[rows]. Numbers that came as Python objects, or in a nullable column, get a plain dtype."""
    if y is None:
        raise ValueError("CIMLClassifier requires y to be passed, but the target y is None.")
    if isinstance(y, torch.Tensor):
        y = y.cpu()
    # Looked for first, since NumPy would turn a NaN among words into the word "nan".
    elif isinstance(y, list | tuple | pd.Series) and pd.isna(np.array(y, dtype=object)).any():
        raise ValueError(
            "y must hold labels of one kind, none of them missing, but has NaN or None."
        )
    labels: Array = column_or_1d(np.asarray(y), warn=True)
    if len(labels) != rows:
        raise ValueError(f"y has {len(labels)} labels, but the views have {rows} rows.")
    if labels.dtype == object and pd.api.types.infer_dtype(labels, skipna=False) in _NOT_OBJECTS:
        labels = np.array(labels.tolist())
    assert_all_finite(labels, input_name="y")
    return labels


def places(y: Any, rows: int, classes: Array, name: str) -> Array:
    """Each label's index in `classes`, or -1 for one that is not there."""
    known = {label: place for place, label in enumerate(classes.tolist())}
    found = np.array([known.get(label, -1) for label in checked(y, rows).tolist()])
    if found.max() < 0:
        raise ValueError(f"None of the labels in {name} is among the labels that fit was given.")
    return found


def encode(y: Any, rows: int) -> tuple[Array, Array]:
    """The distinct labels, and each row's index into them."""
    labels = checked(y, rows)
    try:
        classes, codes = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"y must hold labels of one kind, none of them missing: {error}") from None
    if labels.dtype.kind != "S":  # scikit-learn refuses bytes, which HDF5 files are full of
        check_classification_targets(labels)
    if len(classes) < 2:
        raise ValueError("y has only one class, and a classifier needs at least two.")
    return classes, codes
