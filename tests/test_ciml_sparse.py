"""Views that are mostly zeros."""

import numpy as np
import pytest
import torch
from ciml_data import blobs, few_trees, tiny, words  # noqa: F401
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

from simkernels.ciml import CIMLClassifier
from simkernels.ciml.baselines import baselines
from simkernels.ciml.layers import SparseLinear
from simkernels.ciml.scaling import SparseScaling
from simkernels.files.arrays import blanked

(DENSE, *_), LABELS = blobs()


def test_views_too_wide_to_be_made_dense_are_learnt_saved_and_scored(tmp_path):
    old, new = ([words(width=2**26, seed=seed + view) for view in (0, 1)] for seed in (0, 2))
    tiny().fit(old, LABELS).save(tmp_path / "model.ciml")
    model = CIMLClassifier.load(tmp_path / "model.ciml")
    assert model.score(new, LABELS) > 0.95 and model.score([None, new[1]], LABELS) > 0.9


def test_the_network_learns_from_sparse_views_by_itself():
    model = tiny(holdout=0, learning_rate=0.02).fit([words(seed=0), words(seed=1)], LABELS)
    assert model.score([words(seed=2), words(seed=3)], LABELS) > 0.9


def test_every_container_gives_one_model_with_missing_rows_too():
    absent = np.arange(60) % 7 == 0
    holed, dense = blanked(words(), absent), blanked(words().toarray(), absent)
    model = tiny(epochs=2, view_sizes=[300, 3])
    expected = model.fit([dense, DENSE], LABELS).predict_proba([dense, DENSE])
    assert not model.transform([holed, DENSE])[absent, model.parts_["unique_1"]].any()
    for X in ([holed.tocsc(), sparse.coo_array(DENSE)], sparse.hstack([holed, DENSE])):
        np.testing.assert_array_equal(model.fit(X, LABELS).predict_proba(X), expected)


def test_a_sparse_row_with_a_nan_among_its_numbers_is_refused():
    view = words()
    view.data[view.indptr[4]] = np.nan
    with pytest.raises(ValueError, match="index 4 has NaN in only some columns of view 1"):
        tiny().fit([view, DENSE], LABELS)


def test_marks_are_scaled_as_tf_idf_whatever_each_column_s_unit():
    marks = (words() > 0).astype(float)
    expected = TfidfTransformer().fit_transform(marks).toarray()[:, marks.sum(axis=0) > 0]
    view = marks @ sparse.diags_array(np.geomspace(1e-9, 1e9, 300))
    np.testing.assert_allclose(SparseScaling.fit(view)(view).toarray(), expected, rtol=1e-6)


def test_a_measurement_beside_sparse_columns_is_not_lost():
    def views(seed):
        rng = np.random.default_rng(seed)
        height = 1000 + LABELS[:, None] + rng.normal(0, 0.1, (60, 1))
        return [np.hstack([np.eye(300)[rng.integers(9, size=60)], height]), np.ones((60, 1))]

    assert tiny().fit(views(0), LABELS).score(views(1), LABELS) > 0.9


def test_the_sparse_layer_is_a_dense_one_whose_dropout_keeps_the_mean():
    torch.manual_seed(0)
    layer, rows = SparseLinear(300, 4, 0.6), torch.tensor(words(6).toarray()).float()
    rows[[2, 5]] = 0
    got, expected = layer.eval()(rows.to_sparse()), rows @ layer.weight
    torch.testing.assert_close(got, expected)
    ours, plain = (torch.autograd.grad(y.exp().sum(), layer.weight)[0] for y in (got, expected))
    torch.testing.assert_close(ours.coalesce().to_dense(), plain)
    torch.nn.init.ones_(layer.weight)
    dropped = layer.train()(torch.ones(100, 300).to_sparse())
    assert dropped.mean().item() == pytest.approx(300, rel=0.03) and dropped.std() > 0


def test_every_baseline_learns_from_sparse_views(few_trees):  # noqa: F811
    old, new = ([words(seed=seed), blobs(seed=seed)[0][0]] for seed in (0, 1))
    scores = [model.fit(old, LABELS).score(new, LABELS) for model in baselines(60).values()]
    assert min(scores[:-1]) > 0.9 and scores[-1] == 1 / 3
