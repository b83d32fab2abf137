"""Files as people save them, read through the report's reader, and output that is safe to fail."""

import base64
import errno
import json
import os
import signal
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from pyarrow import parquet
from scipy import sparse
from scipy.io import savemat

from simkernels.files import source
from simkernels.files.arrays import dense
from simkernels.files.atomic import check_writable, replacing
from simkernels.files.embeddings import read_embeddings
from simkernels.files.formats import read_files
from simkernels.files.samples import Choices

CLEAN = "label,x,y\ncafé,1.5,-2.25\nNA,1200.5,0.125\ncafé,2.5,1.75\nNA,0.5,3.5\n"
VALUES = [[1.5, -2.25], [1200.5, 0.125], [2.5, 1.75], [0.5, 3.5]]


def read_file(path):
    return read_files([path])[path]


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
    "dates": with_column("day", ["2024-01-05", "2024-01-06", "07/01/2024", "8.1.2024 10:30"]),
    "lists of words": with_column("tags", ["[]", "[]", "[]", "['a']"]),
    "a line break in a cell": with_column("text", ["a", '"b\n""c"""', "d", "e"]),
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
    "no rows of data": "label,x,y\n",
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
    "'red oak' .row 4.* and 'red.xa0oak' .row 2": CLEAN.replace("café", "red oak").replace(
        " ", "\xa0", 1
    ),
    "width": CLEAN.replace("NA", "\uff2e\uff21", 1),
    "line 6 is the header again": CLEAN + CLEAN,
    "line 4 is the header again": "0,1,label\n0.5,1.5,a\n2.5,3.5,b\n" * 2,
    'line 3 has a stray "': with_column("text", ["a", '"b', "c", '"d']),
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
    arrays = {name: dense(array).tolist() for name, array in read_file(tmp_path / "a.mat").items()}
    assert arrays == {"s.X{1}": [[1, 0, 0], [0, 1, 0]], "s.X{2}": [[1] * 4] * 2, "s.y": ["a", "bc"]}


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.97])
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.mat"])
def test_a_truncated_file_of_arrays_is_refused_by_name(tmp_path, name, share):
    path, x = tmp_path / name, np.arange(600.0).reshape(20, 30)
    {"a.npy": np.save, "a.npz": np.savez, "a.mat": lambda p, x: savemat(p, {"x": x})}[name](path, x)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name}: .*(empty|cut short)"):
        read_file(path)


def test_python_objects_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", y=np.array(["a", None], object))
    with pytest.raises(ValueError, match="could run code"):
        read_file(tmp_path / "a.npz")


def test_the_size_limit_counts_what_a_file_unpacks_to(tmp_path, monkeypatch, read):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((100, 100)))
    savemat(tmp_path / "a.mat", {"x": np.zeros((100, 100))}, do_compression=True)
    monkeypatch.setattr(source, "MAX_BYTES", 10_000)
    monkeypatch.setattr(source, "MAX_TEXT_BYTES", 10_000)
    for name in ("a.npz", "a.mat"):
        with pytest.raises(ValueError, match="limit"):
            read_file(tmp_path / name)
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


Z = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
Y, IDS = np.arange(12) % 3, [f"{row:03}" for row in range(12)]
WORDS = np.array(["Mild", "None", "Severe"])[Y]
ROWS = pd.DataFrame({"id": IDS, "text": "a, b", "label": Y, "n_tokens": np.arange(12) ** 2})
LISTS = ROWS.assign(embedding=Z.tolist())
WIDE = pd.concat([ROWS, pd.DataFrame(Z).add_prefix("emb_")], axis=1)
TENSORS = {"z": torch.from_numpy(Z), "labels": torch.from_numpy(Y)}


def embeddings(path, labels=None, variable=None, needs_labels=True, **choices):
    return read_embeddings(path, labels, variable, Choices(**choices), needs_labels)


def save_stream(path, table):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=5)


