"""Where the table lies in a text file, judged from its first rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

import numpy as np

from simkernels.files import names
from simkernels.files.cells import MISSING, holds_vector, is_number
from simkernels.files.source import Refusal

type Rows = list[list[str]]
type Opener = Callable[[], IO[str]]

_FIRST_ROWS = 200
_NO_SEPARATOR = "\x1f"


class Layout(NamedTuple):
    decimal: str
    skipped: int  # rows above the data
    header: list[str] | None
    width: int


def find_layout(
    opened: Opener, separator: str, expected: Collection[str], sizes: Collection[int]
) -> Layout:
    """The columns and the numbers of rows that the caller expects help to tell the header."""
    rows = list(islice(_rows(opened, separator), _FIRST_ROWS))
    filled = {number: sum(map(bool, row)) for number, row in enumerate(rows) if any(row)}
    if not filled:
        raise Refusal("the file has no rows.")
    # A title fills less of its row than the header does, which may leave one index unnamed.
    usual = np.percentile(list(filled.values()), 75, method="higher")
    start = next(
        n for n, k in filled.items() if k + (not rows[n][0]) >= usual or k > max(2, usual / 2)
    )
    if usual == 1:  # Above a single column, only its name tells a title from a sample.
        tops = (n for n in list(filled)[:4] if rows.count(rows[n]) == 1)
        start = next((n for n in tops if _has_name(rows[n], expected)), start)
    first, *body = table = [rows[number] for number in filled if number >= start]
    is_header, width = _is_header(first, body, expected), max(map(len, table))
    if is_header is None and any(_is_value(cell) for row in body for cell in row):
        cause = f"row {start + 1} could be the header or the first sample."
        raise Refusal(f"{cause} Begin the table with column names that are words, such as x1, x2.")
    if is_header is None:
        is_header = sum(map(any, islice(_rows(opened, separator), start, None))) not in sizes
    # R leaves out the name of its index, but a header that lacks its last name looks the same.
    lacks_name = body and all(len(row) > len(first) and row[-1] for row in body)
    if lacks_name if is_header else start > min(filled):
        top = start if is_header else min(filled)
        cause = f"row {top + 1} has {filled[top]} values, but the rows below it have {width}."
        raise Refusal(f"{cause} Give each column a name in the first row.")
    if not is_header:  # Blank lines above it are no rows, but a line of separators is one.
        return Layout(_decimal(table), list(map(bool, rows)).index(True), None, width)
    header = [first[0].removeprefix("# "), *first[1:]]  # as numpy.savetxt writes it
    return Layout(_decimal(body), start + 1, header + [""] * (width - len(first)), width)


def _rows(opened: Opener, separator: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2**26))  # A cell may hold a vector.
    with opened() as file:
        for row in csv.reader(file, delimiter=separator, skipinitialspace=True):
            yield [cell.strip() for cell in row]


def find_separator(opened: Opener, expected: Collection[str]) -> str:
    """The one that gives the most rows of one width. Commas also occur inside numbers."""

    def split(separator: str) -> Rows:
        return list(filter(any, islice(_rows(opened, separator), _FIRST_ROWS)))

    def agreement(separator: str) -> int:
        widths = Counter(map(len, reversed(split(separator)))).most_common(1)
        return sum(count for width, count in widths if width > 1)

    def has_numbers(separator: str) -> bool:
        cells = [cell for row in split(separator) for cell in row[:20] if cell]
        return sum(map(_is_value, cells)) > 0.6 * len(cells)

    best = max("\t;|,", key=agreement)
    if not agreement(best):
        best = " " if agreement(" ") and has_numbers(" ") else ","
    rows = split(best)
    wide = [row for row in rows if len(row) > 1]
    if has_numbers(best) or any(_has_name(r, expected) for r in wide[:3] if wide.count(r) == 1):
        return best
    # In a list of labels, some lack the separator, or all are like "tench, Tinca tinca".
    is_ragged = not agreement(best) or not all(np.trim_zeros([len(row) > 1 for row in rows]))
    is_tight = best != "," or any(re.search(r',\S|"$', row[0]) for row in split(_NO_SEPARATOR))
    is_prose = not is_tight and not any(map(is_number, chain(expected, *wide)))
    return _NO_SEPARATOR if is_ragged or is_prose else best


def _has_name(cells: Collection[str], expected: Collection[str]) -> bool:
    known = set(map(names.key, expected))
    return any(names.key(c) in known or names.means(f"{names.LABEL}|{names.ID}", c) for c in cells)


def _is_value(cell: str) -> bool:
    return bool(is_number(cell)) or holds_vector(cell)


def _is_header(first: list[str], body: Rows, expected: Collection[str]) -> bool | None:
    """None if it could be either."""
    if len(first) > 1 and _has_name(first, expected):  # Files that were joined repeat their header.
        body = [row for row in body if row != first]
    below = [{row[i] for row in body if i < len(row)} for i in range(len(first))]
    texts = {i: cell for i, cell in enumerate(first) if cell not in MISSING and not _is_value(cell)}
    new = {i: cell for i, cell in texts.items() if cell not in below[i]}
    numbers, values = list(filter(_is_value, first)), (c for r in body for c in r if _is_value(c))
    all_whole = all(cell.isdecimal() for cell in numbers)
    if _has_name(new.values(), expected) or (
        all_whole and any(any(map(_is_value, below[i])) for i in new)
    ):
        return True
    # pandas numbers its columns from 0, and spectra are headed by their wavelengths.
    steps = set(np.diff(list(map(int, numbers)))) if all_whole else set()
    heads_index = all_whole and not first[0] and "" not in below[0]
    if heads_index or (len(numbers) > 4 and len(steps) == 1 and min(steps) > 0):
        return True
    if numbers[:1] == ["0"] and steps == {1}:
        return any(not cell.lstrip("-").isdecimal() for cell in values) or None
    # Five rising numbers, above a row that does not rise, may be the positions of measurements.
    stands_out = _rises(first) and body and not _rises(body[0])
    return (
        None if stands_out or (all_whole and new == texts and (new or not any(values))) else False
    )


def _rises(row: list[str]) -> bool:
    values = [float(cell.replace(",", ".")) for cell in row if is_number(cell)]
    return len(values) > 4 and values == sorted(set(values))


def _decimal(body: Rows) -> str:
    numbers = [cell for row in body for cell in row if is_number(cell)]
    commas = [cell for cell in numbers if "," in cell]
    # 1,234 alone settles nothing, so it is left to be refused as a number.
    is_settled = not all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
    return "," if is_settled and len(commas) > sum("." in cell for cell in numbers) else "."
