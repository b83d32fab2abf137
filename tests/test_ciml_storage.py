"""Saving and loading a `CIMLClassifier`."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from ciml_data import blobs, tiny

import simkernels as sk
from simkernels.ciml import CIMLClassifier

# One file for each format version, from tiny(). Never write them again.
SAVED = Path(__file__).parent / "saved_models"
VERSION_1 = SAVED / "version_1.ciml"


def round_trip(model, folder):
    model.save(folder / "model.ciml")
    return CIMLClassifier.load(folder / "model.ciml")


@pytest.mark.parametrize(
    ("version", "when_saved", "id_column"),
    [(1, [0.9898008, 0.9159185, 0.9752728], None), (2, [0.9897880, 0.9159475, 0.9752334], "name")],
)
def test_a_model_of_each_format_version_opens_and_predicts_the_same(version, when_saved, id_column):
    state = torch.get_rng_state()
    model = CIMLClassifier.load(SAVED / f"version_{version}.ciml")
    assert model.reading_.id_column == id_column
    assert torch.equal(torch.get_rng_state(), state)
    centres = [6 * np.eye(size)[(np.arange(3) + v) % 3] for v, size in enumerate((3, 3, 4))]
    assert model.predict(centres).tolist() == ["ash", "elm", "oak"]
    np.testing.assert_allclose(model.predict_proba(centres).diagonal(), when_saved, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
def test_a_pickle_of_the_release_opens_as_its_file_does(tmp_path):
    """The release loaded version_2.ciml and pickled it."""
    model = pickle.loads((SAVED / "classifier_0.1.0.pickle").read_bytes())
    want = CIMLClassifier.load(SAVED / "version_2.ciml")
    assert model.get_params() == want.get_params()
    views = [6 * np.eye(size)[(np.arange(3) + v) % 3] for v, size in enumerate((3, 3, 4))]
    for opened in (model, round_trip(model, tmp_path)):
        assert opened.reading_ == want.reading_
        np.testing.assert_array_equal(opened.predict_proba(views), want.predict_proba(views))


def test_an_old_model_still_takes_zeros_as_values_and_keeps_its_z(tmp_path):
    model = round_trip(CIMLClassifier.load(SAVED / "version_2.ciml"), tmp_path)
    views = [6 * np.eye(size)[(np.arange(3) + v) % 3] for v, size in enumerate((3, 3, 4))]
    views[0][1], views[1][2] = 0, np.nan
    got = [model.predict_proba(views).diagonal(), model.transform(views).sum(axis=1)]
    when_saved = [[0.9897880, 0.7771063, 0.9676379], [5.284019, -5.015011, 0.2077901]]
    np.testing.assert_allclose(got, when_saved, rtol=1e-5)


def test_a_model_of_format_version_3_opens_and_predicts_the_same():
    """It has a dense view, a sparse one with filled columns, one of noise, and class weights."""
    model = CIMLClassifier.load(SAVED / "version_3.ciml")
    counts = np.eye(303)[[0, 10, 20]]
    counts[2] = np.nan
    views = [np.eye(3), counts, np.ones((3, 2))]
    got = [model.predict_proba(views).diagonal(), model.transform(views).sum(axis=1)]
    when_saved = [[0.4406208, 0.7119241, 0.6553168], [3.582992, 2.312752, 1.835392]]
    np.testing.assert_allclose(got, when_saved, rtol=1e-5)
    assert (model.left_out_, model.class_weight) == ([2], {"elm": 2})


@pytest.mark.parametrize(
    "classes",
    [
        np.array([-5, 0, 2**62 + 1]),
        np.array([1, 2, 255], np.uint8),
        np.array([1.0, 2.0, 4.0], np.float32),
        np.array([True, False, True]),
        np.array(["007", "=1+1", "é\n猫"]),
        np.array(["1", "b", ""], object),
        np.array([b"a", b"\xff", b"c"]),
        np.array(["2020-01-01", "2021-01-01", "2022-01-01"], "datetime64[ns]"),
        pd.Categorical(["x", "y", "z"]),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_come_back_as_they_were_given(classes, tmp_path):
    views, codes = blobs()
    model = tiny(epochs=1, holdout=0).fit(views, classes[codes])
    loaded = round_trip(model, tmp_path)
    np.testing.assert_array_equal(loaded.classes_, np.unique(classes), strict=True)
    np.testing.assert_array_equal(loaded.predict(views), model.predict(views), strict=True)


def test_settings_names_history_and_outputs_survive(tmp_path):
    views, labels = blobs()
    table = pd.DataFrame(np.hstack(views)).add_prefix("x")
    loss = sk.SIMLoss(sk.GraphCut(sk.RBF(tau=2.0), lam=0.5))
    model = tiny(view_sizes=np.array([3, 3, 4]), unique_dim=np.int64(3), sim_loss=loss, epochs=2)
    model.fit(table, labels).set_params(common_dim=5)
    loaded = round_trip(model, tmp_path)
    np.testing.assert_array_equal(loaded.transform(table), model.transform(table))
    assert repr(loaded.sim_loss) == repr(loss)
    assert (loaded.history_, loaded.parts_) == (model.history_, model.parts_)
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(table.iloc[:, ::-1])


def test_a_loss_that_only_code_could_restore_is_left_out_with_a_warning(tmp_path):
    model = tiny(epochs=1, sim_loss=lambda z, labels: z.square().mean()).fit(*blobs())
    with pytest.warns(UserWarning, match="sim_loss is not saved"):
        assert round_trip(model, tmp_path).sim_loss is None


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "model.ciml"
    path.write_bytes(b"old")

    def fill_the_disk(self, data):
        self.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        CIMLClassifier.load(VERSION_1).save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-10], "damaged"),
        (lambda data: data[:-200] + bytes([data[-200] ^ 1]) + data[-199:], "checksum"),
        (lambda data: data.replace(b"elm", b"fir"), "checksum"),
        (lambda data: pickle.dumps({"weights": [1, 2]}), "no CIML model"),
        (lambda data: safetensors.numpy.save({"x": np.ones(2)}), "no CIML model"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"9"'), "version 9.*Upgrade"),
    ],
)
def test_a_damaged_foreign_or_newer_file_gets_a_clear_error(spoil, message, tmp_path):
    path = tmp_path / "model.ciml"
    path.write_bytes(spoil(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=rf"model\.ciml: .*{message}"):
        CIMLClassifier.load(path)
