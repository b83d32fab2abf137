"""The six experiments of the paper named in `TITLE`, as data. docs/paper.md describes them."""

import numpy as np

from simkernels.analysis.paper.between import mahalanobis, overlap, separation
from simkernels.analysis.paper.results import TITLE, Compared, Result, Sample, Table
from simkernels.analysis.paper.within import imbalance, variance, volume

_RUNS = {
    run.__name__: run for run in (variance, volume, imbalance, separation, mahalanobis, overlap)
}
#: In the paper's order.
EXPERIMENTS = tuple(_RUNS)


def check_experiment(name: str) -> str:
    if name not in EXPERIMENTS:
        raise ValueError(f"experiment must be one of {', '.join(EXPERIMENTS)}, but got {name!r}.")
    return name


def run_experiment(name: str, seed: int = 0) -> Result:
    """Our numbers for one of `EXPERIMENTS`, in float64, each with the paper's."""
    return _RUNS[check_experiment(name)](np.random.default_rng(seed))


__all__ = [
    "EXPERIMENTS",
    "TITLE",
    "Compared",
    "Result",
    "Sample",
    "Table",
    "check_experiment",
    "run_experiment",
]
