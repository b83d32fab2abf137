"""CSV, a sheet of .xlsx and JSON Lines, each as a table."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import warnings
import zipfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import IO, Any

import pandas as pd

from simkernels.files import names, source
from simkernels.files.cells import MISSING
from simkernels.files.layout import Opener, find_layout
from simkernels.files.source import Refusal, check_size, listed
from simkernels.files.tables import Column, Table

_TOTALS = re.compile(r"((grand )?totals?|sum|mean|average):?\s*", re.IGNORECASE)


def _unzip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not re.match(r"__MACOSX|.*/$", name)]
        if len(members) != 1:
            raise Refusal(f"it holds {len(members)} files. Unpack it, and name the one to read.")
        return archive.open(members[0])


UNPACK: dict[str, Any] = {".bz2": bz2.open, ".xz": lzma.open, ".zip": _unzip}
UNPACK |= dict.fromkeys([".gz", ".gzip"], gzip.open)


def text_opener(path: Path) -> Opener:
    unpacked = UNPACK.get(path.suffix.lower(), partial(open, mode="rb"))
    with unpacked(path) as file:
        file.seek(source.MAX_TEXT_BYTES)
        check_size(source.MAX_TEXT_BYTES + len(file.read(1)), is_text=True)
    return lambda: io.TextIOWrapper(unpacked(path), "utf-8-sig")


def sheet_opener(path: Path, name: str) -> Opener:
    """The sheet as text, so that its title and header are found as those of a CSV file are."""
    with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
        check_size(sum(part.file_size for part in archive.infolist()), is_text=True)
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False)
    found = [t for t in sheets if sheets[t].size and names.key(name) in ("", names.key(t))]
    found = [title for title in found if min(sheets[title].shape) > 1] or found  # not the notes
    if len(found) != 1:
        titles = listed(repr(f"{path}/{title}") for title in found or sheets)
        raise Refusal(f"it is not clear which sheet to read. Give it as the file: {titles}.")
    text = sheets[found[0]].to_csv(sep="\t", header=False, index=False, na_rep="#N/A")
    return partial(io.StringIO, text)


def read_csv(
    opened: Opener, separator: str, expected: Collection[str], sizes: Collection[int]
) -> Table:
    """Without title, empty rows, or columns that have neither name nor value."""
    decimal, skipped, header, width = find_layout(opened, separator, expected, sizes)

    def read(above: int, **options: Any) -> pd.DataFrame:
        options |= {"sep": separator, "decimal": decimal, "skiprows": above, "names": range(width)}
        # pandas warns of a column that mixes numbers and words. It is read again, as text.
        with opened() as file, warnings.catch_warnings(action="ignore"):
            frame = pd.read_csv(file, skipinitialspace=True, skip_blank_lines=False, **options)
        return frame.set_axis(frame.index + above + 1)

    def as_typed(column: int) -> pd.Series:
        # From the header on, since `usecols` needs a row of the full width.
        return read(skipped - bool(header), usecols=[column], dtype=str, na_filter=False)[column]

    frame = read(skipped, na_values=MISSING, keep_default_na=False)
    with opened() as file:
        lines = [line.strip()[:200] for line in file]
    if header and lines[skipped - 1] in lines[skipped:]:
        line = lines.index(lines[skipped - 1], skipped) + 1
        raise Refusal(f"line {line} is the header again. Delete it.")
    if len(lines) > skipped + len(frame):
        _check_quotes(opened, separator)
    end = frame.index.stop - [*map(bool, lines)][::-1].index(True)  # Blank lines there are no rows.
    filled = frame.notna().any(axis=1)
    kept = [c for c, count in frame.count().items() if count or (header and header[c])] or [0]
    if not filled.all():
        filled |= as_typed(kept[0]).loc[frame.index].str.strip().str.len() > 0  # "None" is a label.
    frame, columns = frame[filled], []
    for place in kept if len(frame) else ():
        title = (header[place] or f"Unnamed: {place}") if header else str(place + 1)
        columns.append(column := Column(title, frame[place], partial(as_typed, place), decimal))
        # What lies beside or below the table would be read as a part of it.
        if header and not header[place] and place != kept[0]:
            raise Refusal(
                f"row {column.cells.first_valid_index()} has a value in column {place + 1}, which "
                "has no name in the header. Name it, or quote text that holds the separator."
            )
        if _TOTALS.fullmatch(str(last := column.cells.iloc[-1])) and sum(column.cells == last) == 1:
            cause = f"{column.place(-1)} ({last!r}) looks like a summary of the rows above."
            raise Refusal(f"{cause} Delete that row, or if it is a sample, move it up.")
    return Table(columns, range(skipped + 1, end), bool(header))


def _check_quotes(opened: Opener, separator: str) -> None:
    """A stray one makes a single cell of all the rows down to the next."""
    with opened() as file:
        rows, line = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True), 1
        try:
            for _ in rows:
                line = rows.line_num + 1
        except csv.Error:
            advice = "Remove it, or double it and quote the whole cell."
            raise Refusal(f'line {line} has a stray ". {advice}') from None


def read_json_lines(opened: Opener) -> Table:
    records = []
    with opened() as file:
        for number, line in enumerate(file, 1):
            try:
                records += [{**json.loads(line)}] if line.strip() else []
            except (json.JSONDecodeError, TypeError) as error:
                advice = "Write one for each row, as to_json(orient='records', lines=True) does."
                raise Refusal(f"line {number} is not one whole JSON object. {advice}") from error
    return Table.of(pd.json_normalize(records))
