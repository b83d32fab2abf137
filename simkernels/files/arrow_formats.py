"""Parquet, Arrow, Feather and a saved `datasets` folder, each as a table."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from simkernels.files.arrays import Array
from simkernels.files.source import Refusal, check_size, listed
from simkernels.files.tables import Column, Table


class _Buffer:
    """Parts of one array. It grows in place, where concatenate would hold them all twice."""

    def __init__(self) -> None:
        self.data: Array | bytearray = bytearray()
        self.lengths: list[int] = []

    def add(self, part: Array, lengths: list[int]) -> None:
        if self.lengths:
            self.data = self.data if isinstance(self.data, bytearray) else bytearray(self.data.data)
            self.data += part.data
        else:  # A file of one batch needs no copy.
            self.data, self.dtype = part, part.dtype
        self.lengths += lengths


def read_arrow(path: Path) -> Table:
    """Batch by batch, so that the vectors and the float32 columns are never in memory twice."""
    others, size, vectors, floats = [], 0, defaultdict[str, _Buffer](_Buffer), _Buffer()
    for batch in filter(len, _batches(path)):
        check_size(size := size + batch.nbytes)
        for name, lists in zip(batch.column_names, batch.columns, strict=True):
            if hasattr(lists, "value_lengths") and pa.types.is_primitive(lists.type.value_type):
                dtype = np.result_type(lists.type.value_type.to_pandas_dtype(), np.float16)
                lengths = lists.value_lengths().fill_null(0).tolist()
                vectors[name].add(np.asarray(lists.flatten(), dtype), lengths)
        singles = [field.name for field in batch.schema if field.type == pa.float32()]
        rows = batch.select(singles).to_tensor(null_to_nan=True) if singles else ()
        floats.add(np.asarray(rows, np.float32), [len(batch)])
        # A copy, since any part of a batch keeps the whole of it in memory.
        others.append(batch.drop_columns([*vectors, *singles]).take(np.arange(len(batch))))
    if not others:
        return Table([], range(0))
    block = np.frombuffer(floats.data, np.float32).reshape(sum(floats.lengths), len(singles))
    frame = pd.DataFrame(block, columns=singles, copy=False)
    table = Table.of(
        pd.concat([frame, _as_frame(pa.Table.from_batches(others), len(block))], axis=1)
    )
    columns = table.columns + [_vector_column(*item, table.span) for item in vectors.items()]
    places = {name.strip(): place for place, name in enumerate(batch.column_names)}
    columns.sort(key=lambda column: places.get(column.title, -1))
    return Table(columns, table.span, block=(table.columns[: len(singles)], block))


def _vector_column(name: str, buffer: _Buffer, span: range) -> Column:
    flat, lengths = np.frombuffer(buffer.data, buffer.dtype), buffer.lengths
    block = flat.reshape(len(span), -1) if min(lengths) == max(lengths) > 0 else None
    return Column(
        name.strip(), pd.Series(np.split(flat, np.cumsum(lengths)[:-1]), span), block=block
    )


def _as_frame(table: pa.Table, count: int) -> pd.DataFrame:
    """With pandas' index as a column, and the classes that `datasets` has numbered by name."""
    frame = table.flatten().to_pandas(integer_object_nulls=True, ignore_metadata=True)
    frame = frame.reindex(range(count))  # With no column left, it has no rows either.
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        rows = isinstance(index, dict) and range(index["start"], index["stop"], index["step"])
        if rows and len(rows) == count:  # Any other index is stored as a column.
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
            reader = parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            check_size(sum(group.total_byte_size for group in groups))
            yield from reader.iter_batches(4096)
        elif file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(pa.OSFile(str(path)))
