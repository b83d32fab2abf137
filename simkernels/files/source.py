"""What every reader checks of a file, and how it words a refusal."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_BYTES = 2**31  # of a file, and of what it unpacks to


def check_file(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file.")
    if path.is_dir():
        raise IsADirectoryError(f"{path}: this is a folder; name a file in it.")
    with naming(path):
        if not path.is_file():
            raise ValueError("this is a pipe or a device; save its content to a file first.")
        if not path.stat().st_size:
            raise ValueError("the file is empty.")
        check_size(path.stat().st_size)


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"it holds {size / 2**30:.1f} GiB of data, and the limit is {MAX_BYTES / 2**30:g} GiB. "
            "Save fewer rows, or load it yourself and pass the arrays."
        )


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Put the file's name before the message of any error about its content."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def listed(items: Iterable[str], most: int = 12) -> str:
    """The items for a message, without the middle of a long list."""
    texts = list(items)
    if len(texts) > most:
        texts[most // 2 : -most // 2] = [f"... {len(texts) - most} more ..."]
    return ", ".join(texts)
