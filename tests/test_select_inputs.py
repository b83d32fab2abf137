"""What `select` takes and refuses, its approximate form, and a set function of one's own."""

import re

import numpy as np
import pytest
import torch
from literal_greedy import assert_greedy, similarities
from scipy.sparse import csr_array
from test_select import RBF, draw

import simkernels as sk
from simkernels.functions import logdet
from simkernels.functions.gains import Gains

ROWS = draw(30)


def with_entry(rows, row, value):
    rows = rows.copy()
    rows[row, 1] = value
    return rows


class Scaled(sk.GraphCut):
    def per_class(self, batch):
        return super().per_class(batch).sqrt()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 31}, "k is 31, but there are only 30 rows"),
        ({"k": 29, "given": [1, 2]}, "only 28 rows that are neither given nor dropped"),
        ({"k": -1}, "k must"),
        ({"k": 0.1}, "k must be an integer"),
        ({"rows": with_entry(ROWS, 17, np.nan)}, "Row 17 of rows is not finite"),
        ({"rows": with_entry(ROWS, 17, np.inf), "labels": np.arange(30) % 3}, "Row 17 of rows"),
        ({"rows": ROWS[0]}, r"rows must be \[N, d\]"),
        ({"rows": [["a"]]}, "rows must be a tensor or a dense array of numbers"),
        ({"rows": ROWS * 1e30, "f": sk.GraphCut(sk.Dot())}, "overflow"),
        ({"query": with_entry(ROWS, 2, np.nan)}, "Row 2 of query"),
        (
            {"query": ROWS[:, :4]},
            "query must be as wide as rows, which has 5 columns, but it has 4",
        ),
        ({"query": ROWS[:2] + 100, "f": sk.GraphCut(RBF)}, "0 or 1, since a row of query"),
        ({"rows": ROWS * 1e25, "f": sk.GraphCut(sk.RBF(1e25))}, "distances overflow"),
        ({"rows": np.ma.masked_less(ROWS, -1)}, "rows has masked entries"),
        ({"rows": csr_array(ROWS)}, "use toarray"),
        ({"query": ROWS[0]}, r"query\[None\]"),
        ({"query": ROWS[:0]}, "query has no rows"),
        ({"given": ROWS[:, :4]}, "given must be as wide"),
        ({"given": ROWS[0]}, r"given\[None\]"),
        ({"given": ROWS[:, 0] > 0}, r"given.nonzero\(\)\[0\]"),
        ({"given": [30]}, "from 0 to 29, but holds 30"),
        ({"given": [-1]}, "holds -1"),
        ({"scores": np.ones(29)}, "each of the 30 rows"),
        ({"scores": with_entry(ROWS, 4, np.nan)[:, 1]}, "row 4"),
        ({"labels": [0, 1]}, "labels has 2 entries but rows has 30 samples.$"),
        ({"f": sk.RBF()}, "f must be a set function"),
        ({"f": sk.CovarianceLogDet()}, "cannot maximise CovarianceLogDet"),
        ({"f": Scaled(RBF)}, "cannot maximise Scaled"),
        ({"f": sk.FacilityLocation(RBF, temperature=0.1)}, "hard maximum"),
        ({"f": sk.LogDet(sk.Dot(), jitter=0), "k": 8}, "raise jitter"),
        ({"group": 0}, "group must be a process group"),
    ],
)
def test_an_error_names_its_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sk.select(**{"rows": ROWS, "k": 3} | arguments)


@pytest.mark.parametrize("tau", [1e-3, 1e5])
def test_a_tau_that_tells_no_rows_apart_is_refused_with_one_that_does(tau):
    with pytest.raises(ValueError, match="every similarity is 0 or 1") as error:
        sk.select(ROWS, 3, sk.FacilityLocation(sk.RBF(tau)))
    f = sk.FacilityLocation(sk.RBF(float(re.search(r"Use tau=(\S+)\.", str(error.value))[1])))
    assert 0.05 < np.median(similarities(f.similarity, ROWS, ROWS)) < 0.5
    assert_greedy(sk.select(ROWS, 3, f), f, ROWS)


