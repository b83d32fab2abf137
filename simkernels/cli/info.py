"""`simkernels info`."""

from __future__ import annotations

import platform

import typer


def environment() -> dict[str, str]:
    """What a bug report or a benchmark needs to say about this installation."""
    import numpy
    import torch

    import simkernels

    facts = {
        "simkernels": simkernels.__version__,
        "torch": str(torch.__version__),
        "numpy": numpy.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "backends": ", ".join(simkernels.backends.available()),
    }
    try:
        from simkernels.backends import cpu
    except ImportError:
        facts["instruction set"] = "none: reinstall with a C++ compiler to get the CPU kernels"
    else:
        choices = ", ".join(cpu.instruction_sets())
        facts["instruction set"] = f"{cpu.instruction_set()} (this machine runs {choices})"
    return facts


def run() -> None:
    """Print the versions, the backends and the instruction set in use."""
    import torch

    facts = {**environment(), "threads": str(torch.get_num_threads())}
    width = max(map(len, facts))
    for name, value in facts.items():
        typer.echo(f"{name:<{width}}  {value}")
