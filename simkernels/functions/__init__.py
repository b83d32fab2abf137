"""The set functions, one to a file."""

from simkernels.functions.base import SetFunction
from simkernels.functions.covariance_logdet import CovarianceLogDet
from simkernels.functions.facility_location import FacilityLocation
from simkernels.functions.graph_cut import GraphCut
from simkernels.functions.logdet import LogDet
from simkernels.functions.saturated_coverage import SaturatedCoverage

__all__ = [
    "CovarianceLogDet",
    "FacilityLocation",
    "GraphCut",
    "LogDet",
    "SaturatedCoverage",
    "SetFunction",
]
