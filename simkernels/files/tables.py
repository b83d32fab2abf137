"""A CSV file as columns of text or of numbers. Errors count rows as a spreadsheet does."""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from simkernels.files import names
from simkernels.files.arrays import is_whole
from simkernels.files.layout import MISSING, Layout, find_layout
from simkernels.files.source import check_file, listed, naming

_LINES_FOR_LAYOUT = 200
_ENCODING = "utf-8-sig"
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".pt", ".pth", ".pkl", ".json")
_TOTALS = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
# Digits with at most a sign, a currency, grouping or a short unit: meant as a number, if not one.
_NUMBER_LIKE = r"\W*\d[\d\W]*(?:[eE][-+]?\d+)?[^\W\d_]{0,3}\W*"


@dataclass(frozen=True)
class Table:
    """Columns are addressed by position. The frame's index is each row's number in the file."""

    path: Path
    layout: Layout
    frame: pd.DataFrame
    end: int  # the number of the last row, empty ones included

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def columns(self) -> list[int]:
        return list(self.frame.columns)

    def name(self, column: int) -> str:
        """The name in the header, or "" if it has none."""
        return self.layout.header[column] if self.layout.header else ""

    def title(self, column: int) -> str:
        """What a user would call the column: its name, or else its position from 1."""
        return self.name(column) or str(column + 1)

    def handle(self, column: int) -> str:
        """A title that `find` takes. Under a header, a position could be another column's name."""
        is_unnamed = self.layout.header and not self.name(column)
        return f"Unnamed: {column}" if is_unnamed else self.title(column)

    def slots(self) -> tuple[NDArray[np.int64], int]:
        """Each row's place from 0 if the empty rows count too, and how many rows there then are."""
        with self.path.open(encoding=_ENCODING) as file:
            written = np.array([bool(line.strip()) for line in file])
        # Blank lines around the table are no rows, but a line of separators is one.
        first = self.layout.skipped if self.layout.header else int(written.argmax())
        last = max(self.end - int(written[::-1].argmax()), self.row_number(-1))
        return self.frame.index.to_numpy(np.int64) - first - 1, last - first

    def row_number(self, position: int) -> int:
        return int(self.frame.index[position])

    def cell(self, position: int, column: int) -> str:
        return f"row {self.row_number(position)}, column {self.title(column)!r}"

    @cached_property
    def _by_key(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column in self.columns:
            for key in {names.key(self.title(column)), names.key(self.handle(column))}:
                columns.setdefault(key, []).append(column)
        return columns

    def find(self, title: str) -> int | None:
        found = self._by_key.get(names.key(title), [])
        found = [c for c in found if self.title(c) == title] or found
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are named {title!r}. Rename all but one.")
        return found[0] if found else None

    def describe(self) -> str:
        return f"The columns are: {listed(repr(self.title(c)) for c in self.columns)}."

    def is_text(self, column: int) -> bool:
        """Whether it holds words or nothing. Numbers with some bad cells are not text."""
        cells = self.frame[column].dropna()
        if cells.dtype.kind in "biuf":
            return bool(cells.empty)
        typed = cells.astype(str).str.strip()
        return not typed.str.fullmatch(_NUMBER_LIKE + "|(?i:true|false)").mean() >= 0.5

    def has_fractions(self, column: int) -> bool:
        cells = self.frame[column].dropna()
        return cells.dtype.kind == "f" and not is_whole(cells.to_numpy())

    def text(self, column: int, normalized: bool = True) -> NDArray[np.str_]:
        """The cells as typed, less the spaces around them. It takes a second pass to keep 007."""
        # From the header on, since `usecols` needs a row as wide as the table.
        layout = replace(self.layout, skipped=self.layout.skipped - bool(self.layout.header))
        cells = _read(self.path, layout, usecols=[column], dtype=str, na_filter=False)[column]
        typed = cells.loc[self.frame.index].fillna("").str.strip()
        return np.array((typed.str.normalize("NFC") if normalized else typed).tolist(), dtype=str)

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """[rows, columns], with NaN for an empty cell."""
        values = np.empty((len(self), len(columns)))
        for place, column in enumerate(columns):
            cells = self.frame[column]
            values[:, place] = cells if cells.dtype.kind in "biuf" else self._parse(column)
        if np.isinf(values).any():
            position, place = np.argwhere(np.isinf(values))[0]
            raise ValueError(f"{self.cell(position, columns[place])} is infinite.")
        return values

    def _parse(self, column: int) -> Any:
        typed = pd.Series(self.text(column))
        plain = typed.str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        if self.layout.decimal == ",":
            plain = plain.str.translate(str.maketrans(",.", ".,"))
        values = pd.to_numeric(plain, errors="coerce")
        bad = np.flatnonzero(values.isna() & ~typed.isin(MISSING))
        if len(bad):
            cell = str(typed[bad[0]])
            advice = " Write numbers like 1234.5, with one decimal mark throughout and no grouping."
            raise ValueError(
                f"{self.cell(bad[0], column)}: {cell[:40]!r} is not a number."
                + advice * bool(re.fullmatch(_NUMBER_LIKE, cell))
            )
        return values


def read_table(path: Path, expected: Collection[str] = ()) -> Table:
    """The file's table, without title, empty rows, or columns that have neither name nor value."""
    check_file(path)
    with naming(path):
        if path.suffix.lower() in _OTHER_FORMATS:
            raise ValueError(f"{path.suffix} files are not read. Save it as CSV or as .npz.")
        try:
            with path.open(encoding=_ENCODING) as file:
                layout = find_layout(list(islice(file, _LINES_FOR_LAYOUT)), expected)
            frame = _read(path, layout, na_values=MISSING, keep_default_na=False)
        except UnicodeDecodeError as error:
            raise ValueError('it is not UTF-8 text. Save it as "CSV UTF-8".') from error
        except pd.errors.ParserError as error:
            cause = str(error).rpartition("error: ")[2].strip()
            raise ValueError(f"it is cut short, or its rows differ in length ({cause}).") from error
        present = frame.notna()
        named = np.array([bool(name) for name in layout.header or [""] * layout.width])
        filled = frame.loc[present.any(axis=1), present.any() | named]
        table = Table(path, layout, filled, layout.skipped + len(frame))
        _check_edges(table)
    return table


def _read(path: Path, layout: Layout, **options: Any) -> pd.DataFrame:
    with warnings.catch_warnings():
        # A column that mixes numbers and words is read again, as text.
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        with path.open(encoding=_ENCODING) as file:
            frame = pd.read_csv(
                file,
                sep=layout.separator,
                decimal=layout.decimal,
                skiprows=layout.skipped,
                names=range(layout.width),
                skipinitialspace=True,
                skip_blank_lines=False,
                **options,
            )
    frame.index += layout.skipped + 1
    return frame


def _check_edges(table: Table) -> None:
    """Refuse what lies beside or below the table, and would be read as a part of it."""
    if not len(table):
        raise ValueError("the file has no rows of data.")
    for column in table.columns[1:]:
        if table.layout.header and not table.name(column):
            position = int(table.frame[column].notna().argmax())
            raise ValueError(
                f"row {table.row_number(position)} has a value in column {column + 1}, which has "
                "no name in the header. Name the column, or quote text that holds the separator."
            )
    for column, cell in table.frame.iloc[-1].items():
        is_total = isinstance(cell, str) and _TOTALS.fullmatch(cell.strip())
        if is_total and (table.frame[column] == cell).sum() == 1:
            raise ValueError(
                f"row {table.row_number(-1)} ({cell!r}) looks like a summary of the rows above, "
                "not a sample. Delete it, or if it is a sample, move it up."
            )
