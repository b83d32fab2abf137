"""The implementations of the kernel contract, and the choice between them."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import cast

import torch
from torch import Tensor

from simkernels.backends.contract import Backend

NAMES = ("reference", "cpu", "triton")
_DEFAULT_FOR_DEVICE = {"cpu": "cpu", "cuda": "triton"}

_KEY = "simkernels_backend"
_chosen: ContextVar[str | None] = ContextVar(_KEY, default=None)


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
    outer = _shared_choice()
    _share_choice(name)
    try:
        with on_backend(name):
            yield
    finally:
        _share_choice(outer)


@contextlib.contextmanager
def on_backend(name: str | None) -> Iterator[None]:
    """`use_backend` for a block that starts no backward pass on another thread."""
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def _share_choice(name: str | None) -> None:
    """CUDA's backward threads see no ContextVar, but get torch's own state from their caller."""
    if name is None and hasattr(torch._C, "_remove_obj_from_tls"):  # older torch cannot
        torch._C._remove_obj_from_tls(_KEY)
    else:
        torch._C._stash_obj_in_tls(_KEY, name)


def _shared_choice() -> str | None:
    return torch._C._get_obj_in_tls(_KEY) if torch._C._is_key_in_tls(_KEY) else None


def choice() -> str | None:
    """The backend that was asked for, or None if a tensor's device decides."""
    name = _chosen.get()
    is_in_backward = name is None and torch._C._current_graph_task_id() >= 0
    return _shared_choice() if is_in_backward else name


def backend_for(tensor: Tensor) -> Backend:
    name = choice()
    if name is None:
        return _default("cpu" if tensor.is_cpu else tensor.device.type)
    backend = _load(name)
    if not backend.takes(tensor):
        raise ValueError(
            f"The {name!r} backend cannot run a tensor on {tensor.device}. Move the tensor, or "
            "leave use_backend out so that its device decides."
        )
    return backend


def name_of(backend: Backend) -> str:
    return backend.__name__.rpartition(".")[2]


def is_on_trial(tensor: Tensor) -> bool:
    """Whether it goes to Triton with nobody having asked, so that `reference` may take over."""
    device_type = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else ""
    return _DEFAULT_FOR_DEVICE.get(device_type) == "triton" and not choice()
