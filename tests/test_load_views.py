"""`load_views` on small files in each layout that public multi-view data comes in."""

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import savemat

from simkernels.ciml.loading import load_views, read
from simkernels.ciml.loading.reading import Reading

RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(size=(12, 3)), RANDOM.integers(1, 200, (12, 20)).astype(np.uint8)
Y = np.arange(12) % 3 + 1
PRESENT = np.ones((12, 2), np.uint8)
PRESENT[[1, 4], 0] = PRESENT[7, 1] = 0


def cell(*arrays):
    holder = np.empty(len(arrays), object)
    for place, array in enumerate(arrays):
        holder[place] = array
    return holder


def assert_views(data, *expected):
    assert data.view_sizes == [np.shape(view)[1] for view in expected]
    for view, values in zip(data.views, expected, strict=True):
        assert view.dtype == np.float64
        np.testing.assert_allclose(
            view.toarray() if sparse.issparse(view) else view, values, rtol=1e-12
        )


@pytest.fixture
def load(tmp_path):
    def from_variables(variables, **arguments):
        savemat(tmp_path / "data.mat", variables, oned_as="column")
        return load_views(tmp_path / "data.mat", **arguments)

    return from_variables


LAYOUTS = {
    "cell": {"X": cell(A, B), "Y": Y.astype(np.uint8)},
    "cell in columns": {"data": cell(A.T, B.T), "truth": Y.astype(float)},
    "each its own way": {"fea": cell(A.T, B), "gt": Y[None]},
    "sparse": {"X": cell(sparse.csc_matrix(A.T), sparse.csc_matrix(B.T * 1.0)), "Y": Y},
    "loose": {"X10": B.T, "X9": A.T, "gt": Y},
    "unheard-of names": {"colour": A, "texture": B, "plant": Y, "k": 3},
    "views named X and Y": {"X": A, "Y": B, "label": Y},
    "struct": {"set": {"X": cell(A, B), "y": Y}},
    "labels for each view": {"data": cell(A, B), "truelabel": cell(Y, Y)},
    "class names too": {"X": cell(A, B), "Y": Y, "classes": cell("a", "bc", "d")},
    "split": {
        **{"x1_test": A[9:], "x2_test": B[9:], "gt_test": Y[9:]},
        **{"x1_train": A[:9], "x2_train": B[:9], "gt_train": Y[:9]},
    },
    "a cell, and its matrices again": {
        "X": cell(A, B),
        "a": A,
        "b": sparse.csc_matrix(B.T),
        "Y": Y,
    },
    "split cells": {
        **{"trainX": cell(A[:8], B[:8]), "testX": cell(A[8:], B[8:])},
        **{"trainY": Y[:8], "testY": Y[8:]},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mat_file_opens_with_no_arguments(load, layout):
    data = load(LAYOUTS[layout])
    assert_views(data, A, B)
    assert data.labels.tolist() == Y.tolist() and data.labels.dtype == np.int64
    assert data.ids is None and data.feature_names == [None, None]


def test_a_version_7_3_mat_file(tmp_path):
    path = tmp_path / "data.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        # MATLAB writes in column order, so HDF5 sees every matrix transposed.
        cells = [file.create_dataset(f"#refs#/{i}", data=x.T).ref for i, x in enumerate((A, B))]
        file.create_dataset("X", data=[cells], dtype=h5py.ref_dtype)
        file["X"].attrs["MATLAB_class"] = np.bytes_("cell")
        file["Y"] = Y[None] * 1.0
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.0 MAT-file".ljust(124) + b"\x00\x02IM")
    data = load_views(path)
    assert_views(data, A, B)
    assert data.labels.tolist() == Y.tolist()


def test_an_npz_file_with_ids_and_words(tmp_path):
    words = np.array(["", "oak", "elm", "ash"])[Y]
    np.savez(tmp_path / "data.npz", b=B, a=A, id=np.arange(12) + 100, tree=words)
    data = load_views(str(tmp_path / "data.npz"))
    assert_views(data, A, B)
    assert (data.view_names, data.ids[0], data.labels.tolist()) == (["a", "b"], "100", list(words))


def test_labels_and_ids_saved_as_utf_8_bytes_become_text(tmp_path):
    words, ids = np.array(["", "chêne", "orme", "frêne"])[Y], [f"é{i}" for i in range(12)]
    np.savez(tmp_path / "data.npz", a=A, b=B, y=np.char.encode(words), id=np.char.encode(ids))
    data = load_views(tmp_path / "data.npz")
    assert (data.labels.tolist(), data.ids.tolist()) == (words.tolist(), ids)


def test_no_labels_one_hot_labels_and_a_view_of_one_feature(load):
    data = load({"X": cell(A.T, B.T, A[:, :1])})
    assert_views(data, A, B, A[:, :1])
    assert data.labels is None
    assert load({"X1": A, "X2": B, "Y": np.eye(3)[Y - 1]}).labels.tolist() == (Y - 1).tolist()


@pytest.mark.parametrize(
    ("zeroed", "name", "mask", "arguments"),
    [
        (True, "W", PRESENT, {}),
        (True, "W", 1 - PRESENT.T, {}),
        (False, "ind", PRESENT, {}),
        (False, "missing", 1 - PRESENT, {}),
        (False, "W", PRESENT, {"mask": "W"}),
    ],
)
def test_a_mask_becomes_rows_of_nan(load, zeroed, name, mask, arguments):
    kept = PRESENT if zeroed else np.ones_like(PRESENT)
    variables = {"V1": A * kept[:, :1], "V2": B * kept[:, 1:], "label": Y, name: mask}
    a, b = np.where(PRESENT[:, :1], A, np.nan), np.where(PRESENT[:, 1:], B, np.nan)
    assert_views(load(variables, **arguments), a, b)
    assert_views(load(variables, views=["V2", "V1"], **arguments), b, a)


SQUARE = RANDOM.normal(size=(12, 12))


@pytest.mark.parametrize(
    ("variables", "argument", "value", "views"),
    [
        ({"X": cell(A.T, 2 * A.T)}, "samples_in", "columns", [A, 2 * A]),
        ({"X": cell(SQUARE, -SQUARE), "Y": Y}, "samples_in", "columns", [SQUARE.T, -SQUARE.T]),
        ({"X": cell(A, B), "Z": cell(B, -A), "Y": Y}, "views", "Z", [B, -A]),
        ({"X": cell(A, B), "extra": -A, "Y": Y}, "views", "X", [A, B]),
        ({"X": cell(A, B), "coarse": Y % 2, "fine": Y}, "labels", "fine", [A, B]),
        ({"X": cell(A, B), "fold": Y}, "labels", False, [A, B]),
        ({"a": A, "b": B, "W": SQUARE + SQUARE.T, "Y": Y}, "views", ["a", "b"], [A, B]),
        ({"a": A, "b": B, "code": np.eye(3)[Y - 1]}, "labels", "code", [A, B]),
        ({"a": A, "b": B, "weight": A[:, 0], "Y": Y}, "views", ["a", "b"], [A, B]),
        ({"X": cell(A, B), "W": PRESENT, "Y": Y}, "mask", "W", None),
    ],
)
def test_an_ambiguous_file_lists_its_variables_and_names_the_argument(
    load, variables, argument, value, views
):
    with pytest.raises(
        ValueError, match=rf"data\.mat: .* {argument}=.*The file has: .*\[\d+, \d+\]"
    ):
        load(variables)
    settled = load(variables, **{argument: value})
    if views:
        assert_views(settled, *views)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"X": cell(A, B), "Y": Y[:-1]}, "11 labels"),
        ({"X1": A, "X2": B[:-1], "Y": Y}, "number of samples"),
        ({"X": cell(np.where(A[4, 1] == A, np.nan, A), B), "Y": Y}, "row 5, column 'X.1.:2'"),
        ({"X": cell(A, B), "Y": np.where(Y == 2, np.nan, Y)}, "one class for each sample"),
        ({"X": cell(A, B, Y)}, "labels"),
        ({"X": np.ones((2, 12, 3)), "Y": Y}, "number of samples"),
        (
            {"a_train": A, "a_test": A, "b_train": B, "b_test": B, "Y_train": Y},
            "same views and labels",
        ),
    ],
)
def test_a_bad_mat_file_names_its_cause(load, variables, cause):
    with pytest.raises(ValueError, match=cause):
        load(variables)


