"""The named columns of a file of any format. Errors count rows as a spreadsheet does."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd

from simkernels.files import names
from simkernels.files.arrays import Array, is_whole
from simkernels.files.cells import MISSING, entries, holds_vector
from simkernels.files.source import Refusal, listed

type Kind = Literal["empty", "whole", "fractions", "text", "vectors", "objects"]

# Digits with at most a sign, a currency, grouping or a short unit: meant as a number, if not one.
_NUMBER_LIKE = r"\W*\d[\d\W]*(?:[eE][-+]?\d+)?[^\W\d_]{0,3}\W*"


class Table:
    """Columns are addressed by position. The frame's index is each row's number in the file."""

    def __init__(self, frame: pd.DataFrame, header: list[str] | None, span: range) -> None:
        self.frame, self.header = frame, header
        self.span = span  # the numbers of all the rows, empty ones included
        self.decimal = "."
        self.as_typed: Callable[[int], pd.Series] = frame.get  # where the frame has lost 007
        self.blocks: dict[int, Array] = {}  # columns of vectors that are [n, d] already
        self.titles = {c: header[c] or f"Unnamed: {c}" if header else str(c + 1) for c in frame}
        self.kinds: dict[int, Kind] = {column: _kind(cells) for column, cells in frame.items()}
        self._by_key: dict[str, list[int]] = {}
        for column, title in self.titles.items():
            self._by_key.setdefault(names.key(title), []).append(column)

    @staticmethod
    def of(frame: pd.DataFrame) -> "Table":
        header, span = [str(name).strip() for name in frame], range(1, len(frame) + 1)
        return Table(frame.set_axis(range(len(header)), axis=1).set_axis(span), header, span)

    def is_named(self, column: int, role: str) -> bool:
        return names.means(role, self.titles[column])

    def of_kind(self, columns: Iterable[int], *kinds: Kind) -> list[int]:
        return [column for column in columns if self.kinds[column] in kinds]

    def listed(self, columns: Iterable[int]) -> str:
        return listed(repr(self.titles[column]) for column in columns)

    def find(self, title: str) -> int | None:
        found = self._by_key.get(names.key(title), [])
        found = [c for c in found if self.header and self.header[c] == title] or found
        if len(found) > 1:
            raise Refusal(f"{len(found)} columns are named {title!r}. Rename all but one.")
        return found[0] if found else None

    def cell(self, position: int, column: int) -> str:
        return f"row {self.frame.index[position]}, column {self.titles[column]!r}"

    def is_key(self, column: int) -> bool:
        """Whether it has another word or whole number in each row."""
        cells = self.frame[column]
        return self.kinds[column] in ("whole", "text") and cells.nunique() == len(cells)

    def text(self, column: int) -> Array:
        """The cells as typed, less the spaces around them, as Python strings."""
        cells = self.frame[column]
        if cells.hasnans or pd.api.types.infer_dtype(cells) != "string":
            cells = self.as_typed(column).loc[cells.index]
        typed = (c.decode() if isinstance(c, bytes) else c for c in cells.astype(object).fillna(""))
        return np.array([str(cell).strip() for cell in typed], object)

    def numbers(self, columns: list[int]) -> Array:
        """[rows, columns], with NaN for an empty cell."""
        dtype = np.float32 if (self.frame.dtypes[columns] == np.float32).all() else np.float64
        values = np.empty((len(self.frame), len(columns)), dtype)
        for place, column in enumerate(columns):
            cells = self.frame[column]
            values[:, place] = cells if cells.dtype.kind in "biuf" else self._parsed(column)
        return values

    def _parsed(self, column: int) -> Any:
        typed = pd.Series(self.text(column))
        plain = typed.str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        if self.decimal == ",":
            plain = plain.str.translate(str.maketrans(",.", ".,"))
        values = pd.to_numeric(plain, errors="coerce")
        for row in np.flatnonzero(values.isna() & ~typed.isin(MISSING)).tolist():
            form = " Write numbers like 1234.5, with one decimal mark throughout and no grouping."
            cause = f"{self.cell(row, column)}: {typed[row][:40]!r} is not a number."
            raise Refusal(cause + form * bool(re.fullmatch(_NUMBER_LIKE, typed[row])))
        return values

    def vectors(self, column: int) -> Array:
        """[rows, d], with NaN for an empty cell."""
        if column in self.blocks:
            return self.blocks[column]
        cells = self.frame[column]
        filled = np.flatnonzero(cells.notna())
        values = np.full((len(cells), len(entries(cells.iloc[filled[0]]))), np.nan)
        for row, cell in zip(filled.tolist(), cells.iloc[filled], strict=True):
            try:
                values[row] = np.array(entries(cell), np.float64).reshape(values.shape[1])
            except (ValueError, TypeError):
                cause = f"is not a list of {values.shape[1]} numbers, as the first row's is."
                if isinstance(cell, str) and "..." in cell:
                    cause = "was shortened with '...'. Save each vector as vector.tolist()."
                raise Refusal(f"{self.cell(row, column)} {cause}") from None
        return values


def _kind(cells: pd.Series) -> Kind:
    """Numbers with some bad cells are still numbers."""
    if cells.dtype.kind in "biuf":
        values = cells.to_numpy(np.float64, na_value=np.nan)
        values = values[~np.isnan(values)]
        return "empty" if not len(values) else "whole" if is_whole(values) else "fractions"
    first = cells.dropna().iloc[:1000]
    if first.empty or holds_vector(first.iloc[0]):
        return "empty" if first.empty else "vectors"
    if isinstance(first.iloc[0], bytes | list | dict | np.ndarray):
        return "objects"  # such as images, or lists of words
    like_numbers = first.astype(str).str.strip().str.fullmatch(f"{_NUMBER_LIKE}|(?i:true|false)")
    return "whole" if cells.dtype.kind == "O" and like_numbers.mean() >= 0.5 else "text"
