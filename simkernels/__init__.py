"""Submodular information measures and losses for PyTorch, on fused kernels."""

from simkernels import ops
from simkernels.backends import use_backend
from simkernels.functions import FacilityLocation, GraphCut, LogDet, SetFunction
from simkernels.losses import FacilityLocationLoss, GraphCutLoss, LogDetLoss, SIMLoss
from simkernels.measures import total_correlation, total_information
from simkernels.similarity import RBF, Cosine, Dot, ShiftedEuclidean, Similarity

__version__ = "0.1.0"

__all__ = [
    "RBF",
    "Cosine",
    "Dot",
    "FacilityLocation",
    "FacilityLocationLoss",
    "GraphCut",
    "GraphCutLoss",
    "LogDet",
    "LogDetLoss",
    "SIMLoss",
    "SetFunction",
    "ShiftedEuclidean",
    "Similarity",
    "ops",
    "total_correlation",
    "total_information",
    "use_backend",
]