COLOUR = "id,species,r,g\n007,oak,0.5,1.5\n7,elm,2.5,3.5\nNA,oak,4.5,5.5\n"
TEXTURE = "Leaves\n\nID;rough;Species\nx9;0,25;ash\nNA;0,75;oak\n007;1,25;oak\n"


@pytest.fixture
def join(tmp_path):
    def from_texts(*texts, **arguments):
        paths = [tmp_path / f"{name}.csv" for name in ("colour", "texture", "third")[: len(texts)]]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding="utf-8")
        return load_views(paths, **arguments)

    return from_texts


@pytest.mark.parametrize("arguments", [{}, {"id_column": "id", "label_column": "species"}])
def test_csv_files_are_joined_on_their_ids_as_text(join, arguments):
    data = join(COLOUR, TEXTURE, **arguments)
    nan = np.nan
    assert_views(
        data, [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5], [nan, nan]], [[1.25], [nan], [0.75], [0.25]]
    )
    assert data.ids.tolist() == ["007", "7", "NA", "x9"]
    assert data.labels.tolist() == ["oak", "elm", "oak", "ash"]
    assert (data.view_names, data.feature_names) == (["colour", "texture"], [["r", "g"], ["rough"]])


def test_labels_in_a_file_of_their_own_and_an_empty_row_of_features(join):
    data = join("id,x,y\na,,\nb,1.5,2.5\n", "id,label\nc,5\nb,4\na,3\n", "id,z\nb,0.5\na,9.5\n")
    assert_views(data, [[np.nan, np.nan], [1.5, 2.5]], [[9.5], [0.5]])
    assert data.labels.tolist() == [3, 4]


