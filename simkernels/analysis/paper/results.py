"""What an experiment gives: our numbers, each with the paper's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simkernels.batch import Floats, Integers

TITLE = (
    "Understanding Submodular Information Measure Based Objectives for Representation Learning: "
    "A Variance and Separation Perspective"
)


class Compared(NamedTuple):
    """A column of a table, or a single number."""

    ours: Floats
    paper: Floats
    spec: str  # for format(), with the paper's precision


def compared(ours: ArrayLike, paper: ArrayLike, spec: str) -> Compared:
    return Compared(np.asarray(ours, np.float64), np.asarray(paper, np.float64), spec)


def derived(formula: Callable[..., Any], *columns: Compared, spec: str) -> Compared:
    """One formula, applied to our columns and to the paper's."""
    ours, paper, _ = zip(*columns, strict=True)
    return compared(formula(*ours), formula(*paper), spec)


def correlation(first: Compared, second: Compared) -> Compared:
    return derived(lambda x, y: np.corrcoef(x, y)[0, 1], first, second, spec=".3f")


@dataclass(frozen=True)
class Table:
    varied: str
    settings: Sequence[float] | Sequence[str]  # one for each row
    columns: dict[str, Compared]

    def __getitem__(self, name: str) -> Compared:
        return self.columns[name]


class Sample(NamedTuple):
    rows: Floats  # [N, d]
    labels: Integers  # [N]


@dataclass(frozen=True)
class Result:
    claim: str
    setup: str
    own_setup: bool  # False where the set-up was recovered from the paper's numbers
    tables: dict[int, Table]  # by the paper's table number
    findings: dict[str, Compared]
    samples: dict[str, Sample] = field(default_factory=dict)  # the data, where it can be drawn
    note: str = ""
