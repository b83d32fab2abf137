"""The geometry of labelled embeddings, in classical terms."""

from simkernels.analysis.classical import (
    generalized_variance,
    mahalanobis_separation,
    mean_separation,
    nearest_mode_coverage,
    within_class_variance,
)
from simkernels.analysis.report import ClassFigures, GeometryReport, PairFigures, geometry_report

__all__ = [
    "ClassFigures",
    "GeometryReport",
    "PairFigures",
    "generalized_variance",
    "geometry_report",
    "mahalanobis_separation",
    "mean_separation",
    "nearest_mode_coverage",
    "within_class_variance",
]
