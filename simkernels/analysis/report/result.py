"""The geometry report as data."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from simkernels.analysis.report.labels import Label, plain
from simkernels.analysis.report.listings import Listings, Outlier, Suspect
from simkernels.batch import Floats, Integers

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
    crowding: float | None  # the share of its rows that the classifier gives to another class
    neighbour: Label  # the class that takes the most of those rows, or else the runner-up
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
    confused: tuple[int, int]  # the rows of the first that go to the second, and the reverse


@dataclass(frozen=True, eq=False)
class GeometryReport:
    """The [K, K] matrices are in the order of `classes`. A class of one row has NaN overlaps.

    A row's number is its index in the embeddings and labels that were passed.
    """

    rows: int
    ignored_rows: int
    width: int
    tau: float
    classes: tuple[ClassFigures, ...]
    centroid: Floats
    covariance: Floats
    nearest_mode: Floats
    confusion: Integers  # [a, b]: the rows of class a that the classifier gives to b
    _listings: Listings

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

    @property
    def duplicate_distance(self) -> float:
        """Rows that are no farther apart than this are nearly equal."""
        return self._listings.duplicate_distance

    def suspects(self, count: int | None = 20) -> list[Suspect]:
        """The rows most likely mislabelled, worst first. None gives all that score over 0.5."""
        return self._listings.suspects(count)

    def duplicates(self) -> list[list[int]]:
        """Groups of rows that are equal or nearly so: those whose labels differ, then by size."""
        return self._listings.duplicates()

    def outliers(self, count: int | None = 20) -> list[Outlier]:
        """The rows farthest from any other, worst first. None gives all that stand out."""
        return self._listings.outliers(count)

    def pair(self, first: object, second: object) -> PairFigures:
        return self._pair(self._index(first), self._index(second))

    def ranked_classes(self) -> list[ClassFigures]:
        """The classes that most need a look come first."""

        def concern(figures: ClassFigures) -> float:
            # Each term is about 1 where it becomes a finding.
            odd_spread = abs(np.log(max(_or(figures.relative_spread, 1.0), 0.1))) / np.log(2)
            total = len(figures.findings) * 10 + 4 * _or(figures.crowding, 0.0) + odd_spread
            # The figures of a few rows are too rough to lead the list.
            return float(total / 2.5 if figures.few_rows else total)

        return sorted(self.classes, key=concern, reverse=True)

    def ranked_pairs(self, top: int = 20, by: str | None = None) -> list[PairFigures]:
        """The pairs that overlap most, by one of `OVERLAPS` or else by the mean of the three.

        By "confusion", those that exchange the most rows come first, and that mean settles ties.
        """
        if by not in (None, *(orders := (*OVERLAPS, "confusion"))):
            raise ValueError(f"by must be None or one of {orders}, but got {by!r}.")
        firsts, seconds = np.triu_indices(len(self.classes), 1)
        names = [by] if by in OVERLAPS else OVERLAPS
        scores = np.mean([getattr(self, name)[firsts, seconds] for name in names], axis=0)
        if by == "confusion":
            scores += 2 * (self.confusion + self.confusion.T)[firsts, seconds]
        best = np.argsort(-scores, kind="stable")[: min(top, np.isfinite(scores).sum())]
        return [self._pair(firsts[place], seconds[place]) for place in best]

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, numbers and text, with None for NaN."""
        sizes = {name: getattr(self, name) for name in ("rows", "ignored_rows", "width", "tau")}
        return sizes | {
            "classes": [asdict(figures) for figures in self.classes],
            "top_pairs": [asdict(pair) for pair in self.ranked_pairs(100)],
            "overlaps": {name: _listed(getattr(self, name)) for name in OVERLAPS},
            "confusion": self.confusion.tolist(),
            "suspects": [asdict(suspect) for suspect in self.suspects(None)],
            "duplicates": self.duplicates(),
            "outliers": [asdict(outlier) for outlier in self.outliers(None)],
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
        return PairFigures(
            one.label,
            other.label,
            counts=(one.count, other.count),
            few_rows=one.few_rows or other.few_rows,
            confused=(int(self.confusion[a, b]), int(self.confusion[b, a])),
            **{name: float(getattr(self, name)[a, b]) for name in OVERLAPS},
        )


def crowding_limit(confusion: Integers) -> float:
    """A class that loses more of its rows is crowded. In a hard task, every class loses many."""
    return float(np.clip(1.5 * (1 - confusion.trace() / confusion.sum()), 0.25, 0.5))


def _or(figure: float | None, default: float) -> float:
    return default if figure is None else figure


def _listed(matrix: Floats) -> list[list[float | None]]:
    return [[None if math.isnan(x) else x for x in row] for row in matrix.round(6).tolist()]
