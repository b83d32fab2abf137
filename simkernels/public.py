"""The names of `simkernels` itself. Importing them loads torch and registers our ops."""

from simkernels import ops, score
from simkernels.backends import use_backend
from simkernels.forking import release_threads_at_forks
from simkernels.functions import (
    CovarianceLogDet,
    FacilityLocation,
    GraphCut,
    LogDet,
    SaturatedCoverage,
    SetFunction,
)
from simkernels.losses import (
    DistributedLoss,
    FacilityLocationLoss,
    GraphCutLoss,
    InfoNCELoss,
    LogDetLoss,
    MemoryBank,
    SIMLoss,
    SupConLoss,
)
from simkernels.measures import (
    mutual_information,
    set_mutual_information,
    total_correlation,
    total_information,
)
from simkernels.selection import Selection, select
from simkernels.similarity import RBF, Cosine, Dot, ShiftedEuclidean, Similarity

__all__ = [
    "RBF",
    "Cosine",
    "CovarianceLogDet",
    "DistributedLoss",
    "Dot",
    "FacilityLocation",
    "FacilityLocationLoss",
    "GraphCut",
    "GraphCutLoss",
    "InfoNCELoss",
    "LogDet",
    "LogDetLoss",
    "MemoryBank",
    "SIMLoss",
    "SaturatedCoverage",
    "Selection",
    "SetFunction",
    "ShiftedEuclidean",
    "Similarity",
    "SupConLoss",
    "mutual_information",
    "ops",
    "score",
    "select",
    "set_mutual_information",
    "total_correlation",
    "total_information",
    "use_backend",
]

release_threads_at_forks()
