"""Writing an output file so that a failure leaves the old one whole."""

import errno
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile


def check_writable(path: str | os.PathLike[str]) -> Path | None:
    """The file to replace. None for a device or a pipe, which must be written in place."""
    target = Path(path).resolve()  # Write through a link, as `open` would.
    if target.is_dir():
        raise IsADirectoryError(f"{path}: this is a folder; give the name of a file to write.")
    if os.path.exists(path) and not os.path.isfile(path):
        return None
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder {target.parent} does not exist.")
    try:
        with TemporaryFile(dir=target.parent, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        raise type(error)(f"{path}: cannot write in {target.parent}: {error.strerror}.") from error
    return target


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` if the block succeeds."""
    target = check_writable(path)
    try:
        if target is None:
            yield Path(path)
            return
        # Beside the target, because a rename is atomic only within one file system.
        with _unwinding_on_kill(), TemporaryDirectory("", ".writing-", target.parent) as folder:
            temporary = Path(folder) / target.name
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # A failed write names no file. Where drafts are nested, each adds its own name.
        inner = f", {error.filename}" if isinstance(error.__cause__, OSError) else ""
        raise OSError(error.errno, error.strerror, f"{path}{inner}") from error


@contextmanager
def _unwinding_on_kill() -> Iterator[None]:
    """By default these signals end the process at once, and the draft would stay."""
    can_catch = threading.current_thread() is threading.main_thread()
    kinds = [kind for kind in signal.Signals if can_catch and kind.name in ("SIGTERM", "SIGHUP")]
    kinds = [kind for kind in kinds if signal.getsignal(kind) == signal.SIG_DFL]
    for kind in kinds:
        signal.signal(kind, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for kind in kinds:
            signal.signal(kind, signal.SIG_DFL)
