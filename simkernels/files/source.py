"""What every reader checks of a file, and how it words a refusal."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

MAX_BYTES = 2**34  # of a file, and of what it unpacks to
MAX_TEXT_BYTES = 2**32

#: Each argument that advice may name, as a caller of `load_views` writes it.
ARGUMENTS = {
    **{name: name for name in ("id_column", "label_column", "ignore_columns", "feature_columns")},
    **{name: f"{name}=NAME" for name in ("views", "labels", "mask")},
    **{f"no_{name}": f"{name}=False" for name in ("labels", "mask")},
    **{side: f"samples_in={side!r}" for side in ("rows", "columns")},
}


class Refusal(ValueError):
    """`advice` names arguments in braces, for each caller to spell. It holds no user's text."""

    def __init__(self, cause: str, advice: str = "", contents: str = "") -> None:
        super().__init__(cause, advice, contents)
        self.cause, self.advice, self.contents = cause, advice, contents

    def worded(self, spelling: Mapping[str, str]) -> str:
        return " ".join(filter(None, [self.cause, self.advice.format_map(spelling), self.contents]))

    def __str__(self) -> str:
        return self.worded(ARGUMENTS)


@contextmanager
def naming(path: Path | str, contents: str = "") -> Iterator[None]:
    """Puts the file's name before any error about it, and its `contents` after any advice."""
    try:
        yield
    except Refusal as error:
        listing = error.contents or (contents if error.advice else "")
        raise Refusal(f"{path}: {error.cause}", error.advice, listing) from error.__cause__
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def check_file(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file.")
    if path.is_dir():
        raise IsADirectoryError(f"{path}: this is a folder; name a file in it.")
    with naming(path):
        if not path.is_file():
            raise Refusal("this is a pipe or a device; save its content to a file first.")
        if not path.stat().st_size:
            raise Refusal("the file is empty.")
        check_size(path.stat().st_size)


def check_size(size: int, is_text: bool = False) -> None:
    limit = MAX_TEXT_BYTES if is_text else MAX_BYTES
    if size > limit:
        advice = "Save it as .npz or Parquet." if is_text else "Save fewer rows."
        raise Refusal(f"it holds more than the limit of {limit / 2**30:g} GiB. {advice}")


def listed(items: Iterable[str], most: int = 12) -> str:
    """The items for a message, without the middle of a long list."""
    texts = list(items)
    if len(texts) > most:
        texts[most // 2 : -most // 2] = [f"... {len(texts) - most} more ..."]
    return ", ".join(texts)
