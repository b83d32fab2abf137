"""The file of a saved model: safetensors, with one JSON text in its header.

docs/ciml.md describes the format. Any change to it, or to what the weights mean, needs a new
VERSION, and the older ones must still open.
"""

import contextlib
import hashlib
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

import simkernels
from simkernels.files.arrays import Array
from simkernels.files.atomic import replacing
from simkernels.files.source import check_file
from simkernels.settings import Configured

FORMAT = "simkernels.ciml"
VERSION = 3


def write(path: Path, facts: Mapping[str, Any], arrays: dict[str, Array]) -> None:
    text = json.dumps(facts)
    # safetensors would write a strided array's memory as it lies.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {
        "format": FORMAT,
        "version": str(VERSION),
        "facts": text,
        "sha256": _digest(text, arrays),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, header))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[dict[str, Any], dict[str, Array]]]:
    """The facts and the arrays. A failure to use them is reported as damage to the file."""
    check_file(path)
    with _as_damage(path), safetensors.safe_open(path, framework="numpy") as file:
        header = file.metadata() or {}
        if header.get("format") != FORMAT:
            raise ValueError("it holds other tensors")
        version, names = int(header["version"]), file.keys()
        arrays = {name: file.get_tensor(name) for name in names if version <= VERSION}
    if version > VERSION:
        raise ValueError(
            f"{path}: this model has format version {version}, and this release reads up to "
            f"{VERSION}. Upgrade simkernels."
        )
    with _as_damage(path):
        if header["sha256"] != _digest(header["facts"], arrays):
            raise ValueError("its checksum is wrong")
        facts = json.loads(header["facts"])
        if version < 2:  # It has no record of how the training files were read.
            facts["reading"] = {}
        if version < 3:
            classes = len(facts["classes"]["values"])
            add_version_3(facts["settings"], arrays, len(facts["views"]), classes)
        yield facts, arrays


def add_version_3(
    settings: dict[str, Any], arrays: dict[str, Array], views: int, classes: int
) -> None:
    """The model is its network alone, and takes every view as it comes."""
    settings |= {"holdout": 0.0, "mixup": 0.0, "view_dropout": 0.0}
    for name in ("never_zero", "left_out"):
        arrays[name] = np.zeros(views, bool)
    arrays["offsets"] = np.zeros(classes)
    if not settings["mine_weight"]:
        for name in under("module.critics.", arrays):
            del arrays[f"module.critics.{name}"]


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    faults = (LookupError, ArithmeticError, ValueError, TypeError, AttributeError, RuntimeError)
    try:
        yield
    except (safetensors.SafetensorError, *faults) as error:
        reason = " ".join(str(error).split())[:200]
        raise ValueError(f"{path}: this is damaged, or is no CIML model ({reason}).") from error


def _digest(text: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()


def under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}


def encode_labels(classes: Array) -> dict[str, Any]:
    kind = classes.dtype.kind
    if kind == "S":
        values = np.char.decode(classes, "latin-1")
    else:
        values = classes.astype(np.int64) if kind in "mM" else classes
    return {"dtype": classes.dtype.str, "values": values.tolist()}


def decode_labels(stored: Mapping[str, Any]) -> Array:
    dtype, values = np.dtype(stored["dtype"]), stored["values"]
    return np.array([v.encode("latin-1") for v in values] if dtype.kind == "S" else values, dtype)


def encode_setting(name: str, value: Any) -> Any:
    """The setting as JSON, or None and a warning for an object that only code could restore."""
    try:
        return _as_json(value)
    except TypeError as error:
        warnings.warn(
            f"{name} is not saved: {error}. The loaded model predicts the same without it.",
            stacklevel=3,
        )
        return None


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic | np.ndarray | list | tuple | range):
        return np.asarray(value).tolist()
    if isinstance(value, dict):  # JSON's own keys could only be text
        return {
            "labels": encode_labels(np.array(list(value))),
            "values": _as_json([*value.values()]),
        }
    kind = type(value)
    if _public_class(kind.__name__) is not kind:
        raise TypeError(f"the file cannot hold a {kind.__name__}")
    settings = {name: _as_json(getattr(value, name)) for name in value.settings}
    return {"class": kind.__name__, "settings": settings}


def decode_setting(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return tuple(stored) if isinstance(stored, list) else stored
    if "labels" in stored:
        return dict(zip(decode_labels(stored["labels"]), stored["values"], strict=True))
    kind = _public_class(stored["class"])
    if kind is None:
        raise ValueError(f"it names an unknown loss, {stored['class']!r}")
    return kind(**{name: decode_setting(value) for name, value in stored["settings"].items()})


def _public_class(name: str) -> type[Configured] | None:
    found = getattr(simkernels, name) if name in simkernels.__all__ else None
    return found if isinstance(found, type) and issubclass(found, Configured) else None
