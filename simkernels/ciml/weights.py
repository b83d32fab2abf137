"""`class_weight` and `sample_weight`, as a weight within each class and an offset for each class.

A network that fits every training row ends up much the same however its classes were weighted.
Adding the weight's logarithm to calibrated logits gives what the weighting asks for: see
"Long-tail learning via logit adjustment".
"""

from typing import Any

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.class_weight import compute_class_weight

from simkernels.files.arrays import Array


def of_rows(class_weight: Any, sample_weight: Any, classes: Array, codes: Array) -> Array:
    """[n]: the product of both weights, in proportion."""
    weights = np.ones(len(codes))
    if sample_weight is not None:
        weights = _checked("sample_weight", sample_weight, len(codes))
    if isinstance(class_weight, dict):
        by_class = compute_class_weight(class_weight, classes=classes, y=classes)
        weights = weights * _checked("class_weight", by_class, len(classes))[codes]
    elif isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(codes, weights)[codes]
        weights = np.divide(weights, totals, out=np.zeros(len(codes)), where=totals > 0)
    elif class_weight is not None:
        raise ValueError(
            'class_weight must be None, "balanced" or a dict from label to weight, but got '
            f"{class_weight!r}."
        )
    if len(np.unique(codes[weights > 0])) < 2:
        raise ValueError("At least two classes must have a weight above zero.")
    return weights


def separated(weights: Array, codes: Array, classes: int) -> tuple[Array, Array]:
    """Each positive weight over its class's mean, and the logarithms of those means."""
    counts = np.bincount(codes, minlength=classes)
    means = np.bincount(codes, weights, classes) / counts.clip(min=1)
    # A class with no weight gets a probability of about 1e-308.
    return weights / means[codes], np.log((means / means.max()).clip(min=np.finfo(float).tiny))


def _checked(name: str, given: Any, count: int) -> Array:
    if np.asarray(given).ndim == 0:
        given = np.full(count, given)
    weights: Array = check_array(given, ensure_2d=False, dtype=np.float64, input_name=name)
    if weights.shape != (count,):
        raise ValueError(f"{name} must hold {count} numbers, but has shape {list(weights.shape)}.")
    if weights.min() < 0:
        raise ValueError(f"{name} must not be negative, but holds {weights.min():g}.")
    return weights / (weights.max() or 1)
