"""Which classes are loose, rare or crowded, which pairs overlap, and which rows are odd."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.analysis.report.classifier import classify
from simkernels.analysis.report.copies import find_copies
from simkernels.analysis.report.inputs import labelled_rows
from simkernels.analysis.report.listings import Listings, Outlier, Suspect
from simkernels.analysis.report.modes import nearest_mode_overlaps
from simkernels.analysis.report.moments import Moments, mahalanobis_separations, separations
from simkernels.analysis.report.result import (
    FEW_ROWS,
    ClassFigures,
    GeometryReport,
    PairFigures,
    crowding_limit,
)
from simkernels.analysis.report.search import Search
from simkernels.batch import Floats, Integers
from simkernels.ops import pairwise_distances

__all__ = ["ClassFigures", "GeometryReport", "Outlier", "PairFigures", "Suspect", "geometry_report"]

COLLAPSED, LOOSE = 0.25, 1.5  # of the typical spread
RARE = 0.2  # of the mean count
# The larger of two classes that coincide keeps its rows. But it takes those of the other.
ENGULFED = 0.5
_POINT = 1e-4  # of the usual distance to the nearest class: a smaller spread is no spread
_TAU_RANGE = 1e12  # times the typical spread, either way: squared distances then fit in float32


def geometry_report(
    embeddings: Any, labels: Any, *, tau: float | None = None, normalize: bool = False
) -> GeometryReport:
    """Describe each class and each pair of classes, and find the rows that need a look.

    `embeddings` is a tensor or an array, [N, d] or [B, views, d]. `labels` holds a number, a word
    or any hashable value for each sample; -100 drops it. `tau` is the distance at which rows stop
    being similar, by default the spread of the typical class. `normalize` scales the rows to unit
    length first, as the losses do.
    """
    tau = None if tau is None else checks.positive("tau", tau)
    rows = labelled_rows(embeddings, labels, checks.flag("normalize", normalize))
    names, unit = rows.names, rows.unit
    moments = Moments(rows)
    variances = moments.variances()
    spreads, single = variances.sqrt(), moments.counts < 2
    typical = _typical_spread(spreads, moments.means)
    scale = typical if tau is None else tau / unit
    if not 1 / _TAU_RANGE <= scale / typical <= _TAU_RANGE:
        raise ValueError(
            f"tau must be within a factor of {_TAU_RANGE:g} of the typical class's spread, "
            f"{typical * unit:.4g}, but got {tau:g}."
        )
    with torch.autocast("cpu", enabled=False):  # These work in float32.
        search = Search(rows)
        neighbours = search.neighbours()
        nearest, copies = search.nearest(neighbours), find_copies(search, neighbours, typical)
        verdicts = classify(moments, search, neighbours, copies.originals(rows))
    listings = Listings.of(rows, verdicts, nearest, copies)
    confusion = _tally(rows.classes, verdicts.given, len(names))
    # Where classes take equally many rows, or none, the usual runner-up is the neighbour.
    rivals = confusion * (len(rows) + 1) + _tally(rows.classes, verdicts.suggested, len(names))
    np.fill_diagonal(rivals, -1)

    def matrix(overlaps: Tensor) -> Floats:
        return overlaps.fill_diagonal_(1).masked_fill(single | single[:, None], torch.nan).numpy()

    gaps = separations(moments.means, variances, moments.counts)
    overlaps = {
        "centroid": matrix((-gaps / (2 * scale**2)).exp()),
        # LogDetMI falls as -log(1 + M / 4) with the Mahalanobis separation M.
        "covariance": matrix(1 / (1 + mahalanobis_separations(moments) / 4)),
        "nearest_mode": matrix(nearest_mode_overlaps(moments, scale)),
    }
    taken = confusion.T / rows.groups.counts  # [a, b]: the share of b's rows that a takes
    engulfs = np.all([figure > ENGULFED for figure in (taken, *overlaps.values())], axis=0)
    lost = moments.counts - torch.tensor(confusion.diagonal())
    per_class = zip(
        names,
        rows.groups.counts.tolist(),
        _optional(spreads * unit, single),
        _optional(spreads / typical, single),
        _optional(moments.dimensions(), moments.counts < FEW_ROWS),
        _optional(lost / moments.counts, single),
        rivals.argmax(axis=1).tolist(),
        strict=True,
    )
    mean_count, limit = len(rows) / len(names), crowding_limit(confusion)
    classes = tuple(
        ClassFigures(
            label=name,
            count=count,
            few_rows=count < FEW_ROWS,
            spread=spread,
            relative_spread=relative,
            dimensions=dimensions,
            crowding=crowding,
            neighbour=names[rival],
            findings=_findings(
                relative, count / mean_count, engulfs[own, rival] or (crowding or 0) > limit
            ),
        )
        for own, (name, count, spread, relative, dimensions, crowding, rival) in enumerate(
            per_class
        )
    )
    return GeometryReport(
        rows=len(rows),
        ignored_rows=len(rows.source) * rows.views - len(rows),
        width=rows.width,
        tau=scale * unit,
        classes=classes,
        **overlaps,
        confusion=confusion,
        _listings=listings,
    )


def _tally(classes: Tensor, others: Tensor, size: int) -> Integers:
    return (classes * size + others).bincount(minlength=size**2).view(size, size).numpy()


def _typical_spread(spreads: Tensor, means: Tensor) -> float:
    """The median over classes that are more than a point; if none is, the gap between classes."""
    distances = pairwise_distances(means)
    nearest = distances.masked_fill(distances == 0, torch.inf).amin(dim=1)
    gap = float(nearest.median().nan_to_num(posinf=0.0))
    extended = spreads[spreads > _POINT * gap]
    if not len(extended) and not gap:
        raise ValueError("all the rows are equal, so there is no geometry to report.")
    return float(extended.quantile(0.5)) if len(extended) else gap


def _optional(figures: Tensor, lacking: Tensor) -> list[float | None]:
    return [None if no else x for x, no in zip(figures.tolist(), lacking.tolist(), strict=True)]


def _findings(spread: float | None, count: float, is_crowded: bool) -> tuple[str, ...]:
    tests = {
        "collapsed": spread is not None and spread < COLLAPSED,
        "loose": spread is not None and spread > LOOSE,
        "rare": count < RARE,
        "crowded": is_crowded,
    }
    return tuple(finding for finding, holds in tests.items() if holds)
