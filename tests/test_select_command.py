"""`simkernels select`: its files in, and its CSV and picture out."""

import contextlib
import csv
import io
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from literal_greedy import Objective
from scipy.io import savemat
from scipy.spatial.distance import cdist
from test_cli import command  # noqa: F401

import simkernels as sk
from simkernels.cli.select.coverage import coverage
from simkernels.functions import logdet

# Five rows fan out about the x axis and three about the y axis. Rows 2 and 6 are the middle ones.
ANGLES = np.radians([-8, -3, 1, 4, 9, 84, 91, 97])
Z = np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1) * np.arange(1.5, 9)[:, None]
LABELS = np.array(list("aaaaabbb"))
IDS = np.array([f"00{row}" for row in range(8)])


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("samples")):
        write_samples()
        return Path.cwd()


def write_samples():
    frame = pd.DataFrame(Z, columns=["u", "v"])
    frame.to_csv("bare.csv", index=False)
    frame.assign(id=IDS, label=LABELS).to_csv("table.csv", index=False)
    frame.assign(label=[7, None, 7, None, None, 900, None, None]).to_csv("some.csv", index=False)
    frame.assign(kind=[7] * 5 + [900] * 3).to_csv("coded.csv", index=False)
    frame.assign(id=IDS).to_csv("features.csv", index=False)
    frame.assign(id=list("pqrstuvp")).to_csv("twice.csv", index=False)
    frame.iloc[[1, 3]][["v", "u"]].assign(note="x", label=3).to_csv("swapped.csv", index=False)
    frame.iloc[[3]].to_csv("one.csv", index=False)
    frame.assign(w=0.5).to_csv("wider.csv", index=False)
    frame.rename(columns={"v": "w"}).to_csv("renamed.csv", index=False)
    pd.DataFrame({"id": IDS, "label": LABELS})[::-1].to_csv("by_id.csv", index=False)
    np.savez("both.npz", z=Z, y=LABELS)
    np.savez("two.npz", z=Z, other=Z[::-1], group=[0, 1] * 4)
    savemat("both.mat", {"fea": Z, "gnd": LABELS})
    np.savetxt("z.txt", Z)
    arrays = {"z": Z, "pair": Z[[1, 3]], "vector": Z[3], "none": Z[:0], "same": 0 * Z + 0.5}
    arrays |= {"wide": np.ones((2, 3)), "nan": np.where(Z > 8, np.nan, Z)}
    for name, array in (arrays | {"coded": np.c_[Z, [7] * 5 + [900] * 3]}).items():
        np.save(f"{name}.npy", array)


@pytest.fixture
def select(command, samples, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(samples, tmp_path, dirs_exist_ok=True))
    return lambda arguments: command("select", *arguments.split())


@pytest.fixture
def picks(select):
    def run(arguments):
        code, out, err = select(f"{arguments} --output - --no-picture")
        assert code == 0, err
        return pd.read_csv(io.StringIO(out), dtype={"id": str})

    return run


def literal_greedy(f, k, rows=Z, **others):
    objective, chosen, gains = Objective(f, rows, **others), [], []
    for _ in range(k):
        free = [row for row in range(len(rows)) if row not in chosen]
        chosen.append(max(free, key=lambda row: objective([*chosen, row])))
        gains.append(objective(chosen) - objective(chosen[:-1]))
    return chosen, gains


@pytest.mark.parametrize(
    "arguments",
    [
        "bare.csv",
        "table.csv",
        "some.csv",
        "coded.csv --label-column kind",
        "features.csv --labels by_id.csv",
        "twice.csv --ignore-column id",
        "both.npz",
        "both.mat",
        "two.npz --variable z",
        "z.npy",
        "z.txt",
        "coded.npy --ignore-column coded:3",
        "z.npy --approximate",
    ],
)
def test_each_kind_of_file_gives_the_same_picks(picks, arguments):
    rows, gains = literal_greedy(sk.FacilityLocation(sk.Cosine()), 2)
    picked = picks(f"{arguments} -k 2")
    assert picked.iloc[:, 0].tolist() == (IDS[rows].tolist() if "id" in picked else rows)
    assert ("id" in picked) == arguments.startswith(("table", "features"))
    assert picked["gain"].tolist() == pytest.approx(gains, rel=1e-5)
    assert picked["count"].tolist() == [5, 3]


