"""Classify samples that have several views, and split them into common and unique parts."""

from simkernels.ciml.classifier import CIMLClassifier
from simkernels.ciml.loading import Views, load_views
from simkernels.ciml.model import CIML
from simkernels.ciml.view_study import ViewReport, view_report

__all__ = ["CIML", "CIMLClassifier", "ViewReport", "Views", "load_views", "view_report"]
