"""Classify samples that have several views, and split them into common and unique parts."""

from simkernels.ciml.classifier import CIMLClassifier
from simkernels.ciml.loading import Views, load_views
from simkernels.ciml.model import CIML

__all__ = ["CIML", "CIMLClassifier", "Views", "load_views"]
