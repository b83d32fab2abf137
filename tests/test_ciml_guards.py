"""Input that `CIMLClassifier` could take for something else."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from ciml_data import blobs, tiny

from simkernels.ciml import CIMLClassifier, baselines, storage

VIEWS, LABELS = blobs()


@pytest.fixture(scope="module")
def model():
    return tiny(epochs=2).fit(VIEWS, LABELS)


def test_frames_with_the_same_rows_in_another_order_are_refused(model):
    first, second, third = map(pd.DataFrame, VIEWS)
    with pytest.raises(ValueError, match="different orders"):
        model.predict([first, second.iloc[::-1], third])


def test_none_or_a_mask_stands_for_a_view_that_every_sample_lacks(model):
    want = model.predict_proba([np.full((60, 3), np.nan), *VIEWS[1:]])
    for absent in (None, np.ma.masked_array(VIEWS[0], True)):
        np.testing.assert_array_equal(model.predict_proba([absent, *VIEWS[1:]]), want)


def test_a_missing_label_among_words_does_not_become_a_class():
    with pytest.raises(ValueError, match="missing"):
        tiny().fit(VIEWS, ["a", "b", np.nan] * 20)


@pytest.mark.parametrize(
    ("classes", "plain"),
    [
        (np.array([7, -1, 2**60 + 1], object), [7, -1, 2**60 + 1]),
        (np.array([np.int64(4), np.int8(5), 6], object), [4, 5, 6]),
        (np.array([4.0, 5, 6], object), [4.0, 5.0, 6.0]),
        (np.array([True, False, True], object), [True, False, True]),
        (np.array([b"a", b"b", b"c"], object), [b"a", b"b", b"c"]),
        (pd.Series([2**60, 2**60 + 1, 3], dtype="Int64"), [2**60, 2**60 + 1, 3]),
        (pd.Series([True, False, True], dtype="boolean"), [True, False, True]),
    ],
)
def test_labels_held_as_objects_or_nullable_are_learnt_saved_and_scored(classes, plain, tmp_path):
    labels = classes[LABELS]
    tiny(holdout=0).fit(VIEWS, labels, validation=(VIEWS, labels)).save(tmp_path / "model.ciml")
    model = CIMLClassifier.load(tmp_path / "model.ciml")
    np.testing.assert_array_equal(model.predict(VIEWS), np.array(plain)[LABELS], strict=True)
    assert model.score(VIEWS, labels) == model.history_[-1]["validation_accuracy"] == 1


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_fit_and_load_are_the_same_whatever_mode_the_caller_is_in(model, mode, tmp_path):
    model.save(tmp_path / "model.ciml")
    with mode():
        fitted = tiny(epochs=2).fit(VIEWS, LABELS, validation=(VIEWS, LABELS))
        loaded = CIMLClassifier.load(tmp_path / "model.ciml")
    for other in (fitted, loaded):
        np.testing.assert_array_equal(other.transform(VIEWS), model.transform(VIEWS))
        assert not any(weights.is_inference() for weights in other.module_.parameters())


@pytest.mark.parametrize(("labels", "cause"), [([0], "1 labels"), (["a"] * 60, "validation")])
def test_validation_labels_that_cannot_be_right_are_refused(labels, cause):
    with pytest.raises(ValueError, match=cause):
        tiny().fit(VIEWS, LABELS, validation=(VIEWS, labels))


@pytest.mark.parametrize("fault", ["settings", "finite", "scaling"])
def test_a_file_whose_parts_disagree_is_refused_despite_its_checksum(model, tmp_path, fault):
    path = tmp_path / "model.ciml"
    model.save(path)
    with storage.opened(path) as (facts, arrays):
        facts, arrays = json.loads(json.dumps(facts)), dict(arrays)
    if fault == "settings":
        facts["settings"]["hidden_sizes"] = [10**6, 10**6]
    elif fault == "scaling":
        arrays["scaling.0.mean"] = np.zeros(1)
    else:
        name = next(name for name in arrays if name.endswith("weight"))
        arrays[name] = arrays[name] * np.nan
    storage.write(path, facts, arrays)
    with pytest.raises(ValueError, match=f"damaged.*{fault}"):
        CIMLClassifier.load(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [[0, 1], [0] * 22 + [1]], ids=["two_rows", "one_rare_row"])
def test_the_svm_is_tuned_however_rare_a_class_is(labels):
    labels = np.array(labels)
    rows = labels[:, None] + np.random.default_rng(0).normal(0, 0.01, (len(labels), 2))
    assert baselines.TunedSVM().fit(rows, labels).predict(rows[:1]).tolist() == [0]
