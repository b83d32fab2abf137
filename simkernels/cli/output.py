"""What the commands share in writing text and files."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from simkernels.cli.reading import OPTIONS
from simkernels.files.atomic import check_writable
from simkernels.files.source import Refusal

STDOUT = Path("-")


def plain_console(stderr: bool = False) -> Console:
    """One that finds no markup in a user's text."""
    return Console(highlight=False, markup=False, emoji=False, stderr=stderr)


def say(text: str, stderr: bool = False) -> None:
    console = plain_console(stderr)
    console.print(printable(text, console.encoding), soft_wrap=True)


def printable(label: object, encoding: str = "utf-8") -> str:
    """As typed, but for control characters and those that the encoding lacks, which are escaped."""
    text = "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in str(label))
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def naming_options(options: Mapping[str, str] = OPTIONS) -> Iterator[None]:
    """A reader's messages name its arguments, where the user of a command needs the options."""
    try:
        yield
    except Refusal as error:
        raise ValueError(error.worded(options)) from error


def check_not_stdout(path: Path) -> None:
    if path == STDOUT:
        raise ValueError("-: this output cannot go to the standard output. Give it a name.")


def make_folder(path: Path) -> None:
    check_not_stdout(path)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"cannot save figures in {path}: it is not a directory")
    path.mkdir(parents=True, exist_ok=True)


def check_outputs(inputs: Iterable[Path | None], outputs: Iterable[Path | None]) -> None:
    """Refuses before the work, not after it."""
    # A workbook is in use where its sheet is, as book.xlsx/Sheet1.
    used = {used.resolve() for path in inputs if path for used in (path, path.parent)}
    for path in filter(None, outputs):
        check_not_stdout(path)
        check_writable(path)
        if path.resolve() in used:
            raise ValueError(f"{path}: this file is in use, as an input too or as another output.")
        used.add(path.resolve())


def picture_format(path: Path) -> str:
    from matplotlib.backend_bases import FigureCanvasBase

    suffix = path.suffix[1:].lower()
    # Matplotlib lists pgf, but needs LaTeX for it.
    if suffix == "pgf" or suffix not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path}: use a picture's suffix, such as .png or .svg.")
    return suffix