def test_remarks_and_a_label_column_yet_to_be_filled_are_passed_over(join):
    data = join("id,label,x,Notes\na,,0.5,torn\nb,,1.5,\n")
    assert_views(data, [[0.5], [1.5]])
    assert data.labels is None


def test_without_ids_rows_are_matched_by_position(join):
    data = join("0.5,1.5\n2.5,3.5\n", ",a\n0,4.5\n1,5.5\n")
    assert_views(data, [[0.5, 1.5], [2.5, 3.5]], [[4.5], [5.5]])
    assert (data.ids.tolist(), data.labels, data.feature_names) == (["0", "1"], None, [None, ["a"]])


def test_a_saved_index_that_is_out_of_order_is_the_id(join):
    assert_views(join(pd.DataFrame(A).to_csv(), pd.DataFrame(B)[::-1].to_csv()), A, B)


def measurements(**extra):
    return pd.DataFrame(np.vstack([A, A + 1]), columns=["a", "b", "c"]).assign(**extra)


@pytest.mark.parametrize(
    "table",
    [
        measurements(digit=np.arange(24) % 3),
        measurements(n=np.arange(24)),
        measurements(patient=np.arange(24)[::-1] * 7),
        measurements(label=["x", "y"] * 12, code=[0, 1] * 12),
    ],
    ids=lambda table: table.columns[-1],
)
def test_an_id_or_a_label_is_not_taken_as_a_feature(join, table):
    name, text = table.columns[-1], table.to_csv(index=False)
    with pytest.raises(ValueError, match=f"colour.csv: column '{name}' may not be a feature"):
        join(text)
    assert join(text, ignore_columns=name).view_sizes == [3]
    assert join(text, feature_columns=name).view_sizes == [4]


@pytest.mark.parametrize(
    ("texture", "cause"),
    [
        ("id,t\n7,0.5\nNA,0.5\n7,0.5\n", "rows 2 and 4 have the same id, '7'"),
        ("id,species,t\nNA,oak,0.5\n7,ash,0.5\n", "'ash' in row 3 of .*'elm' in row 3 of .*colour"),
        ("id,t,u\n7,0.5,0.5\n\nNA,0.5,\n", "row 4, column 'u' .* partly empty"),
        ("id,t\n7,0.5\n,0.5\nNA,0.5\n", "row 3, column 'id' is empty"),
        ("id,t\n7,0.5\nnew,0.5\n", "row 3 of .* has no label"),
        ("id,t\n7,0.5\nna,0.5\n", "spelt 'NA'"),
        ("id,t\n7,0.5\n\uff2e\uff21,0.5\n", "spelt 'NA'"),
        ("t,u\n0.5,0.5\n1.5,0.5\n2.5,0.5\n", "no id column"),
        ("id,t\np,0.5\nq,0.5\n", "none of its ids"),
        ("id,t,shade\n7,0.5,red\nNA,0.5,red\n", "'shade' holds no numbers"),
    ],
)
def test_a_bad_csv_file_is_refused_with_its_name_and_row(join, texture, cause):
    with pytest.raises(ValueError, match=cause) as error:
        join(COLOUR, texture)
    assert "texture.csv" in str(error.value) or cause == "none of its ids"


