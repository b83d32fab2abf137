"""The set functions, one to a file."""

from simkernels.functions.base import SetFunction
from simkernels.functions.facility_location import FacilityLocation
from simkernels.functions.graph_cut import GraphCut
from simkernels.functions.logdet import LogDet

__all__ = ["FacilityLocation", "GraphCut", "LogDet", "SetFunction"]
