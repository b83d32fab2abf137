"""The rows that need a look: suspects, duplicates and outliers."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from simkernels import checks
from simkernels.analysis.report.classifier import Verdicts
from simkernels.analysis.report.copies import Copies
from simkernels.analysis.report.inputs import LabelledRows
from simkernels.analysis.report.labels import Label
from simkernels.batch import Floats, Integers, group


@dataclass(frozen=True, slots=True)
class Suspect:
    row: int
    label: Label
    suggested: Label
    score: float  # from 0 to 1: roughly the chance that the label is wrong


@dataclass(frozen=True, slots=True)
class Outlier:
    row: int
    label: Label
    distance: float  # to the nearest other row
    score: float  # that distance over the median row's


@dataclass(frozen=True, eq=False)
class Listings:
    """A few numbers for each place, from which the lists are made. It keeps no embeddings."""

    names: list[Label]
    samples: Integers
    classes: Integers
    suggested: Integers
    log_odds: Floats
    nearest: Floats  # the distance to another row
    copies: Integers  # a number that duplicates share
    duplicate_distance: float

    @classmethod
    def of(cls, rows: LabelledRows, verdicts: Verdicts, nearest: Floats, copies: Copies) -> Self:
        return cls(
            rows.names,
            rows.samples,
            rows.classes.numpy(),
            verdicts.suggested.numpy(),
            verdicts.log_odds.double().numpy(),
            nearest,
            copies.numbers,
            copies.distance,
        )

    def suspects(self, count: int | None) -> list[Suspect]:
        places = self._worst(self.log_odds, count, 0.0)
        labels, suggested = self._named(self.classes[places]), self._named(self.suggested[places])
        scores = expit(self.log_odds[places]).tolist()
        return list(map(Suspect, self.samples[places].tolist(), labels, suggested, scores))

    def outliers(self, count: int | None) -> list[Outlier]:
        apart = self.nearest[self.nearest > self.duplicate_distance]
        median, high = np.quantile(apart, [0.5, 0.9]) if len(apart) else (math.inf, math.inf)
        # Tukey's fence, from the upper half alone: rows with close kin stretch the lower one.
        fence = high + 1.5 * (high - median) if len(apart) else math.inf
        places = self._worst(self.nearest, count, fence)
        labels, distances = self._named(self.classes[places]), self.nearest[places]
        figures = distances.tolist(), (distances / median).tolist()
        return list(map(Outlier, self.samples[places].tolist(), labels, *figures))

    def duplicates(self) -> list[list[int]]:
        _, places = np.unique(self.samples, return_index=True)
        places = places[np.bincount(self.copies[places])[self.copies[places]] > 1]
        order, groups = group(self.copies[places])
        parts = np.split(places[order], groups.offsets[1:-1]) if len(places) else []
        parts.sort(key=lambda p: (not np.ptp(self.classes[p]), -len(p), self.samples[p[0]]))
        return [self.samples[part].tolist() for part in parts]

    def _named(self, classes: Integers) -> list[Label]:
        return [self.names[index] for index in classes.tolist()]

    def _worst(self, scores: Floats, count: int | None, threshold: float) -> Integers:
        """The places of the highest scores, or of all over the threshold; one for each sample."""
        if count is not None:
            count, threshold = checks.whole_number("count", count), -math.inf
        order = np.lexsort((self.samples, -scores))
        order = order[scores[order] > threshold]
        firsts = np.unique(self.samples[order], return_index=True)[1]
        return order[np.sort(firsts)][:count]