def test_a_factor_that_would_not_fit_is_refused_with_choices_that_do(monkeypatch):
    rows = draw(20_000)
    monkeypatch.setattr(logdet, "room_for_factors", lambda task: 2**22)
    with pytest.raises(torch.OutOfMemoryError, match=r"factor of 0\.02 GB.*Cosine.*exact=False"):
        sk.select(rows, 100, sk.LogDet(RBF))
    assert len(sk.select(rows, 100, sk.LogDet(RBF), exact=False).indices.unique()) == 100
    assert len(sk.select(rows, 100, sk.LogDet(sk.Cosine())).indices.unique()) == 100


def test_every_form_of_the_same_rows_gives_the_same_picks_and_is_left_alone(tmp_path):
    whole = np.round(4 * ROWS)
    np.save(tmp_path / "rows.npy", whole)
    forms = [
        np.load(tmp_path / "rows.npy", mmap_mode="r"),
        np.asfortranarray(whole),
        whole[::-1].copy()[::-1],
        whole.astype(">f4"),
        whole.astype(np.int8),
        whole.astype(np.float16),
        whole.tolist(),
        torch.tensor(whole, requires_grad=True),
        torch.tensor(whole).bfloat16(),
        torch.tensor(whole.T).T,
    ]
    want = sk.select(whole, 6)
    assert_greedy(want, sk.FacilityLocation(sk.Cosine()), whole)
    for rows in forms:
        with torch.autocast("cpu"):
            assert torch.equal(sk.select(rows, 6).indices, want.indices)
        kept = rows.detach().float() if isinstance(rows, torch.Tensor) else rows
        assert np.array_equal(kept, whole)


def test_no_picks_and_no_given_rows_are_no_error():
    assert [len(part) for part in sk.select(ROWS, 0)] == [0, 0, 0]
    assert [len(part) for part in sk.select(ROWS[:0], 0)] == [0, 0, 0]
    for nothing in ([], ROWS[:0]):
        assert torch.equal(sk.select(ROWS, 4, given=nothing).indices, sk.select(ROWS, 4).indices)


def test_the_bar_ends_full_and_only_when_asked_for(capsys):
    sk.select(ROWS, 3)
    assert capsys.readouterr() == ("", "")
    sk.select(ROWS, 3, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    "f", [sk.FacilityLocation(sk.Cosine()), sk.GraphCut(sk.RBF(3.0), lam=0.01)], ids=repr
)
def test_the_approximation_keeps_most_of_the_lead_over_random_rows(f):
    centres = 2 * draw(40, 8, seed=1)
    rows = centres[np.random.default_rng(0).integers(40, size=20_000)] + draw(20_000, 8)

    def value(picks):
        s = np.concatenate([similarities(f.similarity, p, rows[picks]) for p in np.split(rows, 10)])
        return (
            s.max(1).sum()
            if isinstance(f, sk.FacilityLocation)
            else f.lam * s.sum() - s[picks].sum()
        )

    exact = sk.select(rows, 50, f).indices
    rough, again, other = (sk.select(rows, 50, f, exact=False, seed=s) for s in (0, 0, 1))
    assert torch.equal(rough.indices, again.indices)
    assert not torch.equal(rough.indices, other.indices)
    assert rough.gains.sum() == pytest.approx(value(rough.indices), rel=1e-5)
    assert rough.counts.sum() == len(rows)
    random = value(np.arange(50))
    assert value(rough.indices) - random > 0.9 * (value(exact) - random)


def test_the_approximation_heeds_scores_and_given_rows():
    rows, scores = draw(12_000), np.zeros(12_000)
    scores[[7, 4000, 11_999]] = 1e6, 2e6, 3e6
    picks = sk.select(rows, 5, scores=scores, given=[4000], exact=False).indices.tolist()
    assert picks[:2] == [11_999, 7]
    assert 4000 not in picks


def test_a_set_function_of_ones_own_brings_its_gains():
    class Longest(Gains):
        def __init__(self, task):
            super().__init__(task)
            self.values = task.own_similarities(task.candidates)

        def add(self, pick):
            self.values /= 2

    class Lengths(sk.GraphCut):
        def gains(self, task):
            return Longest(task)

    squares = np.square(ROWS).sum(1)
    picked = sk.select(ROWS, 3, Lengths(sk.Dot()))
    assert picked.indices.tolist() == np.argsort(-squares)[:3].tolist()
    assert picked.gains.numpy() == pytest.approx(np.sort(squares)[::-1][:3] / [1, 2, 4])
