"""The geometry report as data."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from simkernels.analysis.report.labels import Label, plain
from simkernels.batch import Floats

OVERLAPS = ("centroid", "covariance", "nearest_mode")
FEW_ROWS = 10  # A smaller class is marked: its figures are rough, and some cannot be had at all.


@dataclass(frozen=True)
class ClassFigures:
    """A figure is None if the class has too few rows to give it at all."""

    label: Label
    count: int
    few_rows: bool
    spread: float | None  # root mean square distance from the class's true mean
    relative_spread: float | None  # spread / that of the typical class
    dimensions: float | None  # how many directions the class varies in
    crowding: float | None  # the share of its rows that lie nearer to another class
    neighbour: Label  # the class that takes the most of those rows, or else the nearest
    findings: tuple[str, ...]  # of "collapsed", "loose", "rare" and "crowded"


@dataclass(frozen=True)
class PairFigures:
    """Each overlap runs from 0, far apart, to 1, not told apart."""

    first: Label
    second: Label
    counts: tuple[int, int]
    few_rows: bool
    centroid: float
    covariance: float
    nearest_mode: float


@dataclass(frozen=True, eq=False)
class GeometryReport:
    """The [K, K] overlaps are in the order of `classes`, and NaN for a class of one row."""

    rows: int
    ignored_rows: int
    width: int
    tau: float
    classes: tuple[ClassFigures, ...]
    centroid: Floats
    covariance: Floats
    nearest_mode: Floats

    def __getitem__(self, label: object) -> ClassFigures:
        return self.classes[self._index(label)]

    def __iter__(self) -> Iterator[Label]:
        """The labels, as a dictionary gives its keys."""
        return (figures.label for figures in self.classes)

    def __len__(self) -> int:
        return len(self.classes)

    def __contains__(self, label: object) -> bool:
        try:
            self._index(label)
        except KeyError:
            return False
        return True

    def __repr__(self) -> str:
        return f"GeometryReport({self.rows} rows, {len(self.classes)} classes, tau={self.tau:.4g})"

    def pair(self, first: object, second: object) -> PairFigures:
        return self._pair(self._index(first), self._index(second))

    def ranked_classes(self) -> list[ClassFigures]:
        """The classes that most need a look come first."""

        def concern(figures: ClassFigures) -> float:
            # Each term is about 1 where it becomes a finding.
            odd_spread = abs(np.log(max(_or(figures.relative_spread, 1.0), 0.1))) / np.log(2)
            return float(len(figures.findings) * 10 + 4 * _or(figures.crowding, 0.0) + odd_spread)

        return sorted(self.classes, key=concern, reverse=True)

    def ranked_pairs(self, top: int = 20, by: str | None = None) -> list[PairFigures]:
        """The pairs that overlap most, by one of `OVERLAPS` or else by the mean of the three."""
        if by is not None and by not in OVERLAPS:
            raise ValueError(f"by must be None or one of {OVERLAPS}, but got {by!r}.")
        firsts, seconds = np.triu_indices(len(self.classes), 1)
        scores = sum(getattr(self, name)[firsts, seconds] for name in ([by] if by else OVERLAPS))
        best = np.argsort(-scores, kind="stable")[: min(top, np.isfinite(scores).sum())]
        return [self._pair(firsts[place], seconds[place]) for place in best]

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, numbers and text, with None for NaN."""
        sizes = {name: getattr(self, name) for name in ("rows", "ignored_rows", "width", "tau")}
        return sizes | {
            "classes": [asdict(figures) for figures in self.classes],
            "top_pairs": [asdict(pair) for pair in self.ranked_pairs(100)],
            "overlaps": {name: _listed(getattr(self, name)) for name in OVERLAPS},
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def _index(self, label: object) -> int:
        try:
            return list(self).index(plain(label))
        except (ValueError, RuntimeError):  # The second is from a tensor of several labels.
            raise KeyError(label) from None

    def _pair(self, a: int, b: int) -> PairFigures:
        one, other = self.classes[a], self.classes[b]
        overlaps = (float(getattr(self, name)[a, b]) for name in OVERLAPS)
        few_rows = one.few_rows or other.few_rows
        return PairFigures(one.label, other.label, (one.count, other.count), few_rows, *overlaps)


def _or(figure: float | None, default: float) -> float:
    return default if figure is None else figure


def _listed(matrix: Floats) -> list[list[float | None]]:
    return [[None if math.isnan(x) else x for x in row] for row in matrix.round(6).tolist()]