def test_labels_and_label_column_name_a_column_or_a_variable_alike(join, load):
    assert join(COLOUR.replace("species", "tree"), labels="tree").labels[1] == "elm"
    assert load({"X": cell(A, B), "a": Y % 2, "b": Y}, label_column="b").labels[2] == 3
    with pytest.raises(ValueError, match="no column 'kind'"):
        join(COLOUR, label_column="kind")


def holed(view, *rows):
    view = view.astype(float)
    view[list(rows)] = np.nan
    return view


TEXTURE_VIEW, COLOUR_VIEW = holed(A, 1, 4), holed(B, 7)


@pytest.mark.parametrize("views", [(), ["colour", "texture"]])
@pytest.mark.parametrize("mask", [None, "mask"])
def test_a_mask_s_columns_are_matched_to_the_views_empty_rows(load, views, mask):
    variables = {"texture": A * PRESENT[:, :1], "colour": B * PRESENT[:, 1:], "mask": PRESENT}
    assert_views(load(variables, views=views, mask=mask), COLOUR_VIEW, TEXTURE_VIEW)


def test_without_empty_rows_a_mask_takes_its_order_from_the_user_not_the_alphabet(load):
    variables = {"texture": A, "colour": B, "mask": PRESENT, "y": Y}
    with pytest.raises(ValueError, match="order of its columns, with views="):
        load(variables)
    assert_views(load(variables, views=["texture", "colour"]), TEXTURE_VIEW, COLOUR_VIEW)


def test_a_mask_that_the_empty_rows_contradict_is_refused(load):
    with pytest.raises(ValueError, match="empty rows of another view"):
        load({"V1": A, "V2": B * PRESENT[:, :1], "mask": PRESENT, "y": Y})
    with pytest.raises(ValueError, match="1 where the views are empty"):
        load({"V1": TEXTURE_VIEW, "V2": COLOUR_VIEW, "W": 1 - PRESENT, "y": Y}, mask="W")


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("rows", [(2, 9), (0, 11), (11, 5)])
def test_without_ids_an_empty_row_is_a_missing_view(join, rows, width, header):
    views = holed(A[:, :width], rows[0]), holed(2 * A, rows[1])
    frames = (pd.DataFrame(view).add_prefix("x") for view in views)
    assert_views(join(*(frame.to_csv(index=False, header=header) for frame in frames)), *views)


def test_empty_rows_that_are_only_gaps_are_skipped_and_unclear_ones_refused(join):
    assert_views(join("a\n0.5\n\n1.5\n", "b\n2.5\n3.5\n\n"), [[0.5], [1.5]], [[2.5], [3.5]])
    with pytest.raises(ValueError, match="empty rows lie in different places"):
        join("a\n0.5\n\n1.5\n2.5\n", "b\n2.5\n3.5\n\n\n4.5\n")


def test_saved_indexes_that_differ_are_refused_until_their_meaning_is_given(join):
    texts = pd.DataFrame(A)[:-1].to_csv(), pd.DataFrame(2 * A)[1:].to_csv()
    with pytest.raises(ValueError, match=r"'Unnamed: 0'.* with id_column"):
        join(*texts)
    assert_views(join(*texts, id_column="Unnamed: 0"), holed(A, 11), holed(2 * A, 0))
    assert_views(join(*texts, ignore_columns="Unnamed: 0"), A[:-1], 2 * A[1:])


def test_a_shared_column_of_distinct_words_is_the_id(join):
    data = join("patient,x\np,0.5\nq,1.5\n", "patient,x\nq,2.5\np,3.5\n")
    assert_views(data, [[0.5], [1.5]], [[3.5], [2.5]])


LONG, CODES = RANDOM.normal(size=(24, 3)), np.arange(24) % 3


@pytest.mark.parametrize("views", [(), ["X1", "X2"]])
@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (CODES + 1, CODES),
        (CODES / 2, CODES),
        (CODES, np.array(["cat", "dog", "eel"])[CODES]),
        (1000 + 3 * np.arange(24), CODES),
    ],
)
def test_an_id_or_a_label_in_an_array_is_not_taken_as_a_feature(load, column, labels, views):
    variables = {"X1": np.c_[LONG, column], "X2": LONG, "y": labels}
    with pytest.raises(ValueError, match="'X1:4' may not be a feature"):
        load(variables, views=views)
    assert_views(load(variables, views=views, ignore_columns="X1:4"), LONG, LONG)
    for title in ("X1:4", "X1"):
        assert_views(load(variables, views=views, feature_columns=title), variables["X1"], LONG)


