"""The geometry of labelled embeddings, in classical terms."""

from simkernels.analysis.classical import (
    generalized_variance,
    mahalanobis_separation,
    mean_separation,
    nearest_mode_coverage,
    within_class_variance,
)
from simkernels.analysis.report import (
    ClassFigures,
    GeometryReport,
    Outlier,
    PairFigures,
    Suspect,
    geometry_report,
)

__all__ = [
    "ClassFigures",
    "GeometryReport",
    "Outlier",
    "PairFigures",
    "Suspect",
    "generalized_variance",
    "geometry_report",
    "mahalanobis_separation",
    "mean_separation",
    "nearest_mode_coverage",
    "within_class_variance",
]
