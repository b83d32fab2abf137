"""Objects that are wholly described by their constructor's arguments."""

from collections.abc import Callable
from typing import Any, ClassVar


class Configured:
    """Checks each setting whenever it is assigned, and prints as its constructor call."""

    #: The constructor's arguments, in order, each with its check.
    settings: ClassVar[dict[str, Callable[[str, Any], Any]]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.settings:
            value = self.settings[name](name, value)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        arguments = ", ".join([f"{name}={getattr(self, name)!r}" for name in self.settings])
        return f"{type(self).__name__}({arguments})"


class Value(Configured):
    """Settings with no identity of their own: two are equal when their settings are."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(repr(self))
