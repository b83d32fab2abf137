"""The losses, as thin nn.Modules."""

from simkernels.losses.bank import MemoryBank
from simkernels.losses.distributed import DistributedLoss
from simkernels.losses.infonce import InfoNCELoss
from simkernels.losses.sim import SIMLoss
from simkernels.losses.supcon import SupConLoss
from simkernels.losses.training import FacilityLocationLoss, GraphCutLoss, LogDetLoss

__all__ = [
    "DistributedLoss",
    "FacilityLocationLoss",
    "GraphCutLoss",
    "InfoNCELoss",
    "LogDetLoss",
    "MemoryBank",
    "SIMLoss",
    "SupConLoss",
]
