"""Loads the C++ kernels."""

import torch

try:
    import simkernels.backends.cpu._kernels as extension
except ModuleNotFoundError as error:
    raise ImportError(
        "its C++ kernels were not built. Install GCC or Clang, then install simkernels again."
    ) from error

# Symbols are found through a library's dependencies too, and libtorch_cpu is one of these.
extension.connect(torch._C.__file__)
KERNELS = {torch.float32: extension.float32, torch.float64: extension.float64}

__all__ = ["KERNELS", "extension"]
