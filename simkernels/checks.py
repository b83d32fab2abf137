"""Argument checks. Each error names the argument, what came and what is expected."""

import math
import numbers
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def number(name: str, value: object) -> float:
    """`value` as a finite float."""
    if isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a Python number, but got a tensor. Only a loss's temperature or "
            f"tau can be learned; pass float({name})."
        )
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be finite, but got {value}.")
    return float(value)


def positive(name: str, value: object) -> float:
    checked = number(name, value)
    if checked <= 0:
        raise ValueError(f"{name} must be positive, but got {value}.")
    return checked


def learnable(name: str, value: object) -> float | Tensor:
    """A positive number, or a tensor of one entry, which is not read until a call."""
    if not isinstance(value, Tensor):
        return positive(name, value)
    if float_tensor(name, value).numel() != 1:
        raise ValueError(f"{name} must be a single number, but got shape {list(value.shape)}.")
    return value


def current_value(name: str, value: Tensor) -> float:
    if value.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"A CUDA graph cannot record the reading of {name}. Make it a number.")
    current = float(value.item())
    if not 0 < current < math.inf:
        raise ValueError(
            f"{name} must be positive and finite, but its tensor holds {current}. To keep a "
            f"learned one so, learn its logarithm, and set loss.{name} = logarithm.exp() before "
            "each call."
        )
    return current


def non_negative(name: str, value: object) -> float:
    checked = number(name, value)
    if checked < 0:
        raise ValueError(f"{name} must be zero or positive, but got {value}.")
    return checked


def fraction(name: str, value: object) -> float:
    checked = number(name, value)
    if not 0 <= checked <= 1:
        raise ValueError(f"{name} must be from 0 to 1, but got {value}.")
    return checked


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    return int(value)


def count(name: str, value: object) -> int:
    positive(name, checked := _integer(name, value))
    return checked


def whole_number(name: str, value: object) -> int:
    non_negative(name, checked := _integer(name, value))
    return checked


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)


def one_of(*choices: str) -> Callable[[str, object], object]:
    def check(name: str, value: object) -> object:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be one of {choices}, but got {value!r}.")
        return value

    return check


def float_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, but got {type(value).__name__}.")
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be float32, float64, float16 or bfloat16, but got {value.dtype}."
        )
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, but got {value.layout}. Use to_dense().")
    return value


def matrix(name: str, value: object) -> Tensor:
    rows = float_tensor(name, value)
    if rows.dim() != 2 or rows.shape[1] == 0:
        raise ValueError(f"{name} must be [N, d] with d >= 1, but got shape {list(rows.shape)}.")
    return rows


def matching_matrices(names: tuple[str, str], first: object, second: object) -> None:
    x, y = matrix(names[0], first), matrix(names[1], second)
    if x.dtype != y.dtype:
        both = " and ".join(names)
        raise TypeError(f"{both} must have one dtype, but got {x.dtype} and {y.dtype}.")
    comparable(names, x, y)


def comparable(names: tuple[str, str], x: Tensor, y: Tensor) -> None:
    """Two sets of rows that can be compared with each other."""
    both = " and ".join(names)
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"{both} must have one width, but got {x.shape[-1]} and {y.shape[-1]}.")
    if (x.dtype == torch.float64) != (y.dtype == torch.float64):
        raise TypeError(
            f"{both} must both be float64 or neither, but got {x.dtype} and {y.dtype}. Pass "
            f"{names[1]}.to({x.dtype})."
        )
    if x.device != y.device:
        raise ValueError(f"{both} must be on one device, but got {x.device} and {y.device}.")


def reference(rows: Tensor, ref_emb: object, labels: object, ref_labels: object) -> None:
    columns = embeddings(ref_emb, "ref_emb")
    comparable(("embeddings", "ref_emb"), rows, columns)
    if (labels is None) != (ref_labels is None):
        missing = "labels" if labels is None else "ref_labels"
        raise ValueError(f"With ref_emb, pass both labels and ref_labels, but {missing} is None.")
    if labels is None and rows.dim() == 3 and rows.shape[0] != columns.shape[0]:
        raise ValueError(
            "Without labels, sample i of ref_emb is the partner of sample i of embeddings, but "
            f"they have {columns.shape[0]} and {rows.shape[0]}. Pass labels and ref_labels."
        )


def pairs(queries: object, keys: object, negatives: object = None) -> None:
    x = matrix("queries", queries)
    if isinstance(keys, Tensor) and keys.shape == x.shape[:1]:
        raise ValueError(
            f"keys must be [B, d], the partner of each query, but got shape {list(keys.shape)}. "
            "For embeddings and their labels, use sk.SupConLoss."
        )
    y = matrix("keys", keys)
    comparable(("queries", "keys"), x, y)
    if x.shape[0] != y.shape[0]:
        raise ValueError(
            f"keys must have one row for each query, but got {y.shape[0]} for {x.shape[0]}. Pass "
            "each query's own key as keys, and any other rows as negatives."
        )
    if negatives is not None:
        others = float_tensor("negatives", negatives)
        if others.dim() not in (2, 3):
            raise ValueError(
                f"negatives must be [M, d] or [B, m, d], but got shape {list(others.shape)}."
            )
        comparable(("queries", "negatives"), x, others)


def embeddings(value: object, name: str = "embeddings") -> Tensor:
    rows = float_tensor(name, value)
    if rows.dim() not in (2, 3) or rows.shape[-1] == 0:
        message = (
            f"{name} must be [N, d] or [B, views, d] with d >= 1, but got shape {list(rows.shape)}."
        )
        if rows.dim() > 3:
            message += (
                f" For a label to each pixel of [B, d, H, W], pass {name}.movedim(1, -1)"
                ".flatten(0, -2) and labels.flatten(). For a label to each image, pass "
                f"{name}.flatten(1), or {name}.flatten(2) if the second dimension holds views."
            )
        raise ValueError(message)
    return rows
