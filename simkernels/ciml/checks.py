"""Checks of the settings that only CIML has."""

import numbers
from collections.abc import Iterable

import torch

from simkernels import checks

# Far beyond any memory, yet the size of every layer still fits in 64 bits.
MOST_WIDTH = 2**26


def count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
    return int(value)


def width(name: str, value: object) -> int:
    if (checked := count(name, value)) > MOST_WIDTH:
        raise ValueError(f"{name} must be at most {MOST_WIDTH:,}, but got {value}.")
    return checked


def widths(name: str, values: object) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of integers, but got {values!r}.")
    return tuple(width(f"each of {name}", value) for value in values)


def view_sizes(values: object) -> tuple[int, ...]:
    sizes = widths("view_sizes", values)
    if len(sizes) < 2:
        raise ValueError(f"CIML needs at least two views, but got {len(sizes)}.")
    return sizes


def share(name: str, value: object) -> float:
    checked = checks.non_negative(name, value)
    if checked >= 1:
        raise ValueError(f"{name} must be below 1, but got {value}.")
    return checked


def device(value: str | torch.device) -> torch.device:
    try:
        probe = torch.zeros(1, device=value)
        probe.item()  # "meta" holds no values
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:  # Each kind fails in its own way.
        reason = str(error).splitlines()[0]
        raise ValueError(f"device {str(value)!r} cannot be used here: {reason}") from error
