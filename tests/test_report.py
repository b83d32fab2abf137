"""The geometry report's figures, against geometries that are known by construction."""

import itertools
import json
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy.sparse import csr_array
from scipy.stats import norm
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import cross_val_predict

from simkernels.analysis import geometry_report
from simkernels.analysis.report import modes

OVERLAPS = ("centroid", "covariance", "nearest_mode")


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    monkeypatch.setattr(modes, "_MOST_DRAWS", 120)


def blobs(centres, counts, spreads=1.0, seed=0):
    """Gaussian classes 0, 1, ...; `spreads` broadcasts to [K, d]."""
    centres = np.array(centres, float)
    labels = np.repeat(np.arange(len(centres)), counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), centres.shape[1]))
    return centres[labels] + noise * np.broadcast_to(spreads, centres.shape)[labels], labels


@pytest.mark.parametrize(("width", "gap"), [(2, 2.0), (16, 3.0), (128, 6.0)])
def test_classes_of_500_and_5_rows_with_one_spread_look_alike(width, gap):
    # Classes 1 and 2 are mirror images about class 0.
    centres = np.zeros((3, width))
    centres[1:, 0] = gap, -gap
    large, small = [], []
    for seed in range(16):
        report = geometry_report(*blobs(centres, [500, 500, 5], seed=seed))
        for label, figures in ((1, large), (2, small)):
            overlaps = [getattr(report.pair(0, label), name) for name in OVERLAPS]
            figures.append([report[label].relative_spread, *overlaps])
    np.testing.assert_allclose(np.mean(small, 0), np.mean(large, 0), atol=0.08)
    spread, centroid, covariance, _ = np.mean(small, 0)
    assert spread == pytest.approx(1, abs=0.08)
    assert centroid == pytest.approx(math.exp(-(gap**2) / (2 * width)), abs=0.08)
    assert covariance == pytest.approx(1 / (1 + gap**2 / 4), abs=0.08)


def test_a_case_small_enough_to_work_by_hand():
    # Variances 2 and 8; the means are 11 apart, so the squared gap is 121 - 2/2 - 8/2.
    report = geometry_report([[0], [2], [10], [14]], ["a", "a", "b", "b"])
    assert [c.spread for c in report.classes] == pytest.approx([2**0.5, 8**0.5])
    assert report.tau == pytest.approx((2**0.5 + 8**0.5) / 2)
    assert report.centroid[0, 1] == pytest.approx(math.exp(-116 / 9))
    assert (report["a"].crowding, report["a"].neighbour) == (0, "b")


def test_it_finds_the_planted_classes_and_ranks_them_first():
    centres = 20 * np.eye(8)
    centres[7] = centres[6] + 0.2
    spreads = np.array([1, 1, 1, 1, 0.05, 2.2, 1, 1])[:, None]
    report = geometry_report(*blobs(centres, [100] * 7 + [12], spreads))
    assert [c.findings for c in report.classes] == [
        *[()] * 4,
        ("collapsed",),
        ("loose",),
        ("crowded",),
        ("rare", "crowded"),
    ]
    assert report.ranked_classes()[0].label == 7 and report[7].neighbour == 6
    assert {c.label for c in report.ranked_classes()[:4]} == {4, 5, 6, 7}
    for by in (None, *OVERLAPS):
        assert [(p.first, p.second) for p in report.ranked_pairs(1, by)] == [(6, 7)]
    assert report.tau == pytest.approx(8**0.5, rel=0.05)


def test_a_tight_rare_class_inside_a_large_one_is_crowded():
    report = geometry_report(*blobs(np.zeros((2, 16)), [500, 5], np.array([[1], [0.7]])))
    assert report[1].crowding > 0.5 and report[1].findings == ("rare", "crowded")


def test_crowding_is_the_error_of_the_best_classifier():
    report = geometry_report(*blobs([[0, 0, 0], [2, 0, 0], [0, 20, 0]], 1500))
    error = norm.cdf(-1)
    assert [c.crowding for c in report.classes] == pytest.approx([error, error, 0], abs=0.03)
    assert report.confusion.sum(1).tolist() == [1500] * 3
    (pair,) = report.ranked_pairs(1, by="confusion")
    assert pair.confused == pytest.approx((1500 * error,) * 2, abs=45)


@pytest.mark.parametrize("views", [1, 3])
def test_a_row_s_own_label_has_no_say_even_with_more_columns_than_rows(views):
    z, labels = blobs(np.zeros((4, 300)), 50)
    report = geometry_report(np.stack([z] * views, axis=1), labels)
    assert np.mean([c.crowding for c in report.classes]) == pytest.approx(0.75, abs=0.1)


def test_a_class_of_one_sample_is_judged_by_its_other_views():
    z, _ = blobs(12 * np.eye(8), 2)
    report = geometry_report(z.reshape(8, 2, 8), np.arange(8))
    assert np.array_equal(report.confusion, 2 * np.eye(8))


