"""Keeps calls working in a forked child.

GNU OpenMP, on which torch and our kernels run, leaves a child the parent's pool without its
threads, and the first parallel call there waits for them for ever. So the pool is released before
a fork. Each process then starts a new one when it needs it.
"""

import ctypes
import os

import torch

_OMP_PAUSE_SOFT = 1  # keeps the settings, such as the number of threads


def release_threads_at_forks() -> None:
    if not hasattr(os, "register_at_fork"):
        return
    # Symbols are found through a library's dependencies too, so this is torch's own OpenMP.
    pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    if pause is not None:
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
