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

    def describe(self) -> tuple[str, list[float]]:
        """The arguments of `rebuild`: the class and settings as text, and the floats apart.

        torch.compile traces this. It makes a float that has changed symbolic, with no text.
        """
        text, numbers = f"('{self._full_name}',", []
        for name in self.settings:
            value = getattr(self, name)
            if isinstance(value, Configured):
                part, its_numbers = value.describe()
            elif isinstance(value, float):
                part, its_numbers = "...", [value]
            else:
                part, its_numbers = f"{value!r}", []
            text += part + ","
            numbers += its_numbers
        return text + ")", numbers


@functools.lru_cache(maxsize=256)
def rebuild(text: str, *numbers: float) -> Any:
    """An object with the described class and settings, and no other state."""
    remaining = iter(numbers)

    def build(node: Any) -> Any:
        if not isinstance(node, tuple):
            return next(remaining) if node is ... else node
        built = object.__new__(_CLASSES[node[0]])
        vars(built).update(zip(built.settings, map(build, node[1:]), strict=True))
        return built

    return build(ast.literal_eval(text))


class Value(Configured):
    """Settings with no identity of their own: two are equal when their settings are."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(repr(self))