def test_one_hot_labels_are_no_features_but_a_trait_of_one_class_is(join):
    table = measurements(label=CODES, is_cat=CODES == 0)
    assert join(table.to_csv(index=False)).view_sizes == [4]
    with pytest.raises(ValueError, match=r"'is_cat' may not be a feature.*is_dog, is_eel.*one-hot"):
        join(table.assign(is_dog=CODES == 1, is_eel=CODES == 2).to_csv(index=False))


def test_a_missing_label_in_an_array_of_text_is_not_a_class(load):
    with pytest.raises(ValueError, match="sample 2 of y has no label"):
        load({"X": cell(A, B), "y": np.array(["oak", "nan", "elm"] * 4)})


def test_numbers_named_like_an_id_beside_the_id_are_not_dropped_in_silence(join):
    text = "id,index,x\na,40,0.5\nb,17,1.5\n"
    with pytest.raises(ValueError, match="'index' may not be a feature"):
        join(text)
    assert_views(join(text, feature_columns="index"), [[40, 0.5], [17, 1.5]])


def test_a_spreadsheet_s_true_and_false_beside_an_empty_row(join):
    data = join("id,f,x\na,TRUE,0.5\nb,,\nc,FALSE,1.5\n", "id,z\na,0.5\nb,1.5\nc,2.5\n")
    np.testing.assert_array_equal(data.views[0], [[1, 0.5], [np.nan, np.nan], [0, 1.5]])


def test_a_view_may_be_missing_for_every_sample(join):
    empty = "id,u,v\na,,\nb,,\n"
    assert_views(join("id,x\na,0.5\nb,1.5\n", empty), [[0.5], [1.5]], np.full((2, 2), np.nan))
    with pytest.raises(ValueError, match="no values in any view"):
        join(empty)


def test_one_sample_opens_once_its_side_is_given(tmp_path):
    np.savez(tmp_path / "one.npz", X1=A[:1], X2=B[:1], y=[2], id=["p"])
    data = load_views(tmp_path / "one.npz", samples_in="rows")
    assert_views(data, A[:1], B[:1])
    assert (data.labels.tolist(), data.ids.tolist()) == ([2], ["p"])


def test_matrices_named_like_parts_beside_a_whole_one_are_views(tmp_path):
    np.savez(tmp_path / "a.npz", image=B, train_stats=A, test_stats=-A, y=Y)
    assert_views(load_views(tmp_path / "a.npz"), B, -A, A)


def test_the_parts_of_a_data_set_are_not_read_as_views_in_columns(load):
    parts = {"": B, "V": B[:8], "Te": B[:6]}
    views = {f"X{part}{k}": x * float(k) for part, x in parts.items() for k in (1, 2)}
    labels = {"trainLabel": Y, "tuneLabel": Y[:8], "testLabel": Y[:6]}
    for variables, choice in [(views | labels, None), (views | labels, False), (views, None)]:
        with pytest.raises(ValueError, match="with views=NAME"):
            load(variables, labels=choice)
    data = load(views | labels, views=["X1", "X2"])
    assert_views(data, B, 2.0 * B)
    assert data.labels.tolist() == Y.tolist()


def test_each_part_may_name_its_samples_anew(tmp_path):
    part = {"a": A, "b": B, "y": Y, "id": np.arange(12), "site": ["u", "v"] * 6}
    parts = {f"{name}_{side}": v for name, v in part.items() for side in ("train", "test")}
    np.savez(tmp_path / "a.npz", **parts)
    assert load_views(tmp_path / "a.npz").ids.tolist() == [*map(str, range(12))] * 2


def test_images_are_flattened(tmp_path, load):
    images = B.reshape(12, 4, 5, 1)
    np.savez(tmp_path / "a.npz", a=images, b=A[:, :, None])
    assert_views(load_views(tmp_path / "a.npz"), B, A)
    assert_views(load({"X": cell(np.moveaxis(images[..., 0], 0, -1), A), "Y": Y}), B, A)


