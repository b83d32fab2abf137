"""The rehearsal is not misled by few rows, or by copies of rows."""

import numpy as np
import pytest
from ciml_data import tiny
from scipy.sparse import csr_array
from sklearn.datasets import load_iris


def shifted(rows, seed, shifts):
    rng, labels = np.random.default_rng(seed), np.arange(rows) % 2
    return [rng.normal(size=(rows, 6)) + shift * labels[:, None] for shift in shifts], labels


@pytest.mark.parametrize("seed", range(3))
def test_a_modest_view_of_few_rows_stays_and_noise_goes(seed):
    assert tiny().fit(*shifted(100, seed, (3, 0.6, 0.6, 0))).left_out_ == [3]


@pytest.mark.parametrize("kind", [np.asarray, csr_array])
def test_copies_of_rows_do_not_make_noise_look_sure_or_shared(kind):
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    views = [kind(np.tile(rng.normal(size=(100, 20)), (2, 1))) for _ in range(2)]
    model, fresh = tiny().fit(views, labels), [rng.normal(size=(500, 20)) for _ in range(2)]
    assert model.predict_proba(fresh).max(axis=1).mean() < 0.65
    assert not model.transform(fresh)[:, model.parts_["common"]].any()


def test_equal_views_have_a_common_part_even_on_few_rows():
    rows, labels = (part[:135:3] for part in load_iris(return_X_y=True))
    model = tiny().fit([rows, rows], labels)
    assert model.transform([rows, rows])[:, model.parts_["common"]].std(axis=0).max() > 0.5


def test_weights_in_the_place_of_validation_are_named():
    with pytest.raises(TypeError, match="sample_weight="):
        tiny().fit(*shifted(20, 0, (1, 1)), np.ones(20))
