"""Objects that are wholly described by their constructor's arguments."""

import ast
import functools
from collections.abc import Callable
from typing import Any, ClassVar

_CLASSES: dict[str, type["Configured"]] = {}


class Configured:
    """Checks each setting whenever it is assigned, and prints as its constructor call."""

    #: The constructor's arguments, in order, each with its check.
    settings: ClassVar[dict[str, Callable[[str, Any], Any]]] = {}
    _full_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._full_name = f"{cls.__module__}.{cls.__qualname__}"
        _CLASSES[cls._full_name] = cls

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.settings:
            value = self.settings[name](name, value)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        arguments = ", ".join([f"{name}={getattr(self, name)!r}" for name in self.settings])
        return f"{type(self).__name__}({arguments})"

    def describe(self) -> str:
        """The class and the settings as text for `rebuild`. torch.compile can trace this."""
        text = f"('{self._full_name}',"
        for name in self.settings:
            value = getattr(self, name)
            text += (value.describe() if isinstance(value, Configured) else f"{value!r}") + ","
        return text + ")"


@functools.lru_cache(maxsize=256)
def rebuild(description: str) -> Any:
    """An object with the described class and settings, and no other state."""

    def build(node: Any) -> Any:
        if not isinstance(node, tuple):
            return node
        built = object.__new__(_CLASSES[node[0]])
        vars(built).update(zip(built.settings, map(build, node[1:]), strict=True))
        return built

    return build(ast.literal_eval(description))


class Value(Configured):
    """Settings with no identity of their own: two are equal when their settings are."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(repr(self))
