"""Running a call again in float64, when float32 turns out not to be enough."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class NeedsFloat64(Exception):
    """Raised where float32 would be inaccurate. The call then starts again in float64."""


# A cosine. At 0.9998 the losses' float32 gradients measured up to 6e-5 off, and ten times that for
# each two more nines.
_PARALLEL = 0.999

_unread: ContextVar[list[Tensor] | None] = ContextVar("simkernels_unread", default=None)


def known_to_fail(failed: Tensor | bool) -> bool:
    """Whether any flag is set. Under `waiting_once` the answer is no, and they are read later."""
    if not isinstance(failed, Tensor):
        return failed
    unread = _unread.get()
    if unread is None:
        return bool(failed.any())
    unread.append(failed.any())
    return False


def are_parallel(rows: Tensor, are_unit: bool = True) -> bool:
    """Whether all rows point nearly one way, as an untrained deep network's do.

    What tells their directions apart is then in float32's last digits.
    """
    entries = None if rows.dtype == torch.float64 else host_entries(rows)
    if entries is None or len(entries) < 2:
        return False
    first, last = entries[0], entries[-1]
    # One pair settles it for nearly every batch. vdot does not warn of an overflow.
    squares = 1.0 if are_unit else float(np.vdot(first, first)) * float(np.vdot(last, last))
    if not float(np.vdot(first, last)) > _PARALLEL * squares**0.5:
        return False
    with np.errstate(all="ignore"):
        mean = entries.mean(0, np.float64)
        return bool(mean.dot(mean) > _PARALLEL * np.linalg.norm(entries, axis=1).mean() ** 2)


def widen_if_parallel(rows: Tensor, are_unit: bool = True) -> None:
    if are_parallel(rows, are_unit):
        raise NeedsFloat64


def widen_if_extreme(rows: Tensor) -> None:
    """Asks for float64 if the rows are of such a size that their squared distances need it."""
    entries = None if rows.dtype == torch.float64 else host_entries(rows)
    if entries is None or not len(entries):
        return
    if 1e-8 < abs(entries.item(0)) < 1e15:  # settles it for nearly every batch
        return
    peak = max(entries.max(), -entries.min())
    if 0 < peak < 1e-8 or peak > 1e15:
        raise NeedsFloat64


def host_entries(rows: Tensor) -> NDArray[Any] | None:
    """The rows' own memory, or None on a GPU, where to look at it would cost a wait."""
    if not rows.is_cpu:
        return None
    return (rows.detach() if rows.requires_grad else rows).numpy()  # force=True takes twice as long


def waiting_once(compute: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """compute(*sources), with one wait for the GPU however many factorisations it has to check."""
    unread: list[Tensor] = []
    token = _unread.set(unread)
    try:
        result = compute(*sources)
    finally:
        _unread.reset(token)
    if not unread or not any(torch.stack(unread).tolist()):
        return result
    if sources[0].dtype != torch.float64:
        raise NeedsFloat64
    return compute(*sources)  # this time it stops at the block that fails, and names it


def retry_in_float64(compute: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    if sources[0].is_cuda:
        compute = partial(waiting_once, compute)
    # Starting from the user's tensor matters: scaling it to unit length in float32 already
    # rounds more than an ill-conditioned block can bear.
    try:
        return compute(*sources)
    except NeedsFloat64:
        pass
    wide = [(z.cpu() if z.is_mps else z).double() for z in sources]  # MPS has no float64
    return compute(*wide).float().to(sources[0].device)
