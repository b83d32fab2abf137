"""A bar with the time left. It counts pairs, since the first picks take most of the time."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress


class Progress:
    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._bar: rich.progress.Progress | None = None
        self._done = self._total = 0.0

    def __enter__(self) -> None:
        if self._is_shown:
            from rich.console import Console
            from rich.progress import Progress as Bar

            self._bar = Bar(console=Console(stderr=True), speed_estimate_period=600)
            self._task = self._bar.add_task("Selecting", total=1)
            self._bar.start()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            if error is None:
                self._bar.update(self._task, completed=1)
            self._bar.stop()

    def expect(self, pairs: float) -> None:
        self._total = pairs

    def advance(self, pairs: int) -> None:
        if self._bar is not None and self._total:
            self._done += pairs
            # The total is an estimate, which the work may pass.
            self._bar.update(self._task, completed=min(0.99, self._done / self._total))
