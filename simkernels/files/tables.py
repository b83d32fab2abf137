"""The named columns of a file of any format. Errors count rows as a spreadsheet does."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from simkernels.files import names
from simkernels.files.arrays import Array, is_whole
from simkernels.files.cells import MISSING, Kind, entries, kind_of
from simkernels.files.source import Refusal, listed

_LEAVE_OUT = "If the column is no feature, name it with {ignore_columns}."


@dataclass(eq=False)
class Column:
    title: str
    cells: pd.Series  # indexed by each row's number in the file
    as_typed: Callable[[], pd.Series] | None = None  # where `cells` may have 7 for 007
    decimal: str = "."
    block: Array | None = None  # vectors that are [n, d] already

    @cached_property
    def kind(self) -> Kind:
        """That of most cells: numbers or vectors are still that with a few bad ones."""
        if self.block is not None:
            return "vectors"
        if self.cells.dtype.kind == "f" and not is_whole(self.cells.iloc[:8].dropna().to_numpy()):
            return "fractions"  # with no pass over all of a long column
        filled = self.cells.dropna()
        if filled.dtype.kind in "biuf" and len(filled):
            return "whole" if is_whole(filled.to_numpy()) else "fractions"
        counts = Counter(map(kind_of, filled.iloc[:1000]))
        kinds: list[Kind] = ["vectors", "whole", "objects", "text"]
        return max(filter(counts.get, kinds), key=counts.__getitem__, default="empty")

    @cached_property
    def distinct(self) -> int:
        """How many different words or whole numbers it has."""
        return self.cells.nunique() if self.kind in ("whole", "text") else 0

    def is_named(self, role: str) -> bool:
        return names.means(role, self.title)

    def place(self, position: int) -> str:
        return f"row {self.cells.index[position]}, column {self.title!r}"

    @cached_property
    def text(self) -> Array:
        """The cells as typed, less the spaces around them, as Python strings."""
        cells = self.cells
        if self.as_typed and (cells.hasnans or cells.dtype != "str"):
            cells = self.as_typed().loc[cells.index]
        typed = (c.decode() if isinstance(c, bytes) else c for c in cells.astype(object).fillna(""))
        return np.array([str(cell).strip() for cell in typed], object)

    def numbers(self) -> pd.Series:
        if self.cells.dtype.kind in "biuf":
            return self.cells
        typed = pd.Series(self.text)
        plain = typed.str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        if self.decimal == ",":
            plain = plain.str.translate(str.maketrans(",.", ".,"))
        values = pd.to_numeric(plain, errors="coerce")
        for row in np.flatnonzero(values.isna() & ~typed.isin(MISSING)).tolist():
            raise Refusal(
                f"{self.place(row)}: {typed[row][:40]!r} is not a number. Write numbers like "
                "1234.5, with one decimal mark throughout and no grouping.",
                _LEAVE_OUT,
            )
        return values

    def vectors(self) -> Array:
        """[rows, d], with NaN for an empty cell or an empty list."""
        if self.block is not None:
            return self.block
        cells = self.cells.reset_index(drop=True).dropna()
        width = next(filter(None, (len(entries(cell)) for cell in cells)), 1)
        values = np.full((len(self.cells), width), np.nan)
        for row, cell in cells.items():
            try:
                if len(parts := entries(cell)):
                    values[row] = np.array(parts, np.float64).reshape(width)
            except (ValueError, TypeError):
                cause = f"is not a list of {width} numbers."
                if isinstance(cell, str) and "..." in cell:
                    cause = "was shortened with '...'. Save each vector as vector.tolist()."
                raise Refusal(f"{self.place(row)} {cause}", _LEAVE_OUT) from None
        return values


@dataclass
class Table:
    columns: list[Column]
    span: range  # the numbers of all the rows, empty ones included
    has_header: bool = True
    block: tuple[list[Column], Array] | None = None  # columns that are one array already

    def __post_init__(self) -> None:
        self._by_key: dict[str, list[Column]] = {}
        for column in self.columns:
            self._by_key.setdefault(names.key(column.title), []).append(column)

    @staticmethod
    def of(frame: pd.DataFrame) -> "Table":
        span = range(1, len(frame) + 1)
        return Table([Column(t.strip(), cells) for t, cells in frame.set_axis(span).items()], span)

    def find(self, title: str) -> Column | None:
        found = self._by_key.get(names.key(title), [])
        found = [column for column in found if column.title == title] or found
        if len(found) > 1:
            raise Refusal(f"{len(found)} columns are named {title!r}. Rename all but one.")
        return found[0] if found else None

    def numbers(self, columns: list[Column]) -> Array:
        """[rows, columns], with NaN for an empty cell."""
        if self.block and columns[0] in self.block[0]:
            start = self.block[0].index(columns[0])
            if self.block[0][start : start + len(columns)] == columns:
                return self.block[1][:, start : start + len(columns)]
        numbers = [column.numbers() for column in columns]
        return np.stack(numbers, 1, dtype=np.result_type(np.float32, *{n.dtype for n in numbers}))


def of_kind(columns: Iterable[Column], *kinds: Kind) -> list[Column]:
    return [column for column in columns if column.kind in kinds]


def titles(columns: Iterable[Column]) -> str:
    return listed(repr(column.title) for column in columns)
