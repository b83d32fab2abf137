"""The first stage: a file of any format as a table or as named arrays. No code in it is run."""

from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd

from simkernels.files import binary_formats as binary
from simkernels.files import text_formats as text
from simkernels.files.arrays import Arrays, stored
from simkernels.files.arrow_formats import read_arrow
from simkernels.files.layout import find_separator
from simkernels.files.source import Refusal, check_file, check_size, listed, naming
from simkernels.files.tables import Table, titles

type Content = Table | Arrays

_ARRAYS = {
    **dict.fromkeys([".npy", ".npz"], binary.read_numpy),
    **dict.fromkeys([".pt", ".pth", ".safetensors"], binary.read_torch),
    ".mat": binary.read_matlab,
}
_OTHERS = (".xls", ".ods", ".numbers", ".json", ".pkl", ".pickle", ".h5", ".hdf5", ".tar", ".zst")


def read_files(paths: Iterable[Path], expected: Collection[str] = ()) -> dict[Path, Content]:
    """The `expected` columns, and the lengths of the earlier files, help to tell a header."""
    contents, sizes = {}, set[int]()
    for path in paths:
        is_sheet = path.parent.suffix.lower() == ".xlsx" and path.parent.is_file()
        file, sheet = (path.parent, path.name) if is_sheet else (path, "")
        if not file.is_dir():
            check_file(file)
        with naming(file):
            try:
                contents[path] = content = _read(file, sheet, expected, sizes)
            except (Refusal, PermissionError, MemoryError):
                raise
            except UnicodeDecodeError as error:
                raise Refusal('it is not UTF-8 text. Save it as "CSV UTF-8".') from error
            except pd.errors.ParserError as error:
                cause = str(error).rpartition("error: ")[2].strip()
                raise Refusal(f"it is cut short, or its rows differ in length ({cause}).") from None
            except Exception as error:  # A damaged file can raise nearly anything in a library.
                raise Refusal(f"it is cut short, damaged or misnamed ({error}).") from error
            if isinstance(content, Table) and not (content.columns and content.span):
                raise Refusal("the file has no rows of data.")
        arrays = [content.columns[0].cells] if isinstance(content, Table) else content.values()
        sizes.update(a.shape[0] for a in arrays if a.ndim > 1 or isinstance(content, Table))
    return contents


def _read(path: Path, sheet: str, expected: Collection[str], sizes: Collection[int]) -> Content:
    suffix = plain_name(path).suffix.lower()
    if path.is_dir() or suffix in (".parquet", ".pq", ".arrow", ".feather", ".ipc"):
        return read_arrow(path)
    if suffix in _OTHERS:
        raise Refusal(f"{suffix} files are not read. Save it as CSV, .jsonl, Parquet or .npz.")
    if suffix in _ARRAYS:
        loaded = _ARRAYS[suffix](path)
        arrays = dict(binary.leaves("" if isinstance(loaded, dict) else path.stem, loaded))
        check_size(sum(stored(array).nbytes for array in arrays.values()))
        return arrays
    if suffix in (".jsonl", ".ndjson"):
        return text.read_json_lines(text.text_opener(path))
    if suffix == ".xlsx":
        return text.read_csv(text.sheet_opener(path, sheet), "\t", expected, sizes)
    opened = text.text_opener(path)
    return text.read_csv(opened, find_separator(opened, expected), expected, sizes)


def plain_name(path: Path) -> Path:
    """Without the suffix of its compression."""
    return Path(path.stem if path.suffix.lower() in text.UNPACK else path.name)


def describe(content: Content) -> str:
    if isinstance(content, Table):
        return f"The columns are: {titles(content.columns)}."
    shapes = (f"{name} {list(array.shape)} {array.dtype.name}" for name, array in content.items())
    return f"The file has: {listed(shapes, 24) or 'no arrays'}."
