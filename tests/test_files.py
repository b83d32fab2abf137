"""Files as people save them, read through the report's reader, and output that is safe to fail."""

import os

import numpy as np
import pytest
from scipy import sparse
from scipy.io import savemat

from simkernels.files import source
from simkernels.files.arrays import read_arrays
from simkernels.files.atomic import replacing
from simkernels.files.columns import Choices
from simkernels.files.embeddings import read_embeddings

CLEAN = "label,x,y\ncafé,1.5,-2.25\nNA,1200.5,0.125\ncafé,2.5,1.75\nNA,0.5,3.5\n"
VALUES = [[1.5, -2.25], [1200.5, 0.125], [2.5, 1.75], [0.5, 3.5]]


def with_column(name, cells):
    rows = zip([name, *cells], CLEAN.splitlines(), strict=True)
    return "".join(f"{cell},{line}\n" for cell, line in rows)


@pytest.fixture
def read(tmp_path):
    def from_text(content, **choices):
        path = tmp_path / "data.CSV"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_embeddings(path, None, None, Choices(**choices))

    return from_text


SAME = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": '"'
    + CLEAN.replace(",", '","').replace(".", ",").replace("\n", '"\n"')[:-1],
    "spaces": CLEAN.replace(",", " , "),
    "letter case": CLEAN.replace("label", "LABEL"),
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "empty rows": "\n" + CLEAN.replace("\nNA", "\n  \n,,\nNA") + ",,\n\n",
    "title": "Run 7, final\n\n" + CLEAN,
    "padded title": "Run 7,,\n,,\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separators in the header alone": CLEAN.replace("y\n", "y,,\n"),
    "an empty row below the header": with_column("id", "pqrs").replace("y\n", "y\n\n"),
    "no header": CLEAN.partition("\n")[2].replace("NA", "NA "),
    "numbered header": CLEAN.replace("x,y", "0,1"),
    "index": with_column("", [0, 1, 2, 3]),
    "shuffled index": with_column("Unnamed: 0", [7, 1, 30, 3]),
    "numeric id": with_column("Sample_ID", [17, 4, 99, 23]),
    "file names": with_column("image", ["1.jpg", "2.jpg", "3.jpg", "4.jpg"]),
    "typographic minus": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("form", SAME)
def test_a_table_as_people_save_it_reads_like_a_clean_one(read, form):
    data = read(SAME[form])
    assert data.embeddings.tolist() == VALUES
    assert data.labels.tolist() == ["café", "NA", "café", "NA"]


