"""Objects that are described by their constructor's arguments."""

import ast
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self, cast

from torch import Tensor, nn

from simkernels import checks
from simkernels.attributes import is_ours, is_stray

_CLASSES: dict[str, type["Configured"]] = {}
# The settings of other libraries' losses. Those of our classes join them.
_FAMILIAR = {"base_temperature", "contrast_mode", "distance", "margin", "reducer", "reduction"}
# These play no part when a description is evaluated.
_NOT_EVALUATED = {"forward", "settings", "_abc_impl", "_full_name", "_members", "_is_overridden"}
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl", "forward"}


class Configured:
    """Checks each setting whenever it is assigned, and prints as its constructor call."""

    #: The constructor's arguments, in order, each with its check.
    settings: ClassVar[dict[str, Callable[[str, Any], Any]]] = {}
    #: The setting that may be a tensor, and so be learned.
    learnable: ClassVar[str] = ""
    _full_name: ClassVar[str]
    #: The names that our own classes define, and whether a user's subclass redefines any.
    _members: ClassVar[frozenset[str]]
    _is_overridden: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A factory or a notebook's cell makes several classes of one name.
        name = f"{cls.__module__}.{cls.__qualname__}"
        cls._full_name = f"{name}#{len(_CLASSES)}" if name in _CLASSES else name
        _CLASSES[cls._full_name] = cls
        if is_ours(cls):
            _FAMILIAR.update(cls.settings)
        ours = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
        theirs = {name for base in cls.__mro__ if not is_ours(base) for name in vars(base)}
        cls._members = frozenset(name for name in ours - _NOT_EVALUATED if name[:2] != "__")
        cls._is_overridden = bool(cls._members & theirs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.settings:
            value = self.settings[name](name, value)
            if name == self.learnable and name in self.__dict__.get("_parameters", ()):
                delattr(self, name)  # or only another parameter could take its place
        else:
            refuse_stray(self, name, self.settings)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        arguments = ", ".join([f"{name}={getattr(self, name)!r}" for name in self.settings])
        return f"{type(self).__name__}({arguments})"

    def __getstate__(self) -> dict[str, Any]:
        """torch cannot copy a computed tensor, which a temperature may be."""
        state = dict(cast(dict[str, Any] | None, super().__getstate__()) or {})
        if isinstance(value := state.get(self.learnable), Tensor) and not value.is_leaf:
            state[self.learnable] = value.detach()
        return state

    def learnable_tensor(self) -> Tensor | None:
        """The `learnable` setting, if it is a tensor."""
        value = getattr(self, self.learnable) if self.learnable else None
        if not isinstance(value, Tensor):
            return None
        return value.reshape(()) if value.dim() else value

    def fixed_at(self, tensor: Tensor | None) -> Self:
        """A shallow copy, with the tensor's value as its `learnable` setting."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        if tensor is not None:
            vars(twin)[self.learnable] = checks.current_value(self.learnable, tensor)
        return twin

    def describe(self) -> tuple[str, list[float]] | None:
        """The arguments of `rebuild`: the class and its state as text, and the floats apart.

        It is None if some of that state, such as a tensor, has no text. torch.compile traces this.
        It makes a float that has changed symbolic, with no text.
        """
        text, numbers = f"('{self._full_name}',", []
        apart = "" if self.learnable_tensor() is None else self.learnable  # an input of its own
        parts = [("", None if name == apart else getattr(self, name), "") for name in self.settings]
        parts += [(f"{{'{name}':", value, "}") for name, value in self._further_state()]
        for opening, value, closing in parts:
            described = _describe(value)
            if described is None:
                return None
            text += opening + described[0] + closing + ","
            numbers += described[1]
        return text + ")", numbers

    def _further_state(self) -> list[tuple[str, Any]]:
        """The attributes besides the settings that an evaluation may read."""
        if is_ours(type(self)):
            return []
        # Of the ways to read the keys, only this makes torch.compile notice one added later.
        names = list(self.__dict__)
        if isinstance(self, nn.Module):
            names += [*self._parameters, *self._buffers, *self._modules]
        return [
            (name, getattr(self, name))
            for name in names
            if name not in self.settings
            and name not in _MODULE_INTERNALS
            and (self._is_overridden or name in self._members)
        ]


def refuse_stray(owner: object, name: str, settings: Collection[str]) -> None:
    """Raises if assigning `name`, which is none of `settings`, would have no effect."""
    if not is_stray(owner, name, _FAMILIAR):
        return
    paths = _paths(owner, settings)
    listed = f"Its settings are {', '.join(paths)}." if paths else "It has none."
    raise AttributeError(
        f"{type(owner).__name__} has no setting {name!r}, so assigning it would have no effect. "
        f"{listed} To keep an attribute of your own, set it in the __init__ of a subclass."
    )


def _paths(owner: object, settings: Collection[str]) -> list[str]:
    """The settings, and those of the objects that they hold, such as f.similarity.tau."""
    paths = []
    for name in settings:
        paths.append(name)
        if isinstance(part := getattr(owner, name, None), Configured):
            paths += [f"{name}.{path}" for path in _paths(part, part.settings)]
    return paths


def _describe(value: object) -> tuple[str, list[float]] | None:
    if isinstance(value, Configured):
        return value.describe()
    if isinstance(value, float):
        return "...", [value]
    if type(value) is int:
        return repr(operator.index(value)), []  # fixes one that torch.compile has made symbolic
    return (f"{value!r}", []) if value is None or type(value) in (bool, str) else None


@functools.lru_cache(maxsize=256)
def rebuild(text: str, *numbers: float) -> Any:
    """An object with the described class and state."""
    remaining = iter(numbers)

    def build(node: Any) -> Any:
        if not isinstance(node, tuple):
            return next(remaining) if node is ... else node
        # An exported program may be loaded where its class was defined only once.
        built: Any = object.__new__(_CLASSES.get(node[0]) or _CLASSES[node[0].partition("#")[0]])
        names, state = iter(built.settings), {}
        for part in node[1:]:
            ((name, value),) = part.items() if isinstance(part, dict) else [(next(names), part)]
            state[name] = build(value)
        if next(names, None) is None:
            vars(built).update(state)
        else:
            built.__setstate__(state)  # an earlier release had fewer settings, as its pickles do
        return built

    return build(ast.literal_eval(text))


class Value(Configured):
    """Settings with no identity of their own: two are equal when their settings are."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(repr(self))
