"""Where the table lies in a text file, judged from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from simkernels.files import names

Rows: TypeAlias = list[list[str]]

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "None")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str
    skipped: int  # rows before the first row of data
    header: list[str] | None
    width: int


def find_layout(lines: Sequence[str], expected: Collection[str]) -> Layout:
    """`expected` are names of columns that the caller knows, which help to tell the header."""
    separator, rows = _split(lines)
    filled = [sum(map(bool, row)) for row in rows]
    if not any(filled):
        raise ValueError("the file has no rows.")
    # A title fills less of its row than the header does, which may leave one index unnamed.
    usual = int(np.percentile([count for count in filled if count], 75, method="higher"))
    start = next(
        number
        for number, (row, count) in enumerate(zip(rows, filled, strict=True))
        if count and (count + (not row[0]) >= usual or count > max(2, usual / 2))
    )
    first, body = rows[start], [row for row in rows[start + 1 :] if any(row)]
    if not body:
        raise ValueError("the file has only one row. It needs a header and rows of data below it.")
    width = max(map(len, [first, *body]))
    if not _is_header(first, body, expected, start + 1):
        if any(filled[:start]):
            number = next(number for number, count in enumerate(filled, 1) if count)
            raise ValueError(
                f"row {number} has {filled[number - 1]} values, but row {start + 1} has "
                f"{filled[start]}. Give each column a name in the first row."
            )
        return Layout(separator, _decimal([first, *body]), start, None, width)
    if len(first) == width - 1 and all(len(row) == width and row[-1] for row in body):
        # R leaves out the name of its index, but a header that lacks its last name looks the same.
        raise ValueError(
            f"the header in row {start + 1} has {len(first)} names, but the rows have {width} "
            "values. Give each column a name."
        )
    header = [first[0].removeprefix("# "), *first[1:]]  # as numpy.savetxt writes it
    return Layout(separator, _decimal(body), start + 1, header + [""] * (width - len(first)), width)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _split(lines: Sequence[str]) -> tuple[str, Rows]:
    """The separator that gives the most rows of one width. Commas also occur inside numbers."""

    def split(separator: str) -> Rows:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            return [[cell.strip() for cell in row] for row in reader]
        except csv.Error:  # One huge field: a wide row, and the wrong separator.
            return []

    def agreement(rows: Rows) -> int:
        widths = Counter(len(row) for row in reversed(rows) if any(row))
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        return count if width > 1 else 0

    separator = max("\t;|,", key=lambda separator: agreement(split(separator)))
    rows = split(separator)
    if agreement(rows):
        return separator, rows
    rows = split(" ")
    numbers = [is_number(cell) for row in rows for cell in row if cell]
    return (" ", rows) if agreement(rows) and np.mean(numbers) > 0.6 else (",", split(","))


def _is_header(first: list[str], body: Rows, expected: Collection[str], number: int) -> bool:
    below = [{row[i] for row in body if i < len(row)} for i in range(len(first))]
    texts = {i: cell for i, cell in enumerate(first) if cell not in MISSING and not is_number(cell)}
    new = {i: cell for i, cell in texts.items() if cell not in below[i]}
    known = {names.key(name) for name in expected}
    if any(
        names.key(c) in known or names.means_label(c) or names.means_id(c) for c in new.values()
    ):
        return True
    numbers = [cell for cell in first if is_number(cell)]
    all_whole = all(cell.isdecimal() for cell in numbers)
    if all_whole and any(any(map(is_number, below[i])) for i in new):
        return True
    steps = set(np.diff([int(cell) for cell in numbers])) if all_whole else set()
    # pandas numbers its columns from 0, and spectra are headed by their wavelengths.
    counts_up = (
        len(steps) == 1 and min(steps) > 0 and (numbers[:2] == ["0", "1"] or len(numbers) > 4)
    )
    has_fractions = any(is_number(c) and not c.lstrip("-").isdecimal() for row in body for c in row)
    if counts_up and (has_fractions or len(numbers) > 4 or not first[0]):
        return True
    # Five rising numbers, above a row that does not rise, may be the positions of measurements.
    stands_out = _rises(first) and not _rises(body[0])
    if not (counts_up or stands_out) and (not new or len(new) < len(texts) or not all_whole):
        return False
    raise ValueError(
        f"row {number} could be the header or the first sample. Begin the table with a row of "
        "column names that are words, such as id, label, x1, x2."
    )


def _rises(row: list[str]) -> bool:
    values = [float(cell.replace(",", ".")) for cell in row if is_number(cell)]
    return len(values) > 4 and values == sorted(set(values))


def _decimal(body: Rows) -> str:
    numbers = [cell for row in body for cell in row if is_number(cell)]
    commas = [cell for cell in numbers if "," in cell]
    # 1,234 alone settles nothing, so it is left to be refused as a number.
    settled = not all(_MAYBE_THOUSANDS.fullmatch(cell) for cell in commas)
    return "," if settled and len(commas) > sum("." in cell for cell in numbers) else "."