REFUSED = {
    "the file is empty": "",
    "no rows": "\n \n",
    "only one row": "label,x,y\n",
    "UTF-8": CLEAN.encode("cp1252"),
    "row 5, column 'y' has no value": CLEAN[:-5],
    "row 3, column 'x': '#DIV/0!' is not a number": CLEAN.replace("1200.5", "#DIV/0!"),
    "row 5, column 'x' is infinite": "Title\n\n" + CLEAN.replace("1200.5", "inf"),
    "row 2, column 'x': 'cm'": CLEAN.replace("y\n", "y\n,cm,cm\n").replace("\n,", "\nunit,"),
    "'1,234' is not a number": "label;x\na;1,234\na;2,345\nb;3,456\nb;4,567\n",
    "'5%' is not a number": with_column("share", ["5%", "6%", "7%", "8%"]),
    "row 3 has a value in column 4": CLEAN.replace("1200.5", "1,200.5"),
    "row 3, column 'label' is empty": CLEAN.replace("NA", "", 1),
    "row 2, column 'label' is empty": "x,y,label\n0.5,1.5\n2.5",
    "summary": CLEAN + "Total,1205,3.125\n",
    "letter case": CLEAN.replace("café", "Café", 1),
    "'red oak' .row 4. and 'red.xa0oak' .row 2.": CLEAN.replace("café", "red oak").replace(
        " ", "\xa0", 1
    ),
    "width": CLEAN.replace("NA", "\uff2e\uff21", 1),
    "cut short": CLEAN + '"caf',
    "'fold' may not be a feature": with_column("fold", [0, 0, 1, 1]),
    "any of 'class', 'label'": with_column("class", [0, 0, 1, 1]),
    "could be the header": "nm,1.5,2.5,4.5,6.5,9.5\na,3,1,4,1,5\na,9,2,6,5,3\n",
    "header or the first sample": "0,1,2\n5,6,7\n3,2,1\n",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_table_that_is_bad_or_ambiguous_is_refused_by_name(read, cause):
    with pytest.raises(ValueError, match=f"data.CSV: .*{cause}"):
        read(REFUSED[cause])


def test_a_doubtful_column_is_settled_either_way(read):
    text = with_column("fold", [0, 0, 1, 1])
    assert read(text, ignore_columns=["fold"]).embeddings.tolist() == VALUES
    assert read(text, feature_columns=["fold"]).embeddings[:, 0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("typed", "labels"), [("1 2", [1, 2]), ("1.0 2.0", [1, 2]), ("01 1", ["01", "1"])]
)
def test_labels_become_integers_only_where_nothing_is_lost(read, typed, labels):
    assert read("label,x\n{},0.5\n{},1.5\n".format(*typed.split())).labels.tolist() == labels


def test_matlab_cells_structs_and_sparse_matrices_become_named_arrays(tmp_path):
    cell = np.array([sparse.eye(2, 3, format="csc"), np.ones((2, 4))], object)
    savemat(tmp_path / "a.mat", {"s": {"X": cell, "y": np.array(["a", "bc"], object)}})
    arrays = {name: array.tolist() for name, array in read_arrays(tmp_path / "a.mat").items()}
    assert arrays == {"s.X{1}": [[1, 0, 0], [0, 1, 0]], "s.X{2}": [[1] * 4] * 2, "s.y": ["a", "bc"]}


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.97])
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.mat"])
def test_a_truncated_file_of_arrays_is_refused_by_name(tmp_path, name, share):
    path, x = tmp_path / name, np.arange(600.0).reshape(20, 30)
    {"a.npy": np.save, "a.npz": np.savez, "a.mat": lambda p, x: savemat(p, {"x": x})}[name](path, x)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name}: .*(empty|cut short)"):
        read_arrays(path)


def test_python_objects_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", y=np.array(["a", None], object))
    with pytest.raises(ValueError, match="could run code"):
        read_arrays(tmp_path / "a.npz")


def test_the_size_limit_counts_what_a_file_unpacks_to(tmp_path, monkeypatch, read):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((100, 100)))
    savemat(tmp_path / "a.mat", {"x": sparse.eye(100, format="csc")})
    monkeypatch.setattr(source, "MAX_BYTES", 10_000)
    for name in ("a.npz", "a.mat"):
        with pytest.raises(ValueError, match="limit"):
            read_arrays(tmp_path / name)
    with pytest.raises(ValueError, match="limit"):
        read(CLEAN * 200)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_pipe_is_written_through_its_link():
    reader, writer = os.pipe()
    with open(reader) as output:
        with open(writer, "w"), replacing(f"/dev/fd/{writer}") as draft:
            draft.write_text("new")
        assert output.read() == "new"


def test_a_write_keeps_a_link_and_the_file_s_mode(tmp_path):
    path, link = tmp_path / "out.txt", tmp_path / "link.txt"
    path.touch(mode=0o600)
    link.symlink_to(path)
    with replacing(link) as draft:
        draft.write_text("new")
    assert link.is_symlink() and (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.parametrize(
    "labels", ["a #N/A b", "a NaN b", "a nan b", "a #REF! b", "1 NA 2", "1 None 2.5"]
)
def test_a_missing_label_is_not_a_class(read, labels):
    with pytest.raises(ValueError, match="row 3, column 'label' has no label"):
        read("label,x\n{},0.5\n{},1.5\n{},2.5\n".format(*labels.split()))
