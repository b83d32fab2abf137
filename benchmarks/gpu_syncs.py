"""Counts the times that the host waits for a GPU."""

import warnings
from collections.abc import Callable

import torch


def count_syncs(step: Callable[[], object]) -> int:
    """The waits that torch reports during `step`. It cannot see one inside another library."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)
