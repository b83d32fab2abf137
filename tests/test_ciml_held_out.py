"""What `fit` learns from the rows that it holds out, and what the weights of rows do."""

import numpy as np
import pytest
from ciml_data import blobs, tiny
from scipy.special import expit, softmax

from simkernels.ciml import CIMLClassifier
from simkernels.ciml.training import Encoded
from simkernels.ciml.votes import Exemplars, fit_blend

QUICK = {"epochs": 3, "batch_size": 256}


def overlapping(rows, seed):
    """Two even classes of unit Gaussians at ±0.5 in two columns, so the log odds are their sum."""
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) % 2
    views = [rng.normal(size=(rows, 2)) + np.outer(labels - 0.5, [1, 0]) for _ in range(2)]
    return views, labels, views[0][:, 0] + views[1][:, 0]


def test_probabilities_are_those_of_bayes_rule_despite_label_smoothing():
    model = tiny(epochs=6, batch_size=256, label_smoothing=0.5).fit(*overlapping(2000, 0)[:2])
    views, labels, log_odds = overlapping(5000, 1)
    probabilities = model.predict_proba(views)
    assert np.abs(probabilities[:, 1] - expit(log_odds)).mean() < 0.03
    assert probabilities.max(axis=1).mean() == pytest.approx(model.score(views, labels), abs=0.03)


def test_the_blend_finds_the_factors_that_drew_the_labels():
    rng = np.random.default_rng(0)
    votes, factors = rng.normal(size=(3, 20_000, 4)), np.array([2.0, 0.0, 0.5])
    labels = rng.multinomial(1, softmax(np.tensordot(factors, votes, 1), axis=1)).argmax(axis=1)
    assert fit_blend(votes, labels, np.ones(len(labels)), 0) == pytest.approx(factors, abs=0.06)


def test_the_exemplars_vote_with_each_class_s_largest_cosine():
    def encoded(hidden):
        return Encoded(None, None, None, None, hidden, None)

    def unit_roots(hidden):
        roots = np.sqrt(np.hstack(list(hidden)))
        return roots / np.linalg.norm(roots, axis=1, keepdims=True)

    rng = np.random.default_rng(0)
    known, new, labels = rng.random((2, 30, 5)), rng.random((2, 7, 5)), np.arange(30) % 3
    cosines = unit_roots(new) @ unit_roots(known).T
    expected = np.column_stack([cosines[:, labels == label].max(axis=1) for label in range(3)])
    got = Exemplars.fit(encoded(known), labels, 3)(encoded(new))
    np.testing.assert_allclose(got, expected, rtol=2**-11)  # They are kept in float16.


def test_a_view_of_noise_is_left_out_and_changes_no_prediction():
    views, labels = blobs(150)
    first, second = np.random.default_rng(0).normal(size=(2, 150, 20))
    model = tiny(epochs=4).fit([*views, first], labels)
    assert model.left_out_ == [3]
    np.testing.assert_array_equal(*(model.predict_proba([*views, x]) for x in (first, second)))
    np.testing.assert_allclose(model.predict_proba([None, None, None, second]), 1 / 3)


def test_a_view_that_tells_of_the_label_only_with_another_is_kept():
    rng = np.random.default_rng(0)
    key, told, group = rng.integers(2, size=(3, 600))
    views = [np.c_[group, told] + rng.normal(0, 0.1, (600, 2)), rng.normal(key, 0.1)[:, None]]
    labels = 2 * group + (key ^ told)
    model = tiny(hidden_sizes=(16,), classifier_size=32, dropout=0, batch_size=128)
    assert model.fit(views, labels).left_out_ == [] and model.score(views, labels) > 0.95


def test_a_row_of_zeros_is_a_missing_view_unless_fit_saw_one():
    views, labels = blobs()
    views[1][0] = 0
    model = tiny(epochs=2).fit(views, labels)

    def given(view, value):
        return model.predict_proba([*views[:view], np.full((60, 3), value), *views[view + 1 :]])

    np.testing.assert_array_equal(given(0, 0.0), given(0, np.nan))
    assert not np.allclose(given(1, 0.0), given(1, np.nan))


def test_a_class_s_weight_multiplies_its_odds_however_it_is_given(tmp_path):
    views, codes, _ = overlapping(200, 0)
    labels = np.array(["ash", "elm"])[codes]

    def odds(model):
        return np.divide(*model.predict_proba(views).T)

    plain = odds(tiny(**QUICK).fit(views, labels))
    tiny(**QUICK, class_weight={"ash": 4}).fit(views, labels).save(tmp_path / "model.ciml")
    by_class = CIMLClassifier.load(tmp_path / "model.ciml")
    by_row = tiny(**QUICK).fit(views, labels, sample_weight=np.where(codes, 0.5, 2))
    assert by_class.class_weight == {"ash": 4}
    np.testing.assert_allclose([odds(by_class), odds(by_row)], [4 * plain] * 2)


def test_balanced_weights_take_the_classes_sizes_out_of_the_odds():
    views, labels, _ = overlapping(200, 0)
    labels[80:] = 0
    models = (tiny(**QUICK, class_weight=w).fit(views, labels) for w in (None, "balanced"))
    plain, balanced = (np.divide(*model.predict_proba(views).T) for model in models)
    np.testing.assert_allclose(balanced, plain * 40 / 160)


def test_heavy_rows_overrule_light_ones_of_the_same_classes():
    views, labels = blobs(240)
    heavy = np.arange(240) < 90
    told = np.where(heavy, labels, (labels + 1) % 3)
    model = tiny(epochs=6).fit(views, told, sample_weight=np.where(heavy, 20, 1))
    assert model.score(*blobs(seed=1)) > 0.95


def test_a_row_of_no_weight_is_as_good_as_absent():
    views, labels = blobs(90)
    absent = tiny(epochs=2).fit([view[:60] for view in views], labels[:60])
    views[0][60:] *= 1000
    weightless = tiny(epochs=2).fit(views, labels, sample_weight=np.arange(90) < 60)
    np.testing.assert_array_equal(weightless.predict_proba(views), absent.predict_proba(views))


@pytest.mark.parametrize(
    ("class_weight", "sample_weight", "message"),
    [
        ("even", None, 'class_weight must be None, "balanced"'),
        ({"0": 2}, None, "not in class_weight"),
        ({0: -1}, None, "class_weight must not be negative"),
        (None, [1, 2], "sample_weight must hold 60 numbers"),
        (None, np.full(60, np.nan), "sample_weight contains NaN"),
        (None, np.arange(60) % 3 == 0, "two classes must have a weight"),
    ],
)
def test_bad_weights_are_named(class_weight, sample_weight, message):
    with pytest.raises(ValueError, match=message):
        tiny(class_weight=class_weight).fit(*blobs(), sample_weight=sample_weight)