@pytest.mark.parametrize(
    "name", ["facility-location", "graph-cut", "logdet", "saturated-coverage --tau 3"]
)
def test_each_function_picks_as_the_one_that_it_prints(select, name):
    code, out, _ = select(f"z.npy -k 2 --function {name} --no-normalize --given pair.npy")
    f = eval(out.split(" by ")[1].splitlines()[0].removesuffix("."), vars(sk))
    assert code == 0 and type(f).__name__.lower() == name.split()[0].replace("-", "")
    gains = pd.read_csv("z.picks.csv")["gain"]
    assert gains.tolist() == pytest.approx(literal_greedy(f, 2, given=Z[[1, 3]])[1], rel=1e-5)


@pytest.mark.parametrize("name", ["graph-cut", "logdet", "saturated-coverage"])
def test_the_default_settings_do_not_depend_on_the_unit(picks, name):
    np.save("large.npy", 1000 * Z)
    small, large = (picks(f"{z}.npy -k 3 --no-normalize --function {name}") for z in ("z", "large"))
    pd.testing.assert_frame_equal(small, large, rtol=1e-4)


@pytest.mark.parametrize("role", ["query", "given"])
@pytest.mark.parametrize(
    ("file", "other", "rows"),
    [
        ("table.csv", "swapped.csv", [1, 3]),
        ("table.csv", "pair.npy", [1, 3]),
        ("table.csv", "one.csv", [3]),
        ("z.npy", "one.csv", [3]),
        ("z.npy", "vector.npy", [3]),
    ],
)
def test_further_rows_are_matched_by_name_or_else_by_position(picks, role, file, other, rows):
    _, gains = literal_greedy(sk.FacilityLocation(sk.Cosine()), 2, **{role: Z[rows]})
    picked = picks(f"{file} -k 2 --{role} {other}")
    assert picked["gain"].tolist() == pytest.approx(gains, abs=1e-5)


def test_by_class_any_first_part_of_the_file_has_each_class_in_proportion(picks):
    labels = np.array(["rare"] * 10 + ["common"] * 90 + ["usual"] * 50)
    np.savez("classes.npz", z=np.random.default_rng(0).normal(size=(150, 4)), y=labels)
    picked = labels[picks("classes.npz -k 20% --by-class")["row"]]
    assert picked[:3].tolist() == ["common", "usual", "rare"]
    for k in (15, 30):
        assert np.unique(picked[:k], return_counts=True)[1] == pytest.approx(
            np.array([90, 10, 50]) * k / 150, abs=1
        )


@pytest.mark.parametrize(("k", "count"), [("8", 8), ("100%", 8), ("31.25%", 3), ("0.1%", 1)])
def test_k_is_a_count_or_the_nearest_to_a_share(picks, k, count):
    assert picks(f"z.npy -k {k}")["row"].nunique() == count


def test_ids_are_written_as_they_came_and_never_as_formulas(select):
    ids = ["007", "1e5", "1.50", "NA", "e\u0301.png", 'a,"b"', "=1+1", "-3"]
    pd.DataFrame(Z).add_prefix("x").assign(id=ids).to_csv("typed.csv", index=False)
    assert select("typed.csv -k 8 --no-picture")[0] == 0
    with open("typed.picks.csv", encoding="utf-8-sig", newline="") as file:
        written = {line["id"] for line in csv.DictReader(file)}
    assert written == set(ids) - {"=1+1"} | {"'=1+1"}


def test_text_under_a_name_that_ends_in_id_is_the_id(picks):
    pd.read_csv("bare.csv").assign(doc_id=list("pqrstuvw")).to_csv("docs.csv", index=False)
    assert picks("docs.csv -k 8")["id"].sort_values().tolist() == list("pqrstuvw")


def test_ids_in_an_array_keep_all_their_digits(picks):
    ids = [2**64 - 1 - row for row in range(8)]
    np.savez("hashed.npz", z=Z, ids=np.array(ids, np.uint64))
    assert set(picks("hashed.npz -k 8")["id"]) == set(map(str, ids))


