"""Each pick of `select` against the literal formulas, on every backend."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from literal_greedy import Objective, assert_greedy, similarities

import simkernels as sk
from simkernels.functions import gains

RBF = sk.RBF(1.5)
FUNCTIONS = [
    *(
        function
        for similarity in (sk.Cosine(), sk.Dot(), RBF, sk.ShiftedEuclidean(3.0))
        for function in (sk.FacilityLocation(similarity), sk.GraphCut(similarity, lam=0.3))
    ),
    sk.FacilityLocation(sk.Cosine(), mi="flvmi"),
    sk.FacilityLocation(sk.ShiftedEuclidean(3.0), mi="flvmi"),
    sk.LogDet(RBF),
    sk.LogDet(RBF, jitter=1.0),
    sk.LogDet(sk.Cosine()),
    sk.LogDet(sk.Dot(), jitter=0.5),
    sk.SaturatedCoverage(RBF, alpha=0.1),
]
each_function = pytest.mark.parametrize("f", FUNCTIONS, ids=repr)


def draw(count, width=5, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal((count, width)).astype(dtype)


def select(backend, rows, k, f, **arguments):
    return sk.select(torch.from_numpy(rows).to(backend.device), k, f, **arguments)


@pytest.mark.parametrize("form", ["plain", "query", "given", "both"])
@each_function
def test_every_pick_gains_most(backend, f, form):
    rows = draw(41)
    query = draw(4, seed=1) if form in ("query", "both") else None
    given = draw(3, seed=2) if form in ("given", "both") else None
    picked = select(backend, rows, 9, f, query=query, given=given)
    assert_greedy(picked, f, rows, query, given)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@each_function
def test_all_rows_are_picked_and_duplicates_in_order(target, f, dtype):
    rows = draw(7, dtype=dtype)[np.random.default_rng(0).integers(7, size=19)]
    picked = select(target, rows, len(rows), f)
    assert_greedy(picked, f, rows, tolerance=1e-5 if dtype == np.float32 else 1e-10)


@each_function
def test_scores_and_given_indices_join_the_gains(backend, f):
    rows, scores, taken = draw(30), draw(30, seed=3)[:, 0] / 2, [17, 3, 17]
    picked = select(backend, rows, 8, f, given=taken, scores=scores)
    assert_greedy(picked, f, rows, given=rows[[3, 17]], scores=scores, taken=taken)


@pytest.mark.parametrize("form", ["plain", "query", "both"])
@each_function
def test_the_paths_of_large_inputs_pick_the_same(target, monkeypatch, f, form):
    monkeypatch.setattr(gains, "PIECE_ROWS", 50)
    monkeypatch.setattr(gains, "_FEW_ROWS", 0)
    monkeypatch.setattr(gains, "FEW_COLUMNS", 3)
    monkeypatch.setattr(gains, "FEW_ENTRIES", 0)
    rows, query = draw(70, 9), None if form == "plain" else draw(6, 9, seed=1)
    given = draw(3, 9, seed=2) if form == "both" else None
    assert_greedy(select(target, rows, 12, f, query=query, given=given), f, rows, query, given)


def test_gains_do_not_drift_over_ten_thousand_picks():
    rows = draw(12_000, 8)
    unit = rows / np.linalg.norm(rows.astype(float), axis=1, keepdims=True)
    picks, gains, _ = sk.select(rows, 10_000)
    cover = np.concatenate([(part @ unit[picks[:-1]].T).max(1) for part in np.split(unit, 24)])
    last = sum(
        (unit[p] @ unit.T - cover[p, None]).clip(0).sum(0) for p in np.split(np.arange(12_000), 24)
    )
    assert last[picks[-1]] >= last.max() - 1e-6
    assert gains[-1] == pytest.approx(last[picks[-1]], abs=1e-6)
    assert gains[:-1].sum() == pytest.approx(cover.sum(), rel=1e-7)

    picks, gains, _ = sk.select(rows, 10_000, sk.GraphCut(sk.Cosine(), lam=1.0))
    last = unit @ (unit.sum(0) - 2 * unit[picks[:-1]].sum(0)) - 1
    assert gains[-1] == pytest.approx(last[picks[-1]], abs=1e-4)

    gains = sk.select(rows, 10_000, sk.LogDet(sk.Cosine(), jitter=0.1))
    chosen = unit[gains.indices]
    want = np.linalg.slogdet(chosen.T @ chosen + 0.1 * np.eye(8))[1] + 9992 * np.log(0.1)
    assert gains.gains.sum() == pytest.approx(want, abs=1e-6)


def test_rows_that_tie_by_symmetry_go_to_the_lowest_index(backend):
    angles = np.arange(12) * np.pi / 6
    ring = np.stack([np.cos(angles), np.sin(angles)], 1)
    objective, want = Objective(sk.FacilityLocation(RBF), ring), []
    for _ in range(6):
        values = np.array([objective([*want, row]) for row in range(12)])
        want.append(int(np.argmax(values > values.max() - 1e-12)))
    assert select(backend, ring.astype(np.float32), 6, objective.f).indices.tolist() == want


@pytest.mark.large
def test_copies_of_picked_rows_come_in_order(backend):
    copies = np.tile(draw(3), (300, 1))
    assert select(backend, copies, 8, sk.FacilityLocation(RBF)).indices[3:].tolist() == [
        3,
        4,
        5,
        6,
        7,
    ]


@pytest.mark.parametrize("count", [200, 300])
@pytest.mark.parametrize(
    ("f", "far", "has_query", "given"),
    [
        (sk.FacilityLocation(sk.ShiftedEuclidean(3.0), mi="flvmi"), 7, True, [1, 7]),
        (sk.FacilityLocation(sk.ShiftedEuclidean(3.0)), -1, True, [1]),
        (sk.FacilityLocation(sk.Dot()), 7, False, [1, 7]),
        (sk.GraphCut(sk.Dot(), lam=0.0), 0, False, [1]),
    ],
    ids=repr,
)
def test_one_far_row_does_not_make_the_others_tie(f, far, has_query, given, count):
    """Row -1 is in the query."""
    rows = draw(count + 20, 8)
    rows[far, 0] = 9999
    rows, query = rows[:count], rows[count:] if has_query else None
    objective, before = Objective(f, rows, query), list(given)
    for pick in sk.select(rows, 6, f, query=query, given=given).indices.tolist():
        best = max(objective([*before, row]) for row in range(count) if row not in before)
        before.append(pick)
        assert objective(before) >= best - 1e-3


def test_an_overflow_with_given_rows_is_refused():
    rows = draw(1000, 8)
    rows[7, 0] = 1e20
    with pytest.raises(ValueError, match="overflow"):
        sk.select(rows, 5, sk.FacilityLocation(sk.ShiftedEuclidean(3.0)), given=[1])


@pytest.mark.parametrize("count", [200, 400])
def test_rows_that_cover_only_each_other_tie_in_float64(count):
    rows, similarity = draw(count, 8, dtype=np.float64), sk.RBF(2.0)
    s, picks = (
        similarities(similarity, rows, rows),
        sk.select(rows, count // 2, sk.FacilityLocation(similarity)).indices,
    )
    for step in range(1, len(picks)):
        added = (s - s[:, picks[:step].numpy()].max(1, keepdims=True)).clip(0).sum(0)
        assert picks[step] == (added > added.max() - 1e-13).argmax()


def test_tight_clusters_far_from_the_origin_keep_their_digits(backend):
    rows = (1000 * draw(3)[np.arange(30) % 3] + draw(30, seed=1)).astype(np.float32)
    for f in (sk.FacilityLocation(RBF), sk.GraphCut(RBF), sk.LogDet(RBF)):
        assert_greedy(select(backend, rows, 9, f), f, rows)


@pytest.mark.parametrize("similarity", [sk.Cosine(), sk.Dot(), RBF], ids=repr)
def test_counts_are_the_rows_most_similar_to_each_pick(backend, similarity):
    rows = draw(60)
    picked = select(backend, rows, 7, sk.GraphCut(similarity))
    nearest = similarities(similarity, rows, rows[picked.indices.cpu()]).argmax(1)
    assert picked.counts.tolist() == np.bincount(nearest, minlength=7).tolist()


@pytest.mark.parametrize(
    ("k", "want"), [(2, [1, 1, 0]), (3, [1, 1, 1]), (13, [8, 4, 1]), (39, [28, 10, 1])]
)
def test_each_class_gets_its_share_from_its_own_rows(k, want):
    labels = np.random.default_rng(0).permutation(["a"] * 29 + ["b"] * 10 + ["c", "-100"])
    rows, f = draw(41), sk.FacilityLocation(RBF)
    rows[labels == "-100"] = np.nan
    picked = sk.select(rows, k, f, labels=labels)
    assert [(labels[picked.indices] == name).sum() for name in "abc"] == want
    for name in "abc":
        members, own = np.flatnonzero(labels == name), labels[picked.indices] == name
        local = torch.from_numpy(members.searchsorted(picked.indices[own].numpy()))
        assert_greedy(sk.Selection(local, picked.gains[own], None), f, rows[members])
        assert picked.counts[own].sum() == len(members) * own.any()


PEERS = json.loads((Path(__file__).parent / "peer_values" / "selection.json").read_text())


@pytest.mark.parametrize("case", PEERS["cases"], ids=lambda c: f"{c['library']}-{c['function']}")
def test_the_picks_are_those_of_apricot_and_submodlib(case):
    rows = np.float32(PEERS["rows"])
    f = getattr(sk, case["function"])(sk.RBF(PEERS["tau"]), **case["settings"])
    others = {case["role"]: rows[60:]} if case["role"] else {}
    assert sk.select(rows[:60], len(case["picks"]), f, **others).indices.tolist() == case["picks"]