def test_classes_that_are_told_apart_are_not_crowded_by_rows_of_uneven_length():
    z, labels = blobs(6 * np.eye(4, 96), 100)
    report = geometry_report(z * np.random.default_rng(0).lognormal(0, 0.8, (400, 1)), labels)
    assert all(getattr(report, name).min() > 0.5 for name in ("centroid", "nearest_mode"))
    assert not any("crowded" in c.findings for c in report.classes)


def test_classes_of_several_modes_are_not_crowded_by_a_shared_mean():
    z, modes = blobs([[9, 0], [-9, 0], [0, 9], [0, -9]], 50)
    assert geometry_report(z, modes // 2).confusion.tolist() == [[100, 0], [0, 100]]


def test_only_the_confused_classes_are_crowded_where_all_are_wide_as_in_text():
    # Each class is about as wide as the whole, and the last six lie close to one of the first.
    centres = 6 * np.eye(20, 96)
    centres[14:] = centres[:6] + 1.5 * np.eye(6, 96, 30)
    z, labels = blobs(centres, [150] * 6 + [60] * 8 + [25] * 6)
    guesses = cross_val_predict(LogisticRegression(alpha=20), z, labels, cv=3)
    theirs = confusion_matrix(labels, guesses, normalize="true")
    report = geometry_report(z, labels)
    crowded = [c.label for c in report.classes if "crowded" in c.findings]
    assert set(np.flatnonzero(theirs.diagonal() < 0.5)) == set(range(14, 20)) <= set(crowded)
    assert not set(crowded) & set(range(6, 14))
    np.fill_diagonal(theirs, 0)
    assert [c.neighbour for c in report.classes[14:]] == theirs[14:].argmax(1).tolist()


def test_covariance_follows_fisher_s_ratio_on_images_with_rarely_lit_pixels():
    z, labels = load_digits(return_X_y=True)
    weights = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.01).fit(z, labels).coef_
    report = geometry_report(z, labels)
    for a, b in itertools.combinations(range(10), 2):
        one, other = (z[labels == c] @ (weights[a] - weights[b]) for c in (a, b))
        ratio = (one.mean() - other.mean()) ** 2 / ((one.var() + other.var()) / 2)
        assert report.covariance[a, b] == pytest.approx(1 / (1 + ratio / 4), abs=0.03)


def test_covariance_tells_a_gap_along_the_long_axis_from_one_across_it():
    report = geometry_report(*blobs([[0, 0], [3, 0], [0, 3]], 2000, np.sqrt([4, 0.2])))
    assert report.centroid[0, 1] == pytest.approx(report.centroid[0, 2], abs=0.04)
    assert report.covariance[0, 1:] == pytest.approx([1 / (1 + 9 / 16), 1 / (1 + 45 / 4)], rel=0.06)
    assert report[0].dimensions == pytest.approx(4.2**2 / 16.04, rel=0.02)


def test_nearest_mode_tells_shared_modes_from_a_shared_centroid():
    modes = [[9, 0], [-9, 0], [9, 0], [-9, 0], [0, 9], [0, -9]]
    z, labels = blobs(modes, 100, 0.3)
    report = geometry_report(z, labels // 2, tau=3.0)
    assert report.tau == 3 and report.centroid.min() > 0.99
    assert report.nearest_mode[0, 1] > 0.9 and report.nearest_mode[0, 2] < 0.01


def test_figures_that_a_class_has_too_few_rows_for_are_marked_and_the_json_is_strict():
    report = geometry_report(*blobs(3 * np.eye(3), [30, 5, 1]))
    data = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert [(c["count"], c["few_rows"]) for c in data["classes"]] == [
        (30, False),
        (5, True),
        (1, True),
    ]
    assert report[1].dimensions is None and report.pair(0, 1).few_rows
    assert (report[2].spread, report[2].crowding) == (None, None)
    assert all(data["overlaps"][name][0][2] is None for name in OVERLAPS)
    assert len(report.ranked_pairs()) == 1


@pytest.mark.parametrize(("scale", "shift"), [(1e-150, 0), (1e150, 0), (1, 1e6)])
def test_units_origin_and_row_order_change_nothing(scale, shift):
    z, labels = blobs(2 * np.eye(3), [40, 20, 6])
    order = np.random.default_rng(1).permutation(len(z))
    plain, moved = (
        geometry_report(z, labels),
        geometry_report(z[order] * scale + shift, labels[order]),
    )
    assert moved.tau / scale == pytest.approx(plain.tau)
    for name in OVERLAPS:
        np.testing.assert_allclose(getattr(moved, name), getattr(plain, name), atol=1e-5)


def test_classes_that_are_points_are_collapsed():
    report = geometry_report(*blobs([[0.1, 7], [0.1, 7], [3.1, 3]], 12, 0.0))
    assert report.tau == pytest.approx(5)
    # Without it, a row's own class has 11 rows on its point, and the other has 12.
    assert report.confusion.tolist() == [[0, 12, 0], [12, 0, 0], [0, 0, 12]]
    assert all("collapsed" in c.findings for c in report.classes)
    assert report.covariance.tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]


