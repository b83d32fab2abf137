"""The arrays in a .npy, .npz or .mat file, by name. Nothing is ever unpickled."""

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from simkernels.files import names
from simkernels.files.layout import MISSING, is_number
from simkernels.files.source import check_file, check_size, listed, naming

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]

SUFFIXES = (".npy", ".npz", ".mat")
_NO_LABEL = (*MISSING, "<NA>", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_ALSO_WORDS = ("NA", "None", "NULL", "null")  # North America, say, where the classes are words


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_arrays(path: Path) -> Arrays:
    """Dense arrays. As in MATLAB, `X{2}` is a cell of `X` and `s.x` is a field of `s`."""
    check_file(path)
    with naming(path):
        variables = _read_matlab(path) if path.suffix.lower() == ".mat" else _read_numpy(path)
        leaves = dict(leaf for name, value in variables.items() for leaf in _leaves(name, value))
        check_size(sum(_dense_bytes(leaf) for leaf in leaves.values()))
        if not leaves:
            raise ValueError("the file holds no arrays.")
    return {name: a.toarray() if sparse.issparse(a) else a for name, a in leaves.items()}


def describe(arrays: Mapping[str, Array]) -> str:
    shapes = (f"{name} {list(array.shape)} {array.dtype.name}" for name, array in arrays.items())
    return f"The file has: {listed(shapes, 24)}."


def pick(arrays: Arrays, name: str) -> Array:
    if name not in arrays:
        raise ValueError(f"there is no variable {name!r}. {describe(arrays)}")
    return arrays[name]


def is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biuf"


def is_vector(array: Array) -> bool:
    return array.size > 1 and array.size in array.shape


def is_matrix(array: Array) -> bool:
    return array.ndim == 2 and is_numeric(array) and min(array.shape) > 1


def is_whole(array: Array) -> bool:
    if array.dtype.kind != "f":
        return is_numeric(array)
    return bool(np.isfinite(array).all() and (array == array.round()).all())


def is_binary(array: Array) -> bool:
    return bool(((array == 0) | (array == 1)).all())


def as_text(array: Array) -> Array:
    """Without the spaces around it, with which MATLAB pads its rows of characters."""
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="backslashreplace")
    return np.char.strip(array.astype(str))


def label_candidates(arrays: Arrays, sizes: Collection[int] | None = None) -> list[str]:
    """The vectors that are named as labels, or else those in which text or whole numbers repeat.

    `sizes` are the possible numbers of samples. They rule out a list of the classes' names.
    """
    vectors = {name: array for name, array in arrays.items() if is_vector(array)}
    fitting = {name: a for name, a in vectors.items() if sizes is None or a.size in sizes}
    repeating = [
        name
        for name, array in fitting.items()
        if (is_whole(array) or array.dtype.kind in "US") and len(np.unique(array)) < array.size
    ]
    # Labels that fit nothing are still returned, so that the mismatch is reported.
    named = [name for name in vectors if names.means_y(name)]
    choices = [[n for n in named if n in pool] for pool in (repeating, fitting)]
    return choices[0] or choices[1] or repeating or named


def check_no_missing_label(labels: Array, place: Callable[[int], str]) -> None:
    """Refuse text that stands for no value. `place` words a row, counted from 0."""
    if labels.dtype.kind not in "US":
        return
    text = as_text(labels)
    distinct = set(np.unique(text).tolist())
    real = distinct.difference(_NO_LABEL)
    marks = distinct - real - set(() if real and all(map(is_number, real)) else _ALSO_WORDS)
    if marks:
        row = int(np.isin(text, list(marks)).argmax())
        raise ValueError(
            f"{place(row)} has no label, but {str(text[row])!r}. Fill it in or remove the sample; "
            "if that is a class, rename it."
        )


def find_ids(arrays: Arrays, size: int, given: str | None = None) -> tuple[str, Array] | None:
    """The one vector that names each sample: any such text, or numbers under a name like `id`."""
    found = [
        (name, as_text(array.ravel().astype(int) if array.dtype.kind in "bf" else array.ravel()))
        for name, array in arrays.items()
        if array.size == size
        and size in array.shape
        and given in (None, name)
        and (array.dtype.kind in "US" or (is_whole(array) and (given or names.ends_in_id(name))))
        and len(np.unique(array)) == size
        and (given or not re.search(r"feature|column|class|label", name, re.IGNORECASE))
    ]
    return found[0] if len(found) == 1 else None


def _read_numpy(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK\3\4", b"PK\5\6")):
            raise ValueError("this is not a NumPy file. Write it with numpy.save or numpy.savez.")
        file.seek(0)
        with _explained("NumPy"):
            loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            fields = loaded.dtype.names
            return {name: loaded[name] for name in fields} if fields else {path.stem: loaded}
        check_size(sum(member.file_size for member in loaded.zip.infolist()))
        with _explained("NumPy"):
            return dict(loaded)


def _read_matlab(path: Path) -> dict[str, Any]:
    from pymatreader import read_mat

    with _explained("MATLAB"), warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always")
        variables = read_mat(path)
    # These come back as None or as their internal numbers, and they may well be the labels.
    if any("string variables" in str(w.message) or "classes" in str(w.message) for w in skipped):
        raise ValueError(
            "it holds a MATLAB string, categorical, table or other object, which only MATLAB can "
            "read. Convert it with cellstr or table2array, and save again."
        )
    return {name: value for name, value in variables.items() if not name.startswith(("__", "#"))}


@contextmanager
def _explained(kind: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # A damaged file can raise nearly anything inside these libraries.
        if "allow_pickle" in str(error):
            raise ValueError(
                "it holds Python objects, and opening those could run code. Save plain arrays: "
                "each matrix under a name of its own, and text as array.astype(str)."
            ) from error
        raise ValueError(f"it is cut short, damaged or not a {kind} file ({error}).") from error


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for field, part in value.items():
            yield from _leaves(f"{name}.{field}", part)
    elif isinstance(value, list) and not all(np.isscalar(part) for part in value):
        for number, part in enumerate(value, 1):
            yield from _leaves(f"{name}{{{number}}}", part)
    else:
        yield name, value if sparse.issparse(value) else np.asarray(value)


def _dense_bytes(leaf: Any) -> int:
    return int(np.prod(leaf.shape, dtype=float) * leaf.dtype.itemsize)
