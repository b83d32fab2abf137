"""Writing an output file so that a failure leaves the old one whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def check_writable(path: str | os.PathLike[str]) -> Path:
    target = Path(path).resolve()  # Write through a link, as `open` would.
    if target.is_dir():
        raise IsADirectoryError(f"{path}: this is a folder; give the name of a file to write.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder {target.parent} does not exist.")
    return target


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` if the block succeeds."""
    target = check_writable(path)
    if os.path.exists(path) and not os.path.isfile(path):
        yield Path(path)  # A device or a pipe holds nothing to lose, and must not be replaced.
        return
    # Beside the target, because a rename is atomic only within one file system.
    with TemporaryDirectory(prefix=".writing-", dir=target.parent) as folder:
        temporary = Path(folder) / target.name
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
