"""Our values, and the literal formulas that judge them, agree with submodlib's."""

import json
from pathlib import Path

import literal
import pytest
import torch

import simkernels as sk

PEER = json.loads((Path(__file__).parent / "peer_values" / "submodlib.json").read_text())
Z, LABELS = torch.tensor(PEER["embeddings"]), torch.tensor(PEER["labels"])
RBF = sk.RBF(tau=PEER["tau"])
FUNCTIONS = {
    "graph_cut": sk.GraphCut(RBF, lam=PEER["lam"]),
    "facility_location": sk.FacilityLocation(RBF),
    "log_det": sk.LogDet(RBF, jitter=PEER["jitter"]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_per_class_values_match_submodlib(backend, name):
    got = sk.total_information(FUNCTIONS[name], Z.to(backend.device), LABELS, per_class=True)
    assert got.tolist() == pytest.approx(PEER["per_class"][name], abs=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_literal_formulas_match_submodlib(name):
    got = literal.total_information(FUNCTIONS[name], Z, LABELS, per_class=True)
    assert got.tolist() == pytest.approx(PEER["per_class"][name], abs=1e-4)


@pytest.mark.parametrize(("name", "measure"), [("graph_cut", "gcmi"), ("log_det", "logdetmi")])
def test_the_literal_mutual_information_matches_submodlib(name, measure):
    got = literal.mutual_information(FUNCTIONS[name], Z, LABELS, per_pair=True)
    want = torch.tensor(PEER["per_pair"][measure], dtype=torch.float64)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
