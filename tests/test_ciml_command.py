"""`simkernels ciml`, run as a user runs it, and the scores that it prints."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ciml_data import TINY, blobs, few_trees, tiny  # noqa: F401
from sklearn.dummy import DummyClassifier
from test_ciml_storage import VERSION_1
from test_cli import command  # noqa: F401

from simkernels.ciml import CIMLClassifier, evaluation, load_views
from simkernels.cli.spreadsheet import as_text

# ruff: noqa: F811

NAMES = np.array(["=cmd()", "[bold]$\\frac$", "_猫"])
SETTINGS = [f"--set={k}={v}" for k, v in TINY.items() if k not in ("epochs", "random_state")]
FAST = ["--epochs", 3, *SETTINGS]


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


(A, B), CLASSES = blobs(sizes=(3, 3))
NOISE = np.random.default_rng(1).normal(size=(60, 3))


def predicted(command, *arguments):
    code, _, err = command("ciml", "predict", "model.ciml", *arguments)
    assert code == 0, err
    return pd.read_csv("predictions.csv")


def fit(command, *arguments):
    code, _, err = command("ciml", "fit", *arguments, *FAST)
    assert code == 0, err


def write_patients(*dropped):
    """`id` only numbers each file's rows. The second file's patients come in another order."""
    common = {"name": [f"p{i}" for i in range(60)], "age": NOISE[:, 0], "kind": CLASSES}
    for stem, view, order in [("a", A, np.arange(60)), ("b", B, np.roll(np.arange(60), 1))]:
        table = pd.DataFrame(view).add_prefix(stem).assign(**common).iloc[order]
        table.assign(id=range(60)).drop(columns=list(dropped)).to_csv(f"{stem}.csv", index=False)
    return "a.csv", "b.csv"


PATIENTS = "--id-column name --ignore-column id --ignore-column age --label-column kind"


@pytest.mark.parametrize("dropped", [(), ("kind",), ("kind", "age", "id")])
def test_predict_reads_columns_as_fit_did(command, dropped):
    fit(command, *write_patients(), *PATIENTS.split())
    table = predicted(command, *write_patients(*dropped))
    assert table["id"].tolist() == [f"p{i}" for i in range(60)]
    assert table["label"].tolist() == CLASSES.tolist()


def test_predict_says_which_options_it_used_and_its_own_come_first(command):
    files = write_patients()
    fit(command, *files, *PATIENTS.split())
    out = command("ciml", "predict", "model.ciml", *files, "--ignore-column", "kind")[1]
    assert "--id-column name --ignore-column kind --ignore-column id --ignore-column age." in out
    table = predicted(command, *write_patients("kind"), "--id-column", "id")
    assert table["id"].tolist() == list(range(60))


def test_a_model_fitted_in_python_keeps_the_arguments_of_load_views(command):
    files = write_patients("age")
    data = load_views(files, id_column="name", label_column="kind", ignore_columns="id")
    tiny().fit(data, data.labels).save("model.ciml")
    assert predicted(command, *files)["label"].tolist() == CLASSES.tolist()


def test_a_feature_of_the_model_is_not_doubted_once_the_labels_are_gone(command):
    table = pd.DataFrame(A).add_prefix("a").assign(legs=np.arange(60) % 4)
    table.assign(label=CLASSES).to_csv("a.csv", index=False)
    pd.DataFrame(B).add_prefix("b").to_csv("b.csv", index=False)
    fit(command, "a.csv", "b.csv")
    table.to_csv("a.csv", index=False)
    assert predicted(command, "a.csv", "b.csv")["label"].tolist() == CLASSES.tolist()


def test_a_column_s_number_is_reused_only_in_a_table_of_the_same_width(command):
    def save(*leading):
        for name, view in [("a.csv", A), ("b.csv", B)]:
            pd.DataFrame(np.c_[*leading, view]).to_csv(name, index=False, header=False)
        return "a.csv", "b.csv"

    fit(command, *save(CLASSES, NOISE[:, 0]), "--label-column", 1, "--ignore-column", 2)
    for leading in [(CLASSES, NOISE[:, 0]), ()]:
        assert predicted(command, *save(*leading))["label"].tolist() == CLASSES.tolist()


def test_predict_reads_variables_as_fit_did(command):
    marks = np.ones((60, 2)) - np.eye(60, 2)  # named and shaped like a mask, but none
    views = {"X1": np.c_[NOISE[:, 0], A].T, "X2": B.T, "X3": NOISE.T}
    np.savez("all.npz", **views, mask=marks, fine=CLASSES, coarse=CLASSES % 2)
    options = "--views X1 --views X2 --labels fine --ignore-column X1:1 --samples-in columns"
    fit(command, "all.npz", *options.split(), "--mask", "")
    expected = CIMLClassifier.load("model.ciml").predict_proba([A, B])
    np.savez("unlabelled.npz", **views, mask=marks)
    np.savez("trimmed.npz", X1=A, X2=B, y=CLASSES)
    np.savez("renamed.npz", **views, Z1=A, Z2=B, y=CLASSES)
    for files in ["all.npz", "unlabelled.npz", "trimmed.npz", "renamed.npz --views Z1 --views Z2"]:
        table = predicted(command, *files.split(), "--in-order")
        np.testing.assert_allclose(table.iloc[:, 2:], expected, atol=1e-6)


def test_predict_prints_nothing_but_the_table_when_the_output_is_a_dash(command):
    fit(command, *write("ab"))
    code, out, err = command("ciml", "predict", "model.ciml", "a.csv", "b.csv", "--output", "-")
    assert code == 0 and "100.0% of them equal" in err and not Path("-").exists()
    Path("predictions.csv").write_text(out, encoding="utf-8")
    check_predictions()


def test_a_model_of_format_version_1_predicts_with_no_options(command):
    Path("model.ciml").write_bytes(VERSION_1.read_bytes())
    views, labels = blobs()
    np.savez("new.npz", **{f"X{i}": view for i, view in enumerate(views)}, y=labels)
    assert predicted(command, "new.npz")["label"].tolist() == ["ash", "elm", "oak"] * 20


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
    options = "--splits 1 --epochs 1 --no-baselines --no-view-picture --set class_weight=balanced"
    code, out, _ = command("ciml", "evaluate", *options.split())
    assert code == 0 and "1,797 samples in 10 classes" in out
    assert float(re.findall(r"CIML +([\d.]+)", out)[0]) > 85 and not list(Path().iterdir())


@pytest.mark.usefixtures("few_trees")
def test_evaluate_scores_the_baselines_the_ablation_and_the_views_and_draws(command, monkeypatch):
    monkeypatch.setitem(evaluation.SWEEPS, "weights", {"beta3": (1, 10), "beta4": (0.1,)})
    extras = ["--ablation", "--curves", "--tsne", "--sweep", "weights", "--figures", "out"]
    files = write(["[red]a", "$\\frac$"])
    code, out, _ = command("ciml", "evaluate", *files, "--splits", 2, *FAST, *extras)
    assert code == 0
    for model in ("logistic regression", "RBF SVM", "extra trees"):
        assert re.search(rf"{model} +100\.0 ± 0\.0", out)
    assert re.search(r"1 \[red\]a +[\d.]+ +[\d.]+ ± [\d.]+ +2: \d", out) and "No view was" in out
    assert re.search(r"commonest class +33\.3 ± 0\.0 +11\.1 ± 0\.0 +16\.7 ± 0\.0", out)
    assert "CIML-v1" in out and "CIML-v2" in out
    pictures = sorted(Path("out").iterdir())
    assert [p.name for p in pictures] == [
        f"ciml-{n}.png" for n in ("curves", "tsne", "views", "weights")
    ]
    assert all(p.read_bytes().startswith(b"\x89PNG") for p in pictures)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit a.csv gone.csv", "gone.csv: there is no such file"),
        ("fit a.csv", "at least two views"),
        ("fit c.csv d.csv", "no labels were found"),
        ("fit a.csv b.csv --output a.csv", "an input too"),
        ("fit a.csv b.csv --output gone/model.ciml", "does not exist"),
        ("fit a.csv b.csv --output -", "standard output"),
        ("evaluate a.csv b.csv --curves --figures -", "standard output"),
        ("fit a.csv b.csv --set hidden_sizes=[50000000,50000000]", "Lower hidden_sizes"),
        (f"fit a.csv b.csv --set unique_dim={2**64}", "unique_dim must be at most"),
        ("fit a.csv b.csv --epochs 1 --set learning_rate=1e300", "Lower learning_rate"),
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
