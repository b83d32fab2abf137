"""`simkernels ciml`, run as a user runs it, and the scores that it prints."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ciml_data import TINY, blobs
from sklearn.dummy import DummyClassifier
from test_cli import command  # noqa: F401

from simkernels.ciml import evaluation
from simkernels.cli.ciml.predictions import as_text

# ruff: noqa: F811

NAMES = np.array(["=cmd()", "[bold]$\\frac$", "_猫"])
SETTINGS = [f"--set={k}={v}" for k, v in TINY.items() if k not in ("epochs", "random_state")]
FAST = ["--epochs", TINY["epochs"], *SETTINGS]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(stems, prefixes="ab", seed=0, labelled=True, reverse=False):
    """Two views of one width, each in a CSV file. Returns the files."""
    views, labels = blobs(sizes=(3, 3), seed=seed)
    for stem, prefix, view in zip(stems, prefixes, views, strict=True):
        table = pd.DataFrame(view).add_prefix(prefix).assign(id=[f"@{i:03}" for i in range(60)])
        table = table.assign(label=NAMES[labels]) if labelled else table
        table.iloc[:, :: -1 if reverse else 1].to_csv(f"{stem}.csv", index=False)
    return [f"{stem}.csv" for stem in stems]


def check_predictions():
    table = pd.read_csv("predictions.csv")
    assert list(table) == ["id", "label", *(f"p({name})" for name in NAMES)]
    assert table["id"].tolist() == [f"'@{i:03}" for i in range(60)]
    assert table["label"].tolist() == ["'=cmd()", *NAMES[1:]] * 20
    np.testing.assert_allclose(table.iloc[:, 2:].sum(axis=1), 1, atol=2e-6)


def test_predict_lines_up_files_and_columns_by_the_headers(command):
    code, out, _ = command("ciml", "fit", *write(["[red]a", "b"]), *FAST, "--sim", "graph-cut")
    assert code == 0 and "60 samples in 3 classes; views [red]a (3 wide), b (3 wide)" in out
    files = write(["new1", "new2"], seed=1, labelled=False, reverse=True)
    assert command("ciml", "predict", "model.ciml", *files[::-1])[0] == 0
    check_predictions()


def test_files_with_the_same_header_go_by_their_names_or_are_refused(command):
    files = write(["left", "right"], "xx")
    command("ciml", "fit", *files, *FAST)
    code, out, _ = command("ciml", "predict", "model.ciml", *files[::-1])
    assert code == 0 and "100.0% of them equal" in out
    renamed = write(["one", "two"], "xx")
    code, _, err = command("ciml", "predict", "model.ciml", *renamed)
    assert code == 1 and "--in-order" in err
    assert command("ciml", "predict", "model.ciml", *renamed, "--in-order")[0] == 0
    check_predictions()
    np.savez("bare.npz", **dict(zip(["left", "right"], blobs(sizes=(3, 3))[0], strict=True)))
    code, _, err = command("ciml", "predict", "model.ciml", "bare.npz", "--samples-in", "rows")
    assert code == 1 and "columns have names" in err


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ("=1+1", "'=1+1"),
        (" +A1", "' +A1"),
        ("-2+3", "'-2+3"),
        ("\tx", "'\tx"),
        ("a;=1+1", "a;'=1+1"),
        (-3, "-3"),
        ("a-b", "a-b"),
    ],
)
def test_no_cell_starts_a_formula(value, written):
    assert as_text(value) == written


def test_evaluate_needs_no_file(command):
    code, out, _ = command("ciml", "evaluate", "--splits", 1, "--epochs", 2, "--no-baselines")
    assert code == 0 and "1,797 samples in 10 classes" in out
    assert float(re.findall(r"CIML +([\d.]+)", out)[0]) > 85


def test_evaluate_scores_the_baselines_and_the_ablation_and_draws(command, monkeypatch):
    monkeypatch.setitem(evaluation.SWEEPS, "weights", {"beta3": (1, 10), "beta4": (0.1,)})
    extras = ["--ablation", "--curves", "--tsne", "--sweep", "weights", "--figures", "out"]
    code, out, _ = command("ciml", "evaluate", *write("ab"), "--splits", 2, *FAST, *extras)
    assert code == 0
    assert re.search(r"RBF SVM, tuned +100\.0 ± 0\.0", out)
    assert re.search(r"commonest class +33\.3 ± 0\.0 +11\.1 ± 0\.0 +16\.7 ± 0\.0", out)
    assert "CIML-v1" in out and "CIML-v2" in out
    pictures = sorted(Path("out").iterdir())
    assert [p.name for p in pictures] == ["ciml-curves.png", "ciml-tsne.png", "ciml-weights.png"]
    assert all(p.read_bytes().startswith(b"\x89PNG") for p in pictures)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit a.csv gone.csv", "gone.csv: there is no such file"),
        ("fit a.csv", "at least two views"),
        ("fit c.csv d.csv", "no labels were found"),
        ("fit a.csv b.csv --output a.csv", "an input too"),
        ("fit a.csv b.csv --output gone/model.ciml", "does not exist"),
        ("fit a.csv b.csv --set beta9=1", "the settings are"),
        ("fit a.csv b.csv --set beta1=high", "write a number"),
        ("fit a.csv b.csv --set beta1=-1", "beta1 must be"),
        ("fit a.csv b.csv --device abacus", "cannot be used"),
        ("fit a.csv b.csv --label-column a0", "--ignore-column"),
        ("predict a.csv a.csv b.csv", "no CIML model"),
    ],
)
def test_bad_input_gives_one_line_and_no_file(command, arguments, cause):
    files = write("ab") + write("cd", labelled=False)
    code, _, err = command("ciml", *arguments.split())
    (line,) = err.splitlines()
    assert code == 1 and cause in line
    assert sorted(path.name for path in Path().iterdir()) == files


def test_a_split_is_stratified_and_disjoint_and_trains_on_a_class_of_one():
    labels = np.repeat([0, 1, 2], [50, 25, 1])
    rows = np.arange(76)[:, None]
    split = evaluation.make_split([rows, rows], labels, seed=0)
    assert np.bincount(split.test[1]).tolist() == [10, 5]
    assert sorted(np.vstack([split.train[0][0], split.test[0][0]]).ravel()) == list(range(76))
    assert set(evaluation.make_split([rows], labels, 1).test[0][0].ravel()) != set(
        split.test[0][0].ravel()
    )
    scores = evaluation.score(evaluation.fit(_Commonest(), split), split)
    assert scores == pytest.approx({"accuracy": 200 / 3, "precision": 100 / 3, "F1": 40})


class _Commonest(DummyClassifier):
    def fit(self, views, labels):
        return super().fit(views[0], labels)

    def predict(self, views):
        return super().predict(views[0])


def test_cka_of_single_columns_is_their_squared_correlation_and_ignores_rotation():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 40, 3))
    expected = np.corrcoef(a[:, 0], b[:, 0])[0, 1] ** 2
    assert evaluation.linear_cka(a[:, :1], b[:, :1]) == pytest.approx(expected)
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    assert evaluation.linear_cka(a, 5 * a @ rotation + 1) == pytest.approx(1)
