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


INFORMATIONS = {
    "gcmi": FUNCTIONS["graph_cut"],
    "flqmi": FUNCTIONS["facility_location"],
    "flvmi": sk.FacilityLocation(RBF, mi="flvmi"),
    "logdetmi": FUNCTIONS["log_det"],
}


@pytest.mark.parametrize("name", INFORMATIONS)
def test_pair_values_match_submodlib(backend, name):
    want = torch.tensor(PEER["per_pair"][name], dtype=torch.float64)
    for measures in (sk, literal):
        got = measures.mutual_information(
            INFORMATIONS[name], Z.to(backend.device), LABELS, per_pair=True
        )
        torch.testing.assert_close(got.cpu().double(), want, rtol=0, atol=1e-4)
