"""Peak extra memory of one call.

On the CPU this is resident memory, because torch's own counters miss what the extension and
BLAS allocate. It needs Linux and glibc.
"""

from __future__ import annotations

import ctypes
import platform
import re
from collections.abc import Callable
from pathlib import Path

import torch


def peak_extra_bytes(step: Callable[[], object], device: str) -> int | None:
    """How far memory rises above its present level during `step`, or None if we cannot tell."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    if device != "cpu" or platform.libc_ver()[0] != "glibc":
        return None
    # Freed pages that stay resident would be reused without showing as growth.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    step()
    return max(0, _status_bytes("VmHWM") - before)


def _status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
