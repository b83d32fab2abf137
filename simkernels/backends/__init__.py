"""The implementations of the kernel contract, and the choice between them."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import cast

from torch import Tensor

from simkernels.backends.contract import Backend

NAMES = ("reference", "cpu", "triton")
_DEFAULT_FOR_DEVICE = {"cpu": "cpu", "cuda": "triton"}

_chosen: ContextVar[str | None] = ContextVar("simkernels_backend", default=None)


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


@functools.cache
def _default(device_type: str) -> Backend:
    name = _DEFAULT_FOR_DEVICE.get(device_type, "reference")
    try:
        return _load(name)
    except ImportError as error:
        warnings.warn(
            f"simkernels is running on its slower 'reference' backend, because the {name!r} "
            f"backend did not load: {error}",
            stacklevel=2,
        )
        return _load("reference")


def available() -> list[str]:
    """The names of the backends that load on this machine."""
    names = []
    for name in NAMES:
        with contextlib.suppress(ImportError):
            _load(name)
            names.append(name)
    return names


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's calls on the named backend. Their backward passes stay on it.

    Activation checkpointing runs the forward pass again, so there the block must hold backward().
    """
    if name not in NAMES:
        raise ValueError(f"backend name must be one of {NAMES}, but got {name!r}.")
    _load(name)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def backend_for(tensor: Tensor) -> Backend:
    name = _chosen.get()
    if name is None:
        return _default("cpu" if tensor.is_cpu else tensor.device.type)
    backend = _load(name)
    if not backend.takes(tensor):
        raise ValueError(
            f"The {name!r} backend cannot run a tensor on {tensor.device}. Move the tensor, or "
            "leave use_backend out so that its device decides."
        )
    return backend
