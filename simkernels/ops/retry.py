"""Running a call again in float64, when float32 turns out not to be enough."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor

from simkernels.batch import Array


class NeedsFloat64(Exception):
    """Raised where float32 would be inaccurate. The call then starts again in float64."""


_unread: ContextVar[list[Tensor] | None] = ContextVar("simkernels_unread", default=None)


def known_to_fail(failed: Array | bool) -> bool:
    """Whether any flag is set. Under `waiting_once` the answer is no, and they are read later."""
    if not isinstance(failed, Tensor):
        return failed if isinstance(failed, bool) else bool(failed.any())
    unread = _unread.get()
    if unread is None:
        return bool(failed.any())
    unread.append(failed.any())
    return False


def waiting_once(compute: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """compute(source), with one wait for the GPU however many factorisations it has to check."""
    unread: list[Tensor] = []
    token = _unread.set(unread)
    try:
        result = compute(source)
    finally:
        _unread.reset(token)
    if not unread or not any(torch.stack(unread).tolist()):
        return result
    if source.dtype != torch.float64:
        raise NeedsFloat64
    return compute(source)  # this time it stops at the block that fails, and names it


def retry_in_float64(compute: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    if source.is_cuda:
        compute = partial(waiting_once, compute)
    # Starting from the user's tensor matters: scaling it to unit length in float32 already
    # rounds more than an ill-conditioned block can bear.
    try:
        return compute(source)
    except NeedsFloat64:
        pass
    wide = (source.cpu() if source.is_mps else source).double()  # MPS has no float64
    return compute(wide).float().to(source.device)