def save_dataset(folder, frame=LISTS, features=None):
    """As `datasets` does: shards of Arrow's stream format, in the order of state.json."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    facts = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    folder.mkdir(parents=True)
    for name, start in (("b.arrow", 0), ("a.arrow", 6), ("cache.arrow", 0)):
        save_stream(folder / name, table.replace_schema_metadata(facts).slice(start, 6))
    shards = [{"filename": "b.arrow"}, {"filename": "a.arrow"}]
    (folder / "state.json").write_text(json.dumps({"_data_files": shards}))


def save_fixed_lists(path):
    vectors = pa.FixedSizeListArray.from_arrays(Z.ravel(), 5)
    parquet.write_table(pa.table({"id": IDS, "label": Y, "z": vectors}), path, row_group_size=5)


FORMATS = {
    "lists.parquet": LISTS.to_parquet,
    "index.parquet": LISTS.set_index("id").to_parquet,
    "typed.parquet": LISTS.astype({"embedding": pd.ArrowDtype(pa.list_(pa.float32()))}).to_parquet,
    "a.parquet.gzip": lambda path: LISTS.to_parquet(path, compression="gzip"),
    "fixed.parquet": save_fixed_lists,
    "wide.PARQUET": WIDE.to_parquet,
    "mixed.parquet": LISTS.assign(words=[["a", "b"]] * 12, image=[{"bytes": b"1"}] * 12).to_parquet,
    "reversed.parquet": WIDE.iloc[:, ::-1].assign(score=Z[:, 0]).to_parquet,
    "reversed.csv": WIDE.iloc[:, ::-1].to_csv,
    "nested.parquet": ROWS.assign(id=np.char.encode(IDS), z=Z[:, None].tolist()).to_parquet,
    "a.feather": lambda path: LISTS.to_feather(path, chunksize=5),
    "a.arrow": lambda path: save_stream(path, pa.Table.from_pandas(LISTS)),
    "dataset": save_dataset,
    "a.jsonl": lambda path: LISTS.to_json(path, orient="records", lines=True),
    "text.jsonl": lambda path: LISTS.assign(embedding=Z.astype(str).tolist()).to_json(
        path, orient="records", lines=True
    ),
    "a.jsonl.gz": lambda path: LISTS.to_json(path, orient="records", lines=True),
    **{f"a.csv{end}": LISTS.to_csv for end in ("", ".gz", ".bz2", ".xz", ".zip")},
    "wide.csv": WIDE.to_csv,
    "a.xlsx": lambda path: WIDE.to_excel(path, startrow=2, startcol=1),
    "a.pt": lambda path: torch.save(TENSORS | {"id": IDS}, path),
    "rows.pt": lambda path: torch.save(
        {k: list(v) for k, v in TENSORS.items()} | {"id": IDS}, path
    ),
    "a.safetensors": lambda path: safetensors.torch.save_file(TENSORS, path),
    "padded.npz": lambda path: np.savez(path, z=Z[:, :, None], y=Y[:, None], id=IDS),
    "sparse.mat": lambda path: savemat(path, {"z": sparse.csc_matrix(Z), "y": Y, "id": IDS}),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_embeddings_labels_and_ids_that_went_in(tmp_path, name):
    path = tmp_path / name
    FORMATS[name](path)
    data = embeddings(path)
    np.testing.assert_allclose(data.embeddings, Z, rtol=1e-7)
    assert data.labels.tolist() == Y.tolist()
    assert name == "a.safetensors" or data.ids.tolist() == IDS
    if path.is_file() and path.suffix != ".csv":
        path.write_bytes(path.read_bytes()[:-41])
        with pytest.raises(ValueError, match=f"{name}: .*(cut short|line 12)"):
            embeddings(path)


@pytest.mark.parametrize(
    "written",
    [
        str,
        repr,
        lambda row: str(list(row)),
        lambda row: np.array2string(row, max_line_width=30),
        lambda row: f"tensor({row.tolist()}, device='cuda:0')",
        lambda row: f"DenseVector({row.tolist()})",
        lambda row: " ".join(map(str, row)),
        lambda row: "{" + ",".join(map(str, row)) + "}",
    ],
)
def test_a_cell_may_hold_the_text_of_a_vector(read, written):
    data = read(ROWS.assign(embedding=list(map(written, Z))).to_csv(index=False))
    np.testing.assert_allclose(data.embeddings, Z, atol=1e-7)
    assert "Not used: text, n_tokens." in data.origin and list(data.texts) == ["text"]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("[0.5 ... 1.5]", "was shortened"), ("[0.5]", "is not a list of 5"), (None, "has no value")],
)
def test_a_faulty_vector_is_refused_with_its_row(read, cell, cause):
    with pytest.raises(ValueError, match=f"row 13, column 'z.*' {cause}"):
        read(ROWS.assign(z=[*Z.tolist()[:-1], cell]).to_csv(index=False))


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([["n/a", *Z[0, 1:].tolist()], *Z[1:].tolist()], "row 1, column 'embedding' is not a list"),
        (["failed", *Z[1:].tolist()], "row 1, column 'embedding' is not a list"),
        ([[], *Z[1:].tolist()], "row 1, column 'embedding:1' has no value"),
        ([base64.b64encode(z).decode() for z in Z], "'embedding' holds no lists of numbers"),
    ],
)
def test_faulty_vectors_never_leave_the_other_numbers_as_the_embedding(tmp_path, cells, cause):
    ROWS.assign(embedding=cells).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    with pytest.raises(ValueError, match=cause):
        embeddings(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    "titles",
    [
        [f"{axis}{point}" for point in range(8) for axis in "xy"],
        [f"{'Emb ' if place == 3 else 'emb_'}{place}" for place in range(16)],
        ["e", *(f"e.{place}" for place in range(1, 16))],
        [str(step / 4) for step in range(-8, 8)],
        [*(f"ZNF{number}" for number in range(8)), *"ABCDEFGH"],
    ],
    ids=["taking turns", "retyped", "renamed by pandas", "positions", "a family of genes"],
)
def test_no_feature_is_lost_to_a_run(read, titles):
    z = np.random.default_rng(0).normal(size=(12, 16))
    data = read(pd.DataFrame(z, columns=titles).assign(label=Y).to_csv())
    np.testing.assert_allclose(data.embeddings, z, rtol=1e-12)


@pytest.mark.parametrize("others", [{"y": Y, "language": WORDS}, {"text": [*"aabcdefghijk"]}])
def test_words_that_repeat_are_not_the_labels_if_there_is_reason_to_doubt_it(read, others):
    with pytest.raises(ValueError, match="not clear what holds the labels"):
        read(pd.DataFrame(Z).assign(**others).to_csv())


def test_a_numbered_run_is_the_embedding_unless_it_is_a_few_of_the_measurements(read):
    frame = pd.DataFrame(Z).add_prefix("emb_").assign(label=Y, year=1990 + Y % 2)
    data = read(frame.to_csv(index=False))
    assert data.embeddings.shape == (12, 5) and data.origin.endswith("Not used: year.")
    assert read(frame.to_csv(index=False), feature_columns=["year"]).embeddings[1, 5] == 1991
    frame.columns = ["height", "weight", "q1", "q2", "q3", "label", "year"]
    assert read(frame.to_csv(index=False)).embeddings.shape == (12, 6)


def test_several_embeddings_are_listed_and_one_is_then_taken_by_name(tmp_path):
    path, tokens = tmp_path / "a.parquet", [list(range(row)) for row in range(1, 13)]
    WIDE.assign(image=list(-Z), tokens=tokens).to_parquet(path)
    with pytest.raises(ValueError, match=r"any of 'image', 'emb_0'\. .*The columns are: "):
        embeddings(path)
    for name, expected in [("image", -Z), ("emb_0", Z), ("EMB", Z), ("*", np.c_[ROWS.n_tokens, Z])]:
        np.testing.assert_array_equal(embeddings(path, variable=name).embeddings, expected)


def test_a_sheet_or_a_split_is_named_as_a_part_of_the_path(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Read me": ["Made in May"]}).to_excel(book, sheet_name="notes", index=False)
        LISTS[:6].to_excel(book, sheet_name="test")
        LISTS.to_excel(book, sheet_name="train")
    classes = {"_type": "ClassLabel", "names": ["Mild", "None", "Severe"]}
    save_dataset(tmp_path / "set" / "train", features={"label": classes})
    for name, labels in (("a.xlsx", Y), ("set", WORDS)):
        with pytest.raises(ValueError, match=f"{name}/train'"):
            embeddings(tmp_path / name)
        assert embeddings(tmp_path / name / "train").labels.tolist() == labels.tolist()


def test_a_sheet_s_cell_is_never_split(tmp_path):
    np.save(tmp_path / "z.npy", Z)
    labels = np.array(["a,b", "c,d", "e,f"])[Y].tolist()
    pd.DataFrame({"kind": labels}).to_excel(tmp_path / "y.xlsx", index=False)
    assert embeddings(tmp_path / "z.npy", tmp_path / "y.xlsx").labels.tolist() == labels


def test_a_second_file_may_give_only_the_ids_where_labels_are_not_needed(tmp_path):
    np.save(tmp_path / "z.npy", Z)
    ROWS[["id", "text"]].to_csv(tmp_path / "ids.csv", index=False)
    assert embeddings(tmp_path / "z.npy", tmp_path / "ids.csv", None, False).ids.tolist() == IDS


def test_a_pickle_in_a_torch_file_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"z": Trap()}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="could run code"):
        embeddings(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_a_tuple_of_tensors_in_bfloat16_that_need_gradients(tmp_path):
    z = TENSORS["z"].bfloat16()
    torch.save((z.clone().requires_grad_(), TENSORS["labels"]), tmp_path / "a.pt")
    assert embeddings(tmp_path / "a.pt").embeddings.tolist() == z.tolist()


@pytest.mark.parametrize(
    ("name", "share"),
    [("z.npy", 0.3), ("z.npz", 1.3), ("z.arrow", 1.3), ("whole.arrow", 0.3), ("wide.arrow", 1.3)],
)
def test_large_embeddings_are_not_copied(tmp_path, name, share):
    z, path = np.random.default_rng(0).random((8000, 256), np.float32), tmp_path / name
    if path.suffix == ".arrow":
        table = pa.table({"z": pa.FixedSizeListArray.from_arrays(z.ravel(), 256)})
        table = pa.table(pd.DataFrame(z)) if name == "wide.arrow" else table
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=None if name == "whole.arrow" else 1000)
    else:
        {"z.npy": np.save, "z.npz": np.savez}[name](path, z)
    tracemalloc.start()
    found = embeddings(path, needs_labels=False).embeddings
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < share * z.nbytes and found.dtype == np.float32 and (found == z).all()


def test_whole_numbers_that_all_differ_are_features(read, tmp_path):
    whole = np.random.default_rng(0).permutation(30_000)[:120].reshape(40, 3).astype(np.int16)
    np.savez(tmp_path / "a.npz", z=whole, y=np.arange(40) % 2)
    assert embeddings(tmp_path / "a.npz").embeddings.tolist() == whole.tolist()
    for area in (whole[:, 0], np.sort(whole[:, 0])):
        frame = pd.DataFrame({"area": area, "width": whole[:, 1] / 7, "label": ["a", "b"] * 20})
        assert read(frame.to_csv(index=False)).embeddings[:, 0].tolist() == area.tolist()


FISH = np.array(["tench, Tinca tinca", "ray", "goldfish, Carassius auratus, carp"])[Y]
RARE = ["gar", *FISH[1:]]
SPLITTABLE = [
    np.array([first, "boat", last])[Y]
    for first, last in [
        ("Apollo, 11", "car"),
        ("2,4-D", "car"),
        ("A|B", "B|C"),
        ("file, a", "b, c"),
    ]
]
META = {"package": list("zyxwvutsrqpo"), "text": list("qwertyuiopas"), "section": WORDS}
META = pd.DataFrame(META).assign(source=list("aabbccddeeff")).to_csv(index=False)


@pytest.mark.parametrize(
    ("text", "column", "labels"),
    [
        ("\n".join(WORDS), None, WORDS),
        ("\n".join(["grade", *WORDS]), None, WORDS),
        ("\n".join(FISH), None, FISH),
        ("\n".join(["label", *FISH]), "label", FISH),
        ("\n".join(RARE), None, RARE),
        *(("\n".join(labels), None, labels) for labels in SPLITTABLE),
        ("\n".join(["Grades of May", "", "Label", *WORDS]), None, WORDS),
        (pd.Series(FISH).to_csv(), None, FISH),
        (pd.Series(WORDS).to_csv(index=False), None, WORDS),
        (META, "section", WORDS),
        (META.replace("package", "filename"), "section", WORDS),
    ],
    ids=range(14),
)
def test_a_file_of_labels_as_people_write_it(tmp_path, text, column, labels):
    np.save(tmp_path / "z.npy", Z)
    (tmp_path / "y.txt").write_text(text)
    data = embeddings(tmp_path / "z.npy", tmp_path / "y.txt", label_column=column)
    assert data.labels.tolist() == list(labels)


def test_labels_whose_names_are_shuffled_row_numbers_are_not_matched_by_position(tmp_path):
    np.save(tmp_path / "z.npy", Z)
    names = [f"img{row}.jpg" for row in range(12)]
    pd.DataFrame({"file": names, "label": Y})[::-1].to_csv(tmp_path / "y.csv", index=False)
    with pytest.raises(ValueError, match="shuffled row numbers"):
        embeddings(tmp_path / "z.npy", tmp_path / "y.csv")
    data = embeddings(tmp_path / "z.npy", tmp_path / "y.csv", id_column="file")
    assert (data.labels.tolist(), data.ids.tolist()) == (Y.tolist(), names)


def test_a_row_of_nan_is_not_passed_over(read):
    with pytest.raises(ValueError, match="row 3, column 'label' has no label"):
        read("x,label\n0.5,1\nnan,nan\n1.5,2\n")


def test_a_full_disk_is_reported_with_the_names_of_the_files(tmp_path):
    with (
        pytest.raises(OSError, match=r"No space.*a\.json, .*a\.png"),
        replacing(tmp_path / "a.json"),
        replacing(tmp_path / "a.png"),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not list(tmp_path.iterdir())


def test_a_read_only_folder_is_found_before_any_work(tmp_path):
    tmp_path.chmod(0o555)
    folder = "/proc" if os.access(tmp_path, os.W_OK) else tmp_path  # Root may write in any other.
    with pytest.raises(OSError, match=r"model\.ciml: cannot write in"):
        check_writable(f"{folder}/model.ciml")


def test_a_kill_while_writing_leaves_nothing(tmp_path):
    with pytest.raises(SystemExit, match="143"), replacing(tmp_path / "a.csv") as draft:
        draft.write_text("half")
        assert callable(signal.getsignal(signal.SIGTERM))  # or else the next line ends pytest
        signal.raise_signal(signal.SIGTERM)
    assert not list(tmp_path.iterdir()) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
