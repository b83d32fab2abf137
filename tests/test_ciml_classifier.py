"""`CIMLClassifier`, as scikit-learn and its users call it."""

import inspect
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
from ciml_data import TINY, blobs, tiny
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import simkernels as sk
from simkernels.ciml import CIML, CIMLClassifier, Views
from simkernels.ciml.scaling import Scaling


class Halves(CIMLClassifier):
    """scikit-learn's checks bring tables of any width, which this cuts into two views."""

    def _read(self, X, sizes, reset):
        if reset and len(shape := np.shape(X) if hasattr(X, "shape") else np.asarray(X).shape) == 2:
            sizes = [max(1, shape[1] // 2), max(1, shape[1] - shape[1] // 2)]
        return super()._read(X, sizes, reset)


NOT_APPLICABLE = {
    "check_estimators_pickle": "it scatters single NaNs, which are refused",
    "check_sample_weight_equivalence_on_dense_data": "repeated rows fall into other batches",
    "check_sample_weight_equivalence_on_sparse_data": "repeated rows fall into other batches",
}


@parametrize_with_checks(
    [Halves(**TINY | {"epochs": 2, "batch_size": 128})],
    expected_failed_checks=lambda _: NOT_APPLICABLE,
)
def test_scikit_learns_estimator_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def fitted():
    return tiny().fit(*blobs())


def test_it_classifies_new_samples_and_names_the_parts(fitted):
    views, labels = blobs(seed=1)
    assert fitted.score(views, labels) == 1
    assert fitted.transform(views).shape == (60, 8)
    assert fitted.parts_ == {
        "common": slice(0, 2),
        "unique_1": slice(2, 4),
        "unique_2": slice(4, 6),
        "unique_3": slice(6, 8),
    }
    assert len(fitted.history_) == 12 and fitted.history_[-1]["loss"] < fitted.history_[0]["loss"]
    assert pickle.loads(pickle.dumps(fitted)).score(views, labels) == 1


def test_its_defaults_are_the_modules_but_for_the_critics():
    ours = CIMLClassifier().get_params()
    for name, parameter in inspect.signature(CIML).parameters.items():
        if name not in ("view_sizes", "n_classes", "encoders", "sparse_views", "mine_weight"):
            assert ours[name] == parameter.default


def test_it_works_in_a_pipeline_cross_validation_and_a_grid_search():
    views, labels = blobs(90)
    model = tiny(view_sizes=[3, 3, 4], holdout=0, sim_loss=sk.GraphCutLoss())
    pipeline = make_pipeline(StandardScaler(), model)
    assert cross_val_score(pipeline, np.hstack(views), labels, cv=2).min() > 0.9
    search = GridSearchCV(model, {"learning_rate": [1e-9, 0.05]}, cv=2, refit=False)
    assert search.fit(np.hstack(views), labels).best_params_ == {"learning_rate": 0.05}


@pytest.mark.parametrize("seed", [0, None])
def test_fit_leaves_the_global_random_state_alone(seed):
    def states():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        )

    before = states()
    tiny(random_state=seed, epochs=1).fit(*blobs()).predict(blobs()[0])
    assert states() == before


def test_a_seed_decides_the_fit_whatever_else_is_set(fitted, capsys):
    views, labels = blobs()
    with torch.no_grad():
        again = tiny(verbose=True).fit(views, labels, validation=blobs(seed=1))
    np.testing.assert_array_equal(again.transform(views), fitted.transform(views))
    assert again.history_[-1]["validation_accuracy"] == 1
    assert "100%" in capsys.readouterr().err
    other = tiny(random_state=1).fit(views, labels)
    assert not np.allclose(other.transform(views), fitted.transform(views))


def test_missing_views_work_and_a_prediction_ignores_the_rest_of_its_batch():
    def holed(views):
        for index, view in enumerate(views):
            view[index::4] = np.nan
        return views

    views, labels = blobs(120)
    model = tiny().fit(holed(views), labels)
    views = holed(blobs(120, seed=1)[0])
    assert model.score(views, labels) > 0.95
    assert not model.transform(views)[::4, model.parts_["unique_1"]].any()
    alone = [model.predict_proba([view[[row]] for view in views])[0] for row in range(8)]
    np.testing.assert_allclose(alone, model.predict_proba(views)[:8], rtol=1e-5)


@pytest.mark.parametrize(("rows", "batch_size"), [(65, 32), (21, 2)])
def test_awkward_columns_a_class_of_one_and_a_row_left_over_do_no_harm(rows, batch_size):
    (first, second, third), labels = blobs(rows)
    first[:, 2] = 0.1
    views = [first, second * 1e200 - 1e201, np.exp(third) * 1e-200, np.zeros((rows, 2))]
    labels[0] = 7
    model = tiny(batch_size=batch_size, epochs=12 if batch_size > 2 else 1).fit(views, labels)
    assert np.isfinite(model.predict_proba(views)).all()
    assert batch_size == 2 or model.score(views, labels) > 0.95


def test_only_columns_that_were_never_negative_are_rooted_and_new_ranges_are_safe():
    scaling = Scaling.fit(np.array([[1.0, -1, 5], [27, 3, 5], [np.nan] * 3]))
    got = scaling(np.array([[8.0, 3, 5], [-8, -3, 99], [1e300, -1e300, -1]]))
    np.testing.assert_allclose(got, [[0, 1, 0], [-4, -2, 0], [10, -10, 0]], atol=1e-6)


def frames(views, prefixes="abc"):
    return [pd.DataFrame(v).add_prefix(p) for v, p in zip(views, prefixes, strict=True)]


def test_data_frames_are_lined_up_by_the_names_of_their_columns():
    views, labels = blobs()
    model = tiny(epochs=1).fit(frames(views), labels)
    shuffled = [frame.iloc[:, ::-1] for frame in frames(views)][::-1]
    np.testing.assert_array_equal(model.transform(shuffled), model.transform(views))
    with pytest.raises(ValueError, match=r"Missing columns: b0, b1, b2\. Unknown columns: x0"):
        model.predict(frames(views, "axc"))
    with pytest.raises(ValueError, match="cannot be matched"), pytest.warns(UserWarning):
        model.predict(pd.concat(shuffled, axis=1))


def test_pandas_output_keeps_the_index_of_a_list_of_frames():
    views, labels = blobs()
    index = pd.Index([f"row {number}" for number in range(60)])
    tables = [frame.set_index(index) for frame in frames(views)]
    model = tiny(epochs=1).set_output(transform="pandas")
    z = model.fit_transform(tables, labels)
    assert z.index.equals(index) and list(z)[:3] == ["common_0", "common_1", "unique_1_0"]
    with config_context(transform_output="pandas"):
        pd.testing.assert_frame_equal(tiny(epochs=1).fit(tables, labels).transform(tables), z)


def test_views_of_one_width_are_told_apart_by_name_or_refused():
    views, labels = blobs()

    def named(order, names):
        return Views([views[i] for i in order], None, None, list(names), [None] * 3)

    model = tiny(epochs=1).fit(named([0, 1, 2], "abc"), labels)
    np.testing.assert_array_equal(model.transform(named([2, 1, 0], "zba")), model.transform(views))
    with pytest.raises(ValueError, match="cannot be matched"):
        model.predict(named([0, 1, 2], "xyc"))
    with pytest.raises(ValueError, match="cannot be matched"):
        model.predict(views[::-1])


def spoilt(view, place, value):
    views, labels = blobs()
    for index in np.atleast_1d(view):
        views[index][place] = value
    return views, labels


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({}, spoilt(1, (4, 0), np.nan), "index 4 has NaN in only some columns of view 2"),
        ({}, spoilt([0, 1, 2], 5, np.nan), "index 5 is NaN in every view"),
        ({}, spoilt(0, slice(None), np.nan), "no complete row"),
        ({}, spoilt(2, (0, 0), np.inf), "view 3: .*infinity"),
        ({}, (blobs()[0][:1], blobs()[1]), "at least two views"),
        ({}, ([np.ones((4, 2)), np.ones((2, 4))], [0, 1, 0, 1]), "one row for each sample"),
        ({}, (blobs()[0], [0, 1]), "2 labels, but the views have 60 rows"),
        ({}, (blobs()[0], np.zeros(60)), "only one class"),
        ({}, (blobs()[0], ["a", None] * 30), "labels of one kind"),
        ({}, (np.hstack(blobs()[0]), blobs()[1]), "set view_sizes"),
        ({"view_sizes": [3, 4, 3]}, blobs(), r"widths are \[3, 3, 4\]"),
        ({"epochs": 0}, blobs(), "epochs must be at least 1"),
        ({"holdout": 1}, blobs(), "holdout must be below 1"),
        ({"dropout": 1}, blobs(), "dropout must be below 1"),
        ({"sim_loss": sk.GraphCutLoss}, blobs(), "sim_loss must be a loss"),
        ({"device": "cuda:99"}, blobs(), "device 'cuda:99' cannot be used"),
        ({"learning_rate": 1e9}, blobs(), "Lower learning_rate"),
    ],
)
def test_bad_input_is_named_and_leaves_no_model(settings, data, message):
    model = tiny(**settings)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(*data)
    with pytest.raises(NotFittedError):
        model.predict(blobs()[0])


def test_it_trains_on_the_backends_device_and_loads_on_the_cpu(backend, tmp_path):
    views, labels = blobs()
    model = tiny(device=backend.device).fit(views, labels)
    model.save(tmp_path / "model.ciml")
    assert model.score(views, labels) == 1
    with sk.use_backend("reference"):
        assert CIMLClassifier.load(tmp_path / "model.ciml").score(views, labels) == 1
