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
            f"{name} must be a Python number, but got a tensor. It cannot be learned; "
            f"pass float({name})."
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
    """Two sets of rows that can be compared with each other."""
    x, y = matrix(names[0], first), matrix(names[1], second)
    both = " and ".join(names)
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"{both} must have one width, but got {x.shape[1]} and {y.shape[1]}.")
    if x.dtype != y.dtype:
        raise TypeError(f"{both} must have one dtype, but got {x.dtype} and {y.dtype}.")
    if x.device != y.device:
        raise ValueError(f"{both} must be on one device, but got {x.device} and {y.device}.")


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