def test_a_sparse_view_stays_sparse_and_stores_nan_where_it_is_missing(load):
    wide = sparse.hstack([sparse.csc_matrix(A), sparse.csc_matrix((12, 500))], "csc")
    view = load({"V1": wide, "V2": B, "mask": PRESENT, "y": Y}, mask="mask").views[0]
    expected = wide.toarray() * PRESENT[:, :1]
    expected[[1, 4], 0] = np.nan
    assert sparse.issparse(view) and view.nnz == 32
    np.testing.assert_array_equal(view.toarray(), expected)
    with pytest.raises(ValueError, match="'V1:504' may not be a feature"):
        load({"V1": sparse.hstack([wide, Y[:, None]]), "V2": B, "y": Y})


def test_each_view_may_have_a_file_of_any_format(tmp_path):
    np.save(tmp_path / "a.npy", A)
    sparse.save_npz(tmp_path / "b.npz", sparse.csr_matrix(B))
    pd.DataFrame({"c": list(-A), "d": list(B)}).to_parquet(tmp_path / "c.parquet", index=False)
    np.savetxt(tmp_path / "labels.txt", Y)
    data = load_views(sorted(tmp_path.iterdir()))
    assert_views(data, A, B, -A, B)
    assert (data.view_names, data.labels.tolist()) == (list("abcd"), Y.tolist())


def test_the_same_whole_numbers_in_each_table_may_be_the_ids(join):
    texts = "patient,x\n70,0.5\n12,1.5\n45,2.5\n", "patient,x\n45,3.5\n70,4.5\n12,5.5\n"
    with pytest.raises(ValueError, match="matched on 'patient'"):
        join(*texts)
    assert_views(join(*texts, id_column="patient"), [[0.5], [1.5], [2.5]], [[4.5], [5.5], [3.5]])


def test_an_id_comes_out_as_it_went_in_though_its_accents_are_composed_in_another_file(join):
    data = join("id,x\ne\u0301,0.5\nb,1.5\n", "id,y\nb,2.5\n\xe9,3.5\n")
    assert (data.ids.tolist(), data.views[1].tolist()) == (["e\u0301", "b"], [[3.5], [2.5]])


def test_new_samples_need_no_labels_to_be_read_as_the_earlier_ones_were(load, join, tmp_path):
    earlier = load({"X": cell(A.T, -A.T), "Y": Y}).reading
    savemat(tmp_path / "new.mat", {"X": cell(A[:5].T, -A[:5].T)})
    assert_views(read(tmp_path / "new.mat", Reading(), earlier), A[:5], -A[:5])
    earlier = join(COLOUR).reading
    (tmp_path / "new.csv").write_text(COLOUR.replace("elm", ""))
    assert read(tmp_path / "new.csv", Reading(), earlier).view_sizes == [2]


@pytest.mark.parametrize("absent", [None, []])
def test_a_new_sample_may_lack_a_column_of_vectors(tmp_path, absent):
    frame = pd.DataFrame({"a": A.tolist(), "b": [absent, *B[1:].tolist()], "age": A[:, 0]})
    for name, rows in (("old", frame), ("new", frame[:1])):
        rows.to_json(tmp_path / f"{name}.jsonl", orient="records", lines=True, double_precision=15)
    old = load_views(tmp_path / "old.jsonl")
    assert_views(old, A, holed(B, 0), A[:, :1])
    new = read(tmp_path / "new.jsonl", Reading(), old.reading)
    assert_views(new, A[:1], holed(B, 0)[:1], A[:1, :1])


def test_class_names_and_a_view_of_one_feature_are_not_taken_for_the_labels(load):
    with pytest.raises(ValueError, match="classes could be the labels, or something else"):
        load({"X1": A, "X2": -A, "classes": cell("oak", "elm", "ash")})
    with pytest.raises(ValueError, match="X3 could be the labels, or something else"):
        load({"X1": A, "X2": B, "X3": Y}, samples_in="rows")


def test_a_table_of_nothing_but_float32_keeps_its_index(tmp_path):
    pd.DataFrame(A, dtype=np.float32).add_prefix("a")[4:].to_parquet(tmp_path / "a.parquet")
    data = load_views(tmp_path / "a.parquet")
    assert_views(data, A[4:].astype(np.float32))
    assert data.ids.tolist() == [str(row) for row in range(4, 12)]


def test_remarks_are_not_the_labels_though_every_other_column_is_spoken_for(join):
    data = join("x,label\n0.5,a\n1.5,b\n", "z,notes\n2.5,ok\n3.5,ok\n", feature_columns="z")
    assert data.labels.tolist() == ["a", "b"]
