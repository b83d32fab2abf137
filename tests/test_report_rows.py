"""The rows that the report names: suspects, duplicates and outliers."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from test_report import blobs, fewer_draws  # noqa: F401

from simkernels.analysis import geometry_report
from simkernels.analysis.report import search

# Under and over the size from which a row looks only at its own cell.
SIZES = pytest.mark.parametrize("count", [100, 1000])


def test_suspects_rank_shuffled_digits_better_than_logistic_regression():
    z, truth = load_digits(return_X_y=True)
    random, labels = np.random.default_rng(0), truth.copy()
    shuffled = random.choice(len(z), 72, replace=False)
    labels[shuffled] = random.permutation(labels[shuffled])
    model = LogisticRegression(alpha=10)
    chances = cross_val_predict(model, z / 16, labels, cv=3, method="predict_proba")
    theirs = average_precision_score(labels != truth, -chances[np.arange(len(z)), labels])
    suspects = geometry_report(z, labels).suspects(len(z))
    scores = [suspect.score for suspect in suspects]
    assert scores == sorted(scores, reverse=True) and len(scores) == len(z)
    assert average_precision_score([s.label != truth[s.row] for s in suspects], scores) > theirs
    assert all(s.label == labels[s.row] != s.suggested == truth[s.row] for s in suspects[:20])


@SIZES
def test_rows_that_share_one_wrong_label_do_not_vouch_for_each_other(count):
    z, codes = blobs(10 * np.eye(4, 64), [60, 170, count, 2 * count])
    labels = np.array(["fonts", "haskell", "libs", "python"])[codes]
    assert geometry_report(z, labels).suspects(None) == []
    labels[:15] = "haskell"
    found = {(s.row, s.label, s.suggested) for s in geometry_report(z, labels).suspects(None)}
    assert found == {(row, "haskell", "fonts") for row in range(15)}


def test_the_wrong_labels_are_listed_even_if_a_fifth_are_wrong():
    z, truth = blobs(6 * np.eye(10, 16), 60)
    labels = truth.copy()
    labels[::5] = (truth[::5] + np.random.default_rng(0).integers(1, 10, 120)) % 10
    assert {s.row for s in geometry_report(z, labels).suspects(None)} == set(range(0, 600, 5))


@pytest.mark.parametrize(("copies", "noise"), [(4, 0), (20, 0.01), (40, 0), (40, 0.01)])
def test_copies_are_grouped_and_do_not_tell_a_row_its_own_label(copies, noise):
    # The first two classes coincide, so any classifier is wrong for half of their rows.
    z, labels = blobs(12 * np.eye(2, 32)[[0, 0, 1]], 40)
    labels[-1] = 0
    z = z.repeat(copies, axis=0) + np.random.default_rng(1).normal(0, noise, (120 * copies, 32))
    report = geometry_report(z, labels.repeat(copies))
    assert report.duplicates() == np.arange(len(z)).reshape(120, copies).tolist()
    assert (report[0].crowding + report[1].crowding) / 2 == pytest.approx(0.5, abs=0.15)
    assert [s.row for s in report.suspects(copies)] == list(range(119 * copies, len(z)))


def test_one_repeated_row_is_suspect_if_its_label_is_wrong_or_is_outnumbered():
    z, labels = blobs(6 * np.eye(2, 32), 200)
    z[:5], labels[:5] = z[0], 1
    z[10:20], labels[10] = z[10], 1
    assert {s.row for s in geometry_report(z, labels).suspects(None)} == {0, 1, 2, 3, 4, 10}


def test_a_collapsed_class_is_not_judged_by_the_few_rows_that_wrongly_bear_its_label():
    z, labels = blobs(10 * np.eye(3, 32), 60, np.array([[0], [1], [1]]))
    labels[[70, 130]] = 0
    assert {s.row for s in geometry_report(z, labels).suspects(None)} == {70, 130}


def test_a_small_class_that_stands_apart_is_not_suspect_nor_is_a_class_of_one_row():
    report = geometry_report(*blobs(12 * np.eye(3), [500, 4, 1]))
    assert report.suspects(None) == [] and report[1].crowding == 0
    assert {suspect.row for suspect in report.suspects(1000)} == set(range(504))


@SIZES
def test_duplicates_are_the_planted_groups_with_mixed_labels_first(count):
    z, labels = blobs(np.eye(3, 48), count)
    z[10:60] = z[10]  # more copies than a row has neighbours
    z[[2, 3]] = z[1] + 0.03 * z[[2, 3]]
    z[-1] = z[70]
    z[80:90] = z[90:100] + 0.1 * z[80:90]
    pairs = [[row, row + 10] for row in range(80, 90)]
    expected = [[70, len(z) - 1], list(range(10, 60)), [1, 2, 3], *pairs]
    assert geometry_report(z, labels).duplicates() == expected


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_rows_that_lie_close_by_chance_in_few_dimensions_are_no_duplicates(width):
    z, labels = blobs(np.eye(2, width), 300)
    z[5] = z[4]
    assert geometry_report(z, labels).duplicates() == [[4, 5]]


def test_short_rows_are_no_duplicates_for_being_short():
    z, labels = blobs(np.zeros((2, 64)), 100)
    z[:10] *= 0.1
    z[1] = 1.01 * z[0]
    assert geometry_report(z, labels).duplicates() == [[0, 1]]


def test_tight_classes_are_no_groups_of_duplicates():
    centres = np.random.default_rng(1).normal(size=(60, 32))
    assert geometry_report(*blobs(centres, 5, 0.01)).duplicates() == []


@SIZES
def test_outliers_are_the_rows_farthest_from_their_nearest(count):
    z, labels = blobs(np.eye(3, 16), count)
    z[7] += 5
    distances = cdist(z, z)
    np.fill_diagonal(distances, np.inf)
    nearest = distances.min(1)
    report = geometry_report(z, labels)
    rows, found = np.argsort(-nearest, kind="stable")[:100], report.outliers(100)
    assert {(o.row, o.label) for o in found} == set(zip(rows, labels[rows], strict=True))
    assert report.outliers() == found[:20]
    assert [o.distance for o in found] == pytest.approx(nearest[rows], rel=1e-5)
    assert report.outliers(None)[0].row == 7 and len(report.outliers(None)) < 0.01 * len(z)
    assert report.outliers(1)[0].score == pytest.approx(nearest[7] / np.median(nearest), rel=0.02)


@pytest.mark.parametrize("value", [1e12, 3e38])
def test_one_corrupt_row_is_the_outlier_and_makes_no_duplicates_of_the_rest(value):
    z, labels = blobs(np.eye(2, 16), 50)
    z[3], z[60] = value, z[61]
    report = geometry_report(z, labels)
    assert report.outliers(None)[0].row == 3 and report.duplicates() == [[60, 61]]


def test_a_row_s_number_is_its_sample_s_index_and_its_other_views_do_not_count():
    z, labels = blobs(12 * np.eye(2, 16), 30)
    z[20], z[31] = 3 * z[20], z[30]
    labels[[0, 1, 9]] = -100, -100, 1
    report = geometry_report(np.stack([z] * 3, axis=1), labels)
    assert [(s.row, s.suggested) for s in report.suspects(None)] == [(9, 0)]
    assert report.duplicates() == [[30, 31]] and report.outliers(1)[0].row == 20
    assert sorted(outlier.row for outlier in report.outliers(1000)) == list(range(2, 60))


@pytest.mark.parametrize(("scale", "shift"), [(1e-150, 0), (1e150, 0), (1, 1e9)])
def test_units_origin_and_row_order_do_not_change_the_rows(scale, shift):
    z, labels = blobs(4 * np.eye(3, 16), 40)
    z[1], labels[5] = z[0], 2
    plain, moved = (
        geometry_report(z, labels),
        geometry_report(z[::-1] * scale + shift, labels[::-1]),
    )
    assert [119 - s.row for s in moved.suspects(5)] == [s.row for s in plain.suspects(5)]
    assert [119 - o.row for o in moved.outliers(1)] == [o.row for o in plain.outliers(1)]
    assert moved.duplicates() == [[118, 119]]


def test_the_lists_are_in_the_json_and_outlive_the_embeddings_and_a_pickle():
    z, labels = blobs(12 * np.eye(2, 16), 30)
    z[20], z[31], labels[9] = 3 * z[20], z[30], 1
    with torch.inference_mode(), torch.autocast("cpu"):
        report = geometry_report(z, labels)
    z[:] = 0
    data = json.loads(pickle.loads(pickle.dumps(report)).to_json(), parse_constant=pytest.fail)
    assert [s["row"] for s in data["suspects"]] == [9] and data["duplicates"] == [[30, 31]]
    assert data["outliers"][0]["row"] == 20 and data["confusion"] == [[29, 0], [1, 30]]


@pytest.mark.parametrize("count", [-1, 2.5, "3"])
def test_a_count_must_be_a_whole_number(count):
    report = geometry_report(*blobs(np.eye(2), 5))
    with pytest.raises((TypeError, ValueError), match="count"):
        report.suspects(count)


@pytest.mark.parametrize("share_of_zeros", [0, 0.7])
def test_a_mapped_file_is_neither_copied_nor_compared_pair_by_pair(
    tmp_path, monkeypatch, share_of_zeros
):
    z, labels = blobs(np.eye(2, 256), 6000)
    z[: int(share_of_zeros * len(z))] = 0
    np.save(tmp_path / "z.npy", z.astype(np.float32))
    z, pairs, distances = np.load(tmp_path / "z.npy", mmap_mode="r"), [], search.pairwise_distances

    def counted(x, y=None, *, squared):
        pairs.append(len(x) * len(x if y is None else y))
        return distances(x, y, squared)

    monkeypatch.setattr(search, "pairwise_distances", counted)
    monkeypatch.setattr(search, "_KEPT_ENTRIES", 0)
    tracemalloc.start()  # It sees NumPy's arrays.
    report = geometry_report(z, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < z.nbytes and sum(pairs) < 0.15 * len(z) ** 2
    assert sum(map(len, report.duplicates())) == share_of_zeros * len(z)
