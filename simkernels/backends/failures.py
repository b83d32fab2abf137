"""A kernel that cannot start, and the warning that a call has left the kernels for plain torch."""

import importlib.metadata
import warnings

import torch

_reported: set[str] = set()


class LaunchError(RuntimeError):
    """Triton could not compile, load or start a kernel."""


def is_out_of_memory(error: Exception) -> bool:
    """That is no fault of a kernel, and callers may be waiting to catch it."""
    is_named = any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))
    return is_named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def warn_of_fallback(call: str, device: torch.device, reason: str) -> None:
    """Once for each reason, since a machine with no C compiler fails every call alike."""
    if reason in _reported:
        return
    _reported.add(reason)
    warnings.warn(
        f"simkernels is running {call} on its slower 'reference' backend, because the 'triton' "
        f"backend failed on {describe_device(device)}: {reason}. Please report this warning, with "
        "the output of `simkernels check`.",
        stacklevel=2,
    )


def describe_device(device: torch.device) -> str:
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = "unknown"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    return f"{name} (torch {torch.__version__}, Triton {triton})"
