"""The losses, as thin nn.Modules."""

from simkernels.losses.sim import SIMLoss
from simkernels.losses.training import FacilityLocationLoss, GraphCutLoss, LogDetLoss

__all__ = ["FacilityLocationLoss", "GraphCutLoss", "LogDetLoss", "SIMLoss"]
