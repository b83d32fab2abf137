"""`simkernels report`: its files in, and its tables, JSON and picture out."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat
from test_cli import command  # noqa: F401

from simkernels.analysis import geometry_report
from simkernels.analysis.report import modes
from simkernels.cli.report import drawing

Z = np.array([[0.5, 1.5], [2.5, 1.5], [10.5, 1.5], [10.5, 5.5]])
LABELS = np.array(["cat", "cat", "dog", "dog"])
SPREADS = {"cat": 2**0.5, "dog": 8**0.5}


@pytest.fixture
def report(command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(modes, "_MOST_DRAWS", 10)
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
    np.save("none.npy", LABELS[:0])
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
    centres = 10 * random.normal(size=(300, 8))
    centres[277] = centres[133]
    labels = np.arange(1500) // 5
    np.savez("many.npz", z=centres[labels] + random.normal(size=(1500, 8)), y=labels + 10_000)
    code, out, _ = report("many.npz")
    assert code == 0 and len(out.splitlines()) < 110  # with every table at its longest
    assert out.split("Pairs most confused")[1].splitlines()[3].split()[:2] == ["10133", "10277"]
    header = Path("many.report.png").read_bytes()[16:24]
    assert max(int.from_bytes(header[:4]), int.from_bytes(header[4:])) < 2500


def planted():
    """Row 3 is mislabelled, row 50 is far out, and row 7 is repeated in 8 and 9."""
    labels = np.repeat(["=cat", "dog"], 40)
    z = np.random.default_rng(0).normal(size=(80, 12)) + 4 * (labels == "dog")[:, None]
    z[50, 0], z[8:10] = 40, z[7]
    labels[[3, 9]] = "dog"
    frame = pd.DataFrame(z).add_prefix("e").assign(label=labels)
    return frame.assign(
        id=[f"n{row:03}" for row in range(80)], score=[f"@[b]{r}\a" for r in range(80)]
    )


def test_rows_are_listed_and_saved_with_their_ids_and_texts(report):
    planted().to_csv("z.csv", index=False)
    code, out, err = report("z.csv", "--rows", "rows.csv", "--no-picture")
    assert code == 0, err
    lines = [line.split() for line in out.splitlines()]
    assert ["dog", "=cat", "n003", r"@[b]3\x07"] in [line[2:] for line in lines]
    assert ["3", "rows,", "labels", "differ", "7", "=cat", "n007", r"@[b]7\x07"] in lines
    assert ["dog", "n050", r"@[b]50\x07"] in [line[2:] for line in lines]
    saved = pd.read_csv("rows.csv")
    assert saved.groupby("finding").row.apply(set).to_dict() == {
        "suspect": {3, 9},
        "duplicate": {7, 8, 9},
        "outlier": {50},
    }
    assert saved.id.tolist() == [f"n{row:03}" for row in saved.row]
    assert saved.score_.tolist() == [f"'@[b]{row}\a" for row in saved.row]
    assert set(saved.suggested.dropna()) == {"'=cat"} and saved.labels_differ.dropna().all()
    assert report("z.csv", "--rows", "-", "--no-picture")[1] == Path("rows.csv").read_text(
        "utf-8-sig"
    )


def test_a_long_sentence_is_listed_by_its_start_and_a_long_id_by_both_ends(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    frame = planted().assign(score=[f"start{row} {'word ' * 20}end" for row in range(80)])
    frame.assign(id="top/" + "x" * 90 + frame.id).to_csv("z.csv", index=False)
    (line,) = (line for line in report("z.csv", "--no-picture")[1].split("\n") if "n003" in line)
    assert " top/x" in line and " start3 word" in line and "end" not in line


def test_ids_that_repeat_do_not_stop_the_report(report):
    planted().assign(id=[f"n{row // 2}" for row in range(80)]).to_csv("z.csv", index=False)
    code, out, err = report("z.csv", "--no-picture")
    assert code == 0 and "2 suspect labels" in out, err


def test_the_picture_names_each_of_56_classes_and_shows_the_confused_pair(report):
    centres = 30 * np.eye(56)
    centres[41] = centres[7]
    labels = np.repeat(np.arange(56), [12] * 7 + [120] + [12] * 48)
    z = centres[labels] + np.random.default_rng(0).normal(size=(len(labels), 56))
    figure = drawing._draw(geometry_report(z, [f"c{label}" for label in labels]))
    (matrix,) = (panel for panel in figure.subfigs[0].axes if panel.images)
    names = [text.get_text() for text in matrix.get_yticklabels()]
    assert 2 * names == [text.get_text() for text in matrix.get_xticklabels()]  # below and above
    assert len(set(names)) == 56
    dark = np.argwhere(matrix.images[0].get_array()[..., 2] < 0.3)
    assert [[names[place] for place in cell] for cell in dark] == [["c41", "c7"]]
    assert abs(names.index("c41") - names.index("c7")) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nothing.csv", "no such file"),
        ("z.npy", "--labels"),
        ("z.npy --labels none.npy", "none.npy has 0 rows"),
        ("two.npz", "--label-column"),
        ("two.npz --label-column a", "--variable"),
        ("features.csv", "--label-column"),
        ("table.csv --label-column kind", "no column 'kind'"),
        ("table.csv --label-column note", "ids"),
        ("table.csv --json table.csv", "in use"),
        ("table.csv --rows table.csv", "in use"),
    ],
)
def test_a_file_that_cannot_be_used_gives_one_line_and_damages_nothing(report, arguments, cause):
    Path("old.png").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, out, err = report(*arguments.split(), "--output", "old.png")
    (line,) = err.splitlines()
    assert (code, out) == (1, "") and arguments.split()[0] in line and cause in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


SHUFFLE = [2, 0, 3, 1]


def matched(report, *arguments):
    code, out, err = report(*arguments, "--json", "-", "--no-picture")
    assert code == 0, err
    assert {c["label"]: c["spread"] for c in json.loads(out)["classes"]} == pytest.approx(SPREADS)
    return err


@pytest.mark.parametrize(
    ("ours", "theirs", "ids"),
    [
        ("patient", "patient", list("pqrs")),
        ("patient", "subject", list("pqrs")),
        ("patient_id", "patient_id", [70, 12, 45, 31]),
        (None, None, range(4)),
    ],
)
def test_labels_are_matched_on_the_ids_that_both_files_have(report, ours, theirs, ids):
    pd.DataFrame(Z, pd.Index(ids, name=ours), ["a", "b"]).to_csv("z.csv")
    pd.DataFrame({"label": LABELS}, pd.Index(ids, name=theirs)).iloc[SHUFFLE].to_csv("y.csv")
    assert "matched by id" in matched(report, "z.csv", "--labels", "y.csv")


def test_an_array_s_own_ids_are_matched(report):
    np.savez("z.npz", z=Z, id=list("pqrs"))
    assert "matched by id" in matched(report, "z.npz", "--labels", "by_id.csv")


def test_shuffled_ids_in_one_file_are_refused_until_their_meaning_is_given(report):
    files = ("z.npy", "--labels", "y.csv")
    pd.DataFrame({"id": range(4), "label": LABELS}).to_csv("y.csv", index=False)
    assert "matched by position" in matched(report, *files)
    pd.DataFrame({"id": SHUFFLE, "label": LABELS[SHUFFLE]}).to_csv("y.csv", index=False)
    code, _, err = report(*files)
    assert code == 1 and "--id-column" in err and "--ignore-column" in err
    assert "matched by id" in matched(report, *files, "--id-column", "id")
    pd.DataFrame({"id": SHUFFLE, "label": LABELS}).to_csv("y.csv", index=False)
    assert "matched by position" in matched(report, *files, "--ignore-column", "id")


def test_a_shared_column_that_repeats_still_shows_a_shuffle(report):
    frame = pd.DataFrame(Z, columns=["a", "b"]).assign(site=list("uuvv"), label=LABELS)
    frame[["site", "a", "b"]].to_csv("z.csv", index=False)
    frame[["site", "label"]].iloc[SHUFFLE].to_csv("y.csv", index=False)
    assert "differ in 'site'" in report("z.csv", "--labels", "y.csv")[2]


def test_an_array_s_column_of_ids_is_not_taken_as_a_feature(report):
    np.savez("z.npz", z=np.c_[np.arange(8), np.tile(Z, (2, 1))], y=np.tile(LABELS, 2))
    assert "'z:1' may not be a feature" in report("z.npz")[2]
    assert "of width 2" in report("z.npz", "--no-picture", "--ignore-column", "z:1")[1]
    assert "of width 3" in report("z.npz", "--no-picture", "--feature-column", "z:1")[1]


@pytest.mark.parametrize(
    "option", ["--tau 1e300", "--output x.pgf", "--rows x.xlsx", "--rows - --json -"]
)
def test_an_option_that_cannot_be_met_gives_one_line(report, option):
    code, _, err = report("both.npz", *option.split())
    assert code == 1 and len(err.splitlines()) == 1


def test_a_message_names_options_but_leaves_the_user_s_own_names_alone(report):
    pd.DataFrame(Z).assign(label=LABELS, fold=[0, 0, 1, 1], id_column=0.5).to_csv("z.csv")
    assert "--ignore-column, or if it is a feature, with --feature-column." in report("z.csv")[2]
    assert "'fold', 'id_column'." in report("z.csv", "--label-column", "kind")[2]
