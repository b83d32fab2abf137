"""A label of any kind as a value that JSON can hold."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor

type Label = str | int | float | bool


def plain(label: Any, index: int = 0) -> Label:
    """`index` is the label's row, for the message if it is missing or is not one value."""
    if type(label) is int or type(label) is str:  # the usual case, for each of many rows
        return label
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if isinstance(label, Tensor) or (
        isinstance(label, np.generic) and label.dtype.kind not in "Mm"
    ):
        label = label.item()
    if not isinstance(label, Hashable):
        raise ValueError(f"labels must hold one class for each row, but index {index} is {label}.")
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    if type(label) in (str, int, bool):
        return label  # type: ignore[return-value]
    if isinstance(label, float) and math.isfinite(label):
        return int(label) if label.is_integer() else label
    if isinstance(label, float) or str(label) in ("None", "<NA>", "NaT"):
        raise ValueError(f"each row needs a label, but the one at index {index} is {label}.")
    return str(label)
