"""`simkernels report`: its files in, and its tables, JSON and picture out."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat
from test_cli import command  # noqa: F401

from simkernels.analysis.report import neighbours

Z = np.array([[0.5, 1.5], [2.5, 1.5], [10.5, 1.5], [10.5, 5.5]])
LABELS = np.array(["cat", "cat", "dog", "dog"])
SPREADS = {"cat": 2**0.5, "dog": 8**0.5}


@pytest.fixture
def report(command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(neighbours, "_MOST_DRAWS", 10)
    frame = pd.DataFrame(Z).assign(animal=LABELS, note=list("wxyz"))
    frame.to_csv("table.csv")
    frame = frame.assign(id=list("pqrs"))
    frame[["id", 0, 1]].to_csv("features.csv", index=False)
    frame[["id", "animal"]][::-1].to_csv("by_id.csv", index=False)
    np.savez("both.npz", z=Z, y=LABELS, class_names=["cat", "dog"])
    np.savez("two.npz", z=Z, other=2 * Z, a=LABELS, b=[0, 1, 0, 1])
    savemat("both.mat", {"fea": Z, "gnd": LABELS})
    np.save("z.npy", Z)
    np.save("y.npy", LABELS)
    np.savetxt("z.txt", Z)
    np.savetxt("y.txt", LABELS, "%s")
    return lambda *arguments: command("report", *arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        "table.csv",
        "table.csv --label-column ANIMAL",
        "features.csv --labels by_id.csv",
        "both.npz",
        "both.mat",
        "two.npz --variable z --label-column a",
        "z.npy --labels y.npy",
        "z.txt --labels y.txt",
    ],
)
def test_each_kind_of_file_gives_the_same_figures(report, arguments):
    code, out, err = report(*arguments.split(), "--json", "-", "--no-picture")
    assert code == 0, err
    data = json.loads(out)
    assert data["width"] == 2
    assert {c["label"]: c["spread"] for c in data["classes"]} == pytest.approx(SPREADS)


def test_labels_are_shown_as_typed(report):
    labels = ["$5 and $6", "[bold]x[/]", "[/oops]", ":smile:", r"a_b^\frac", "<b>&"]
    z = np.random.default_rng(0).normal(size=(21, 3))
    np.savez("typed.npz", z=z, y=np.tile([*labels, "\x1b[31mred"], 3))
    code, out, _ = report("typed.npz", "--output", "typed.svg")
    drawn = {
        text.removesuffix(" ~") for text in ElementTree.parse("typed.svg").getroot().itertext()
    }
    assert code == 0 and "tau = " in out and "\x1b" not in out
    assert all(label in out and label in drawn for label in labels)


def test_the_tables_and_the_picture_stay_short_with_many_classes(report):
    random = np.random.default_rng(0)
    centres = 10 * random.normal(size=(1000, 8))
    centres[777] = centres[333]
    labels = np.arange(5000) // 5
    np.savez("many.npz", z=centres[labels] + random.normal(size=(5000, 8)), y=labels + 10_000)
    code, out, _ = report("many.npz")
    assert code == 0 and len(out.splitlines()) < 70
    assert out.split("Pairs that overlap most")[1].splitlines()[3].split()[:2] == ["10333", "10777"]
    header = Path("many.report.png").read_bytes()[16:24]
    assert max(int.from_bytes(header[:4]), int.from_bytes(header[4:])) < 2500


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nothing.csv", "no such file"),
        ("z.npy", "--labels"),
        ("two.npz", "--label-column"),
        ("two.npz --label-column a", "--variable"),
        ("features.csv", "--label-column"),
        ("table.csv --label-column kind", "no column 'kind'"),
        ("table.csv --label-column note", "ids"),
        ("table.csv --json table.csv", "in use"),
    ],
)
def test_a_file_that_cannot_be_used_gives_one_line_and_damages_nothing(report, arguments, cause):
    Path("old.png").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, out, err = report(*arguments.split(), "--output", "old.png")
    (line,) = err.splitlines()
    assert (code, out) == (1, "") and arguments.split()[0] in line and cause in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
