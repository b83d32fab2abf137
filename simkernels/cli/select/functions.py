"""The set functions of `simkernels select`, with settings that follow from the rows and k."""

from __future__ import annotations

from enum import StrEnum

import simkernels as sk


class Function(StrEnum):
    FACILITY_LOCATION = "facility-location"
    GRAPH_CUT = "graph-cut"
    LOGDET = "logdet"
    SATURATED_COVERAGE = "saturated-coverage"


# tau, as a share of the usual distance between rows. docs/selection.md says how they were chosen.
_REACH = {Function.GRAPH_CUT: 0.35, Function.LOGDET: 0.5, Function.SATURATED_COVERAGE: 0.25}


def set_function(
    name: Function, distance: float, share: float, is_unit: bool = True, tau: float | None = None
) -> sk.SetFunction:
    """`distance` is the usual one between rows, and `share` is (k + given rows) / N."""
    if name == Function.FACILITY_LOCATION:
        plain = sk.Cosine() if is_unit else sk.ShiftedEuclidean()
        return sk.FacilityLocation(sk.RBF(tau) if tau else plain)
    similarity = sk.RBF(tau or _short(_REACH[name] * distance))
    if name == Function.GRAPH_CUT:
        # With this lam, the best k rows are those of least maximum mean discrepancy from all.
        return sk.GraphCut(similarity, lam=_short(2 * share))
    if name == Function.LOGDET:
        return sk.LogDet(similarity, jitter=1.0)
    # Half of what random picks would give a row, so that most rows do saturate.
    return sk.SaturatedCoverage(similarity, alpha=_short(min(share, 1) / 2))


def _short(value: float) -> float:
    """The command prints its function, for the user to repeat in Python."""
    return float(f"{value:.3g}")
