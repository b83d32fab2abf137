"""What the commands share in writing text and files."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

from simkernels.files.atomic import check_writable


def printable(label: object, encoding: str = "utf-8") -> str:
    """As typed, but for control characters and those that the encoding lacks, which are escaped."""
    text = "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in str(label))
    return text.encode(encoding, "backslashreplace").decode(encoding)


def check_outputs(inputs: Iterable[Path | None], outputs: Iterable[Path | None]) -> None:
    """Refuses before the work, not after it."""
    used = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in used:
            raise ValueError(f"{path}: this file is in use, as an input too or as another output.")
        check_writable(path)
        used.add(path.resolve())


def picture_format(path: Path) -> str:
    from matplotlib.backend_bases import FigureCanvasBase

    suffix = path.suffix[1:].lower()
    # Matplotlib lists pgf, but needs LaTeX for it.
    if suffix == "pgf" or suffix not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path}: use a picture's suffix, such as .png or .svg.")
    return suffix