def test_constant_columns_and_more_columns_than_rows_do_no_harm():
    z, labels = blobs(30 * np.eye(2, 300), 12)
    report = geometry_report(np.column_stack([z, np.ones(24)]), labels)
    assert report.covariance[0, 1] < 0.2 and report[0].crowding == 0


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["c10", "c10", "c2", "c2"], ["c2", "c10"]),
        (np.array([b"b", b"b", b"a", b"a"]), ["a", "b"]),
        (pd.Series(["b", "b", "a", "a"], index=[3, 2, 1, 0], dtype="category"), ["a", "b"]),
        (torch.tensor([[7.0], [7.0], [-1.0], [-1.0]]), [-1, 7]),
        (["1", "1", 1, 1], [1, "1"]),
        (pa.array([5, 5, 3, 3]), [3, 5]),
        ([True, True, False, False], [False, True]),
        ([(1, 2), (1, 2), (0, 5), (0, 5)], ["(0, 5)", "(1, 2)"]),
    ],
)
def test_labels_of_any_kind(labels, expected):
    z = torch.tensor([[0.0], [2], [10], [14]], dtype=torch.bfloat16, requires_grad=True)
    report = geometry_report(z, labels)
    assert [c.label for c in report.classes] == expected
    assert report.classes[0].spread == pytest.approx(8**0.5)


@pytest.mark.parametrize("column", [pd.Series, pa.array, lambda z: pd.DataFrame(z, dtype="Int64")])
def test_embeddings_may_be_a_column_of_vectors_or_nullable_columns(column):
    report = geometry_report(column([[0, 1], [2, 1], [10, 1], [14, 1]]), list("aabb"))
    assert [c.spread for c in report.classes] == pytest.approx([2**0.5, 8**0.5])


@pytest.mark.parametrize(
    ("z", "labels", "cause"),
    [
        (csr_array(np.eye(4)), [0, 0, 1, 1], "toarray"),
        (pd.DataFrame({"x": range(4), "note": "a"}), [0, 0, 1, 1], "text"),
        (np.eye(4), 2, "one class for each row"),
    ],
)
def test_input_of_the_wrong_type_names_its_cause(z, labels, cause):
    with pytest.raises(TypeError, match=cause):
        geometry_report(z, labels)


def test_views_are_stacked_and_minus_100_is_left_out_and_the_input_is_untouched():
    z = np.array([[[0.0], [2]], [[np.nan], [5]], [[10], [14]]])
    report = geometry_report(z, [0, -100, 1])
    assert (report.rows, report.ignored_rows, z[2, 1, 0]) == (4, 2, 14)
    assert report[1].spread == pytest.approx(8**0.5)


def test_normalize_compares_directions():
    report = geometry_report([[1, 0], [9, 0], [0, 1], [0, 5]], [0, 0, 1, 1], normalize=True)
    assert report[0].spread == 0 and report.tau == pytest.approx(2**0.5)


@pytest.mark.parametrize(
    ("z", "labels", "cause"),
    [
        (np.eye(4), [0, 0, 1], "3 entries"),
        (np.eye(2, 4), [0, 0, 1, 1], "transpose"),
        (np.eye(4), [0, 0, 0, 0], "only 1"),
        (np.eye(4), list("abcd"), "ids"),
        (np.eye(4), ["a", "a", None, "b"], "index 2"),
        (np.eye(4), [0, 0, 1, np.nan], "index 3"),
        (np.eye(4), np.eye(4), "one-hot"),
        (pd.Series([[1], [2, 3], [4], [5]]), [0, 0, 1, 1], "one length"),
        (np.ones((4, 2)), [0, 0, 1, 1], "equal"),
        ([[0], [1], [np.inf], [2]], [1, 1, 0, 0], "index 2"),
        (np.ones((4002, 1)), np.arange(4002) // 2, "at most 2,000 classes"),
        (np.ones((4, 8193)), [0, 0, 1, 1], "at most 8,192 columns"),
    ],
)
def test_bad_input_names_its_cause(z, labels, cause):
    with pytest.raises(ValueError, match=cause):
        geometry_report(z, labels)


def test_a_report_is_searched_and_listed_by_its_labels_as_they_were_given():
    z, codes = blobs([[0, 0], [9, 9]], [5, 7])
    report = geometry_report(z, np.array(["cat", "dog"])[codes])
    assert list(report) == ["cat", "dog"] and len(report) == 2
    assert "cat" in report and "eel" not in report and None not in report
    report = geometry_report(z, [(int(code), "a") for code in codes])
    assert report[1, "a"].count == 7 and report.pair((0, "a"), (1, "a")).counts == (5, 7)


@pytest.mark.parametrize("tau", [1e-300, 1e300])
def test_a_tau_that_no_distance_could_be_measured_by_is_refused(tau):
    with pytest.raises(ValueError, match="tau must be within"):
        geometry_report(*blobs([[0, 0], [9, 9]], 5), tau=tau)
