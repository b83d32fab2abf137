"""The files of NumPy, MATLAB and torch, each as named arrays."""

import math
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from scipy import sparse

from simkernels.files.arrays import dense, is_vector
from simkernels.files.source import Refusal, check_size

_OBJECTS = "it holds Python objects, and opening those could run code. Save only"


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
    if not zipfile.is_zipfile(path):
        raise Refusal("it is cut short, or not in the format that torch.save writes by default.")
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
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
