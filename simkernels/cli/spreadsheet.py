"""Writing a CSV file that a spreadsheet opens as it was meant."""

import csv
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from simkernels.cli.output import STDOUT
from simkernels.files.atomic import replacing

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
# Where the list separator is not a comma, a spreadsheet starts a new cell after one of these.
_NEW_CELL = re.compile(r'([;\t\r\n])(?=[\s"]*[=+\-@])')


def as_text(value: object) -> str:
    """With an apostrophe ahead of anything that a spreadsheet would run as a formula."""
    text = _NEW_CELL.sub(r"\1'", str(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


@contextmanager
def writing_csv(path: Path) -> Iterator[Callable[[Iterable[object]], object]]:
    """Yields a function that writes one row. The file appears only if the block succeeds."""
    if path == STDOUT:
        yield csv.writer(sys.stdout, lineterminator="\n").writerow
        return
    # The byte-order mark is how Excel tells UTF-8.
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        yield csv.writer(file).writerow
