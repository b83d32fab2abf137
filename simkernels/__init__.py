"""Submodular information measures and losses for PyTorch, on fused kernels."""

import importlib.util
import os
import sys
from typing import TYPE_CHECKING

__version__ = "0.1.0"


def _is_the_command() -> bool:
    program = os.path.splitext(os.path.basename(sys.argv[0]))[0] if sys.argv else ""
    return program == __name__ or (program == "-m" and __name__ in sys.orig_argv)


# The command must answer --help without torch. A program gets everything at once, since loading an
# exported graph needs our ops registered, and an import is unsafe inside torch.compile or a fork.
if TYPE_CHECKING or not _is_the_command():
    from simkernels.public import *  # noqa: F403
    from simkernels.public import __all__ as __all__
else:

    def __getattr__(name: str) -> object:
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        return getattr(importlib.import_module(f"{__name__}.public"), name)
