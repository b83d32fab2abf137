"""The files and the k of `simkernels select`, checked."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from simkernels.cli.output import naming_options
from simkernels.cli.select.coverage import usual_distance
from simkernels.files.arrays import Array
from simkernels.files.embeddings import read_embeddings, read_more_rows
from simkernels.files.join import check_ids
from simkernels.files.samples import Choices
from simkernels.files.source import naming
from simkernels.functions.gains import pieces


@dataclass(frozen=True)
class Size:
    """The text of -k: a count, or a percentage of the rows."""

    amount: Fraction
    is_percent: bool

    @staticmethod
    def parse(text: str) -> "Size":
        found = re.fullmatch(r"([0-9]+)|([0-9]*\.?[0-9]+) ?%", text.strip())
        size = found and Size(Fraction(found[1] or found[2]), not found[1])
        if not size or not size.amount or (size.is_percent and size.amount > 100):
            raise ValueError(
                f"-k must be a count such as 500, or a share up to 100% such as 2.5%, but got "
                f"{text!r}."
            )
        return size

    def of(self, count: int) -> int:
        if self.is_percent:
            return max(1, math.floor(self.amount * count / 100 + Fraction(1, 2)))
        if self.amount > count:
            raise ValueError(f"-k is {self.amount}, but there are only {count} rows.")
        return int(self.amount)


@dataclass(frozen=True)
class Inputs:
    rows: Array
    query: Array | None
    given: Array | None
    labels: Array | None  # only where the picks are by class
    ids: Array | None
    distance: float  # the usual one between two rows
    origin: str


def read(
    file: Path,
    labels: Path | None,
    others: tuple[Path | None, Path | None],
    variable: str | None,
    choices: Choices,
    by_class: bool,
    normalize: bool,
) -> Inputs:
    """`others` are the files of the query and of the given rows."""
    with naming_options():
        data = read_embeddings(file, labels, variable, choices, needs_labels=by_class)
        if data.file.ids is not None:
            check_ids(data.file)
        further = [(path, read_more_rows(path, data)) if path else None for path in others]
    rows = _prepared(file, data.embeddings, normalize)
    with naming(file):
        distance = usual_distance(rows)
        if normalize and (rows.shape[1] == 1 or distance < 1e-6):
            raise ValueError(
                "at unit length its rows cannot be told apart. Pass --no-normalize to compare them "
                "as they are."
            )
        if not distance:
            raise ValueError("all its rows are equal, so any pick is as good as another.")
    query, given = (_prepared(*read, normalize) if read else None for read in further)
    ids = "the rows' numbers, from 0" if data.ids is None else repr(data.id_title)
    origin = f"{data.origin} Ids: {ids}."
    return Inputs(rows, query, given, data.labels if by_class else None, data.ids, distance, origin)


def _prepared(path: Path, rows: Array, normalize: bool) -> Array:
    if rows.ndim != 2 or not rows.size:
        raise ValueError(
            f"{path}: the array has shape {list(rows.shape)}. Save it as [rows, features], with at "
            "least one of each."
        )
    # Unit rows lose nothing that matters in float32, which is twice as fast.
    result = np.empty(rows.shape, np.float32) if normalize else rows
    for piece in pieces(len(rows)):
        part = rows[piece].astype(np.float64)
        with np.errstate(over="ignore"):
            lengths = np.linalg.norm(part, axis=1, keepdims=True)
        if len(bad := np.flatnonzero(~np.isfinite(lengths))):
            raise ValueError(
                f"{path}: row {piece.start + bad[0]}, counted from 0, has a value that is not "
                "finite or is too large to square. Remove the row, or fill it in."
            )
        if normalize:
            result[piece] = part / np.where(lengths, lengths, 1)
    return result
