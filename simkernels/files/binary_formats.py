"""Arrow's formats as a table, and those of NumPy, MATLAB and torch as named arrays."""

import json
import math
import pickle
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import safetensors.torch
import torch
from pyarrow import parquet
from scipy import sparse

from simkernels.files.arrays import dense, is_vector
from simkernels.files.source import Refusal, check_size, listed
from simkernels.files.tables import Table

_OBJECTS = "it holds Python objects, and opening those could run code. Save only"


def read_arrow(path: Path) -> Table:
    """Batch by batch, into buffers that grow in place, so that no vector is in memory twice."""
    others, size, types = [], 0, {}
    buffers, lengths = defaultdict[str, bytearray](bytearray), defaultdict[str, list[int]](list)
    for batch in _batches(path):
        check_size(size := size + batch.nbytes)
        for name, lists in zip(batch.column_names, batch.columns, strict=True):
            if hasattr(lists, "value_lengths") and pa.types.is_primitive(lists.type.value_type):
                types[name] = np.result_type(lists.type.value_type.to_pandas_dtype(), np.float16)
                buffers[name] += np.asarray(lists.flatten(), types[name]).data
                lengths[name] += lists.value_lengths().fill_null(0).tolist()
        # A copy, since any part of a batch keeps the whole of it in memory.
        others.append(batch.drop_columns(list(types)).take(np.arange(len(batch))))
    frame = _as_frame(pa.Table.from_batches(others) if others else pa.table({}))
    flats = {name: np.frombuffer(buffers[name], dtype) for name, dtype in types.items()}
    for name, flat in flats.items():
        frame[name] = pd.Series(np.split(flat, np.cumsum(lengths[name])[:-1]), dtype=object)
    table = Table.of(frame)
    for column in table.columns:
        if len(widths := set(lengths[column.title])) == 1 and 0 not in widths:
            column.block = flats[column.title].reshape(len(frame), -1)
    return table


def _as_frame(table: pa.Table) -> pd.DataFrame:
    """With pandas' index as a column, and the classes that `datasets` has numbered by name."""
    frame = table.flatten().to_pandas(integer_object_nulls=True, ignore_metadata=True)
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        rows = isinstance(index, dict) and range(index["start"], index["stop"], index["step"])
        if rows and len(rows) == len(frame):  # Any other index is stored as a column.
            frame.insert(0, index["name"] or "Unnamed: 0", rows, allow_duplicates=True)
    facts = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in facts.get("info", {}).get("features", {}).items():
        if "names" in feature and name in frame and frame[name].dtype.kind == "i":
            frame[name] = frame[name].map(dict(enumerate(feature["names"])))
    return frame


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    if path.is_dir():
        if not (path / "state.json").exists():
            inside = listed(repr(str(p)) for p in sorted(path.iterdir()) if p.suffix != ".json")
            raise Refusal(f"this folder is not one saved dataset. Name a part of it: [{inside}].")
        for shard in json.loads((path / "state.json").read_bytes())["_data_files"]:
            yield from _batches(path / Path(shard["filename"]).name)
        return
    with pa.OSFile(str(path)) as file:
        if file.read_at(4, 0) == b"PAR1":
            reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield from reader.iter_batches(4096)
        elif file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(pa.OSFile(str(path)))


def read_numpy(path: Path) -> Any:
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK\3\4", b"PK\5\6")):
            raise Refusal("this is not a NumPy file. Write it with numpy.save or numpy.savez.")
    try:
        loaded = np.load(path, mmap_mode="c", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {name: loaded[name] for name in loaded.dtype.names or ()} or loaded
        with loaded:
            check_size(sum(member.file_size for member in loaded.zip.infolist()))
            return sparse.load_npz(path) if {"format", "shape", "data"} <= {*loaded} else {**loaded}
    except ValueError as error:
        if "object" in str(error).lower():
            raise Refusal(f"{_OBJECTS} plain arrays, and text as array.astype(str).") from error
        raise


def read_matlab(path: Path) -> Any:
    from pymatreader import read_mat

    with warnings.catch_warnings(record=True, action="always") as skipped:
        variables = read_mat(path)
    # These come back as None or as their internal numbers, and they may well be the labels.
    if any("string variables" in str(w.message) or "classes" in str(w.message) for w in skipped):
        cause = "it holds a MATLAB string, categorical or table, which only MATLAB can read."
        raise Refusal(f"{cause} Convert it with cellstr or table2array, and save again.")
    return {name: value for name, value in variables.items() if not name.startswith(("__", "#"))}


def read_torch(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise Refusal(f"{_OBJECTS} tensors, numbers and text, in lists and dicts.") from error


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The arrays in what was read. As in MATLAB, `X{2}` is a cell and `s.x` a field."""
    if isinstance(value, dict):
        for field, part in value.items():
            yield from leaves(f"{name}.{field}" if name else str(field), part)
    elif isinstance(value, list) and len(value) > 2 and all(_is_row(p, value[0]) for p in value):
        yield from leaves(name, torch.stack(value))
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        for number, part in enumerate(value, 1):
            yield from leaves(f"{name}{{{number}}}", part)
    elif isinstance(value, torch.Tensor):
        check_size(value.numel() * value.element_size())
        is_foreign = value.dtype == torch.bfloat16 or "float8" in str(value.dtype)
        yield from leaves(
            name, (value.float() if is_foreign else value).to_dense().numpy(force=True)
        )
    elif sparse.issparse(value):
        check_size(256 * max(value.shape))  # An empty row or column costs memory too.
        if value.format in ("csr", "csc"):
            value.check_format()
        yield name, dense(value) if is_vector(value) else sparse.csr_array(value)
    else:
        array = np.asarray(value)
        is_padded = array.ndim > 2 and math.prod(array.shape[1:]) in array.shape[1:]  # [N, d, 1]
        yield name, array.reshape(len(array), -1) if is_padded else array


def _is_row(part: Any, first: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.ndim < 2 and part.shape == np.shape(first)
