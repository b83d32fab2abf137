"""Which classes are loose, collapsed, rare or crowded, and which pairs overlap."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.analysis.report.inputs import labelled_batch
from simkernels.analysis.report.moments import Moments, mahalanobis_separations, separations
from simkernels.analysis.report.neighbours import find_neighbours
from simkernels.analysis.report.result import FEW_ROWS, ClassFigures, GeometryReport, PairFigures
from simkernels.batch import Floats
from simkernels.ops import pairwise_distances

__all__ = ["ClassFigures", "GeometryReport", "PairFigures", "geometry_report"]

COLLAPSED, LOOSE = 0.25, 1.5  # of the typical spread
RARE = 0.2  # of the mean count
CROWDED = 0.25
# A few rows that happen to lie close together hide their crowding, but not their overlaps.
ENGULFED = 0.5
_POINT = 1e-4  # of the usual distance to the nearest class: a smaller spread is no spread
_TAU_RANGE = 1e12  # times the typical spread, either way: squared distances then fit in float32


def geometry_report(
    embeddings: Any, labels: Any, *, tau: float | None = None, normalize: bool = False
) -> GeometryReport:
    """Describe each class and each pair of classes by figures that do not depend on their sizes.

    `embeddings` is a tensor or an array, [N, d] or [B, views, d]. `labels` holds a number, a word
    or any hashable value for each sample; -100 drops it. `tau` is the distance at which rows stop
    being similar, by default the spread of the typical class. `normalize` scales the rows to unit
    length first, as the losses do.
    """
    tau = None if tau is None else checks.positive("tau", tau)
    batch, names, ignored = labelled_batch(embeddings, labels, checks.flag("normalize", normalize))
    # Working near 1 keeps fourth powers in range. A power of two rounds nothing.
    unit = 2.0 ** (math.frexp(batch.rows.abs().max())[1] - 1)
    batch.rows /= unit
    moments = Moments.of(batch)
    variances = moments.variances()
    spreads, single = variances.sqrt(), moments.counts < 2
    typical = _typical_spread(spreads, moments.means)
    scale = typical if tau is None else tau / unit
    if not 1 / _TAU_RANGE <= scale / typical <= _TAU_RANGE:
        raise ValueError(
            f"tau must be within a factor of {_TAU_RANGE:g} of the typical class's spread, "
            f"{typical * unit:.4g}, but got {tau:g}."
        )
    neighbours = find_neighbours(batch.rows, moments, scale)

    def matrix(overlaps: Tensor) -> Floats:
        return overlaps.fill_diagonal_(1).masked_fill(single | single[:, None], torch.nan).numpy()

    gaps = separations(moments.means, variances, moments.counts)
    overlaps = {
        "centroid": matrix((-gaps / (2 * scale**2)).exp()),
        # LogDetMI falls as -log(1 + M / 4) with the Mahalanobis separation M.
        "covariance": matrix(1 / (1 + mahalanobis_separations(moments) / 4)),
        "nearest_mode": matrix(neighbours.overlaps()),
    }
    engulfed = np.all([overlap > ENGULFED for overlap in overlaps.values()], axis=0)
    per_class = zip(
        names,
        batch.groups.counts.tolist(),
        _optional(spreads * unit, single),
        _optional(spreads / typical, single),
        _optional(moments.dimensions(), moments.counts < FEW_ROWS),
        _optional(neighbours.crowding(), single),
        neighbours.nearest_classes().tolist(),
        strict=True,
    )
    mean_count = len(batch.rows) / len(names)
    classes = tuple(
        ClassFigures(
            label=name,
            count=count,
            few_rows=count < FEW_ROWS,
            spread=spread,
            relative_spread=relative,
            dimensions=dimensions,
            crowding=crowding,
            neighbour=names[nearest],
            findings=_findings(relative, count / mean_count, crowding, engulfed[own, nearest]),
        )
        for own, (name, count, spread, relative, dimensions, crowding, nearest) in enumerate(
            per_class
        )
    )
    return GeometryReport(
        rows=len(batch.rows),
        ignored_rows=ignored,
        width=batch.rows.shape[1],
        tau=scale * unit,
        classes=classes,
        **overlaps,
    )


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


def _findings(
    spread: float | None, count: float, crowding: float | None, engulfed: bool
) -> tuple[str, ...]:
    tests = {
        "collapsed": spread is not None and spread < COLLAPSED,
        "loose": spread is not None and spread > LOOSE,
        "rare": count < RARE,
        "crowded": engulfed or (crowding is not None and crowding > CROWDED),
    }
    return tuple(finding for finding, holds in tests.items() if holds)
