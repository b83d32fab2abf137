"""Facility location's guesses and lists save time, and never change a pick."""

import functools
import itertools

import numpy as np
import pytest
from literal_greedy import similarities
from test_select import RBF, draw, select

import simkernels as sk
from simkernels.functions import cover

pytestmark = pytest.mark.large
ROWS = draw(1200, 7)


@pytest.fixture
def surveys(monkeypatch):
    """The number of guessed picks in each survey, and whether it made a list."""
    seen, survey = [], cover.Surveyor.survey

    def record(self, rises, with_list):
        found = survey(self, rises, with_list)
        seen.append((len(rises), found.pairs is not None))
        return found

    monkeypatch.setattr(cover.Surveyor, "survey", record)
    return seen


@pytest.fixture
def guessing(monkeypatch):
    monkeypatch.setattr(cover, "_FEWEST_ROWS_TO_GUESS", 0)


@functools.cache
def within_rows(similarity):
    return similarities(similarity, ROWS.astype(float), ROWS.astype(float))


def assert_greedy_cover(picked, similarity, query=None, given=None, scores=0.0):
    """By the dense float64 matrix, which is quick enough for hundreds of picks."""

    def nearest(others):
        return similarities(similarity, ROWS.astype(float), others.astype(float)).max(1)

    s = within_rows(similarity)
    s = s if query is None else np.minimum(s, nearest(query)[:, None])
    reached = None if given is None else nearest(given)
    gains = s.sum(0) if given is None else (s - reached[:, None]).clip(0).sum(0)
    bonus = np.zeros(len(ROWS)) + scores
    for pick, gain in zip(picked.indices.tolist(), picked.gains.tolist(), strict=True):
        totals, bonus[pick] = gains + bonus, -np.inf
        assert totals[pick] >= totals.max() - 1e-5 * max(1, totals.max())
        assert gain == pytest.approx(totals[pick], rel=1e-5, abs=1e-5)
        if reached is None:
            reached = s[:, pick].copy()
            gains = (s - reached[:, None]).clip(0).sum(0)
        else:
            risen = np.flatnonzero(s[:, pick] > reached)
            old, reached[risen] = reached[risen, None], s[risen, pick]
            gains = gains - (s[risen].clip(old, reached[risen, None]) - old).sum(0)


@pytest.mark.parametrize("is_capped", [False, True])
@pytest.mark.parametrize("similarity", [sk.Cosine(), RBF], ids=repr)
def test_it_finishes_on_a_list(target, surveys, similarity, is_capped):
    query = draw(300, 7, seed=1) if is_capped else None
    picked = select(target, ROWS, 400, sk.FacilityLocation(similarity, mi="flvmi"), query=query)
    assert surveys == [(0, True)] * (target.name == "cpu")
    assert_greedy_cover(picked, similarity, query)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"query": draw(9, 7, 1)},
        {"given": draw(2, 7, 2)},
        {"scores": 3 * draw(1200, 1, 3)[:, 0]},
    ],
    ids=lambda arguments: "".join(arguments) or "plain",
)
@pytest.mark.parametrize("similarity", [sk.Cosine(), RBF, sk.ShiftedEuclidean(3.0)], ids=repr)
def test_guessed_picks_gain_most(guessing, surveys, similarity, arguments):
    picked = sk.select(ROWS, 60, sk.FacilityLocation(similarity, mi="flvmi"), **arguments)
    assert surveys[0][0] > 0
    assert_greedy_cover(picked, similarity, **arguments)


@pytest.mark.parametrize("wrong", [{0}, {1}, {4}, {15}, {2, 24, 45}], ids=str)
def test_a_wrong_guess_changes_nothing(guessing, monkeypatch, wrong):
    """The guess is led to row 5, 6, 7... at these of its steps."""
    steps, start = itertools.count(), cover._GuessedGains._start_step

    def mislead(self):
        start(self)
        if (step := next(steps)) in wrong:
            self.values[5 + step], self.is_bound[5 + step] = 1e6, False

    monkeypatch.setattr(cover._GuessedGains, "_start_step", mislead)
    monkeypatch.setattr(cover, "_CHECKED", 1)
    monkeypatch.setattr(cover, "_PAIRS_PER_ENTRY", 1)
    assert_greedy_cover(sk.select(ROWS, 60, sk.FacilityLocation(RBF)), RBF)
    assert next(steps) > max(wrong) + 1


def test_a_list_that_overflows_is_dropped(guessing, surveys, monkeypatch):
    monkeypatch.setattr(cover.Surveyor, "would_fit", lambda *_: True)
    assert_greedy_cover(sk.select(ROWS, 200, sk.FacilityLocation(RBF)), RBF)
    assert surveys[0] == (1, False) and surveys[-1] == (0, True)


def test_guessed_copies_come_in_order(guessing):
    rows = np.tile(ROWS[:5], (240, 1))
    picks = sk.select(rows, 30, sk.FacilityLocation(RBF)).indices.tolist()
    assert sorted(picks[:5]) == list(range(5)) and picks[5:] == list(range(5, 30))