@pytest.mark.parametrize("known", [0, 3])
def test_coverage_is_the_share_of_squared_distance_that_the_picks_remove(known):
    rows = 100 + np.random.default_rng(0).normal(size=(5000, 3))
    given, order, usual = rows[:known] + 0.1, np.arange(4999, 4799, -1), 2 * rows.var(0).sum()
    curves = coverage(rows, order, rows, given if known else None, usual**0.5, seed=0)
    nearest = np.minimum.accumulate(cdist(np.r_[given, rows[order]], rows, "sqeuclidean"))
    assert curves.counts[[0, -1]].tolist() == [1, 200]
    expected = 1 - nearest[known + curves.counts - 1].mean(1) / usual
    assert curves.picked == pytest.approx(expected, abs=1e-5)


def test_the_picture_shows_the_picks_beside_a_random_pick(select):
    code, out, _ = select("z.npy -k 2 --no-normalize --picture z.svg")
    squares = cdist(Z, Z, "sqeuclidean")
    share = 1 - squares[pd.read_csv("z.picks.csv")["row"]].min(0).mean() / squares.mean()
    drawn = " ".join(ElementTree.parse("z.svg").getroot().itertext())
    assert code == 0 and f"{share:.1%}" in out
    assert f"facility-location: {share:.1%} at k = 2" in drawn and "random: " in drawn


def test_picks_that_gain_nothing_are_pointed_out(select):
    np.save("copies.npy", np.eye(2)[[0, 0, 1, 1, 1]] / 2)
    assert "3 of them gained nothing" in select("copies.npy -k 5 --no-picture")[1]
    assert "gained nothing" not in select("copies.npy -k 2 --no-picture")[1]


def test_the_picture_goes_beside_the_csv(select):
    assert select("z.npy -k 1 --output mine.csv")[0] == 0
    assert Path("mine.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_a_progress_bar(select, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert ("Selecting" in select("z.npy -k 2 --no-picture")[2]) == is_terminal


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nothing.csv -k 2", "no such file"),
        ("z.npy -k 9", "-k is 9, but there are only 8 rows"),
        *((f"z.npy -k {k}", "-k must be") for k in ("0", "0.05", "-1", "101%", "0%", "1,000")),
        ("z.npy -k 2 --by-class", "--labels"),
        ("some.csv -k 2 --by-class", "row 3, column 'label' is empty"),
        ("coded.csv -k 2", "--label-column"),
        ("coded.npy -k 2", "'coded:3' may not be a feature"),
        ("twice.csv -k 2", "the same id, 'p'"),
        ("two.npz -k 2", "--variable"),
        ("two.npz -k 2 --variable z --id-column group", "the same id, '0'"),
        ("nan.npy -k 2", "nan.npy: row 7"),
        ("same.npy -k 2", "--no-normalize"),
        ("same.npy -k 2 --no-normalize", "all its rows are equal"),
        ("z.npy -k 2 --query nan.npy", "nan.npy: row 7"),
        ("z.npy -k 2 --query none.npy", "none [0, 2]"),
        ("z.npy -k 2 --query wide.npy", "wide.npy: its rows have 3 features"),
        ("bare.csv -k 2 --given two.npz", "several arrays"),
        ("bare.csv -k 2 --query renamed.csv", "bare.csv has 'v', 'w'"),
        ("bare.csv -k 2 --given wider.csv", "bare.csv has 'w'"),
        ("z.npy -k 2 --query pair.npy --function saturated-coverage", "cannot search"),
        ("z.npy -k 2 --tau 0", "--tau must be positive"),
        ("z.npy -k 2 --tau 1e-9", "every similarity is 0 or 1"),
        ("z.npy -k 2 --function logdet", "Pass a smaller -k"),
        ("z.npy -k 2 --query one.csv --output one.csv", "in use"),
        ("z.npy -k 2 --output z.png", "--picture"),
        ("z.npy -k 2 --picture z.doc", "a picture's suffix"),
        ("z.npy -k 2 --picture missing/z.png", "does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(select, monkeypatch, arguments, cause):
    monkeypatch.setattr(logdet, "room_for_factors", lambda task: 0)
    Path("z.picks.csv").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, out, err = select(arguments)
    assert (code, out, len(err.splitlines())) == (1, "", 1) and cause in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
