"""The similarities s(x, y), and the form in which kernels take them."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import ClassVar, NamedTuple

from simkernels import checks
from simkernels.settings import Value


class Kind(IntEnum):
    """What a kernel computes for a pair of rows. csrc/problem.h has the same numbers."""

    DOT = 0
    SQUARED_DISTANCE = 1
    DISTANCE = 2
    RBF = 3


class Phi(NamedTuple):
    """gain * (x.y, |x - y|^2, |x - y| or exp(-decay * |x - y|^2)), according to `kind`."""

    kind: Kind
    gain: float = 1.0
    decay: float = 0.0

    def times(self, factor: float) -> "Phi":
        return Phi(self.kind, self.gain * factor, self.decay)

    @property
    def has_closed_sums(self) -> bool:
        """Whether its sum over a class follows from the class's count, mean and scatter."""
        return self.kind <= Kind.SQUARED_DISTANCE


class Similarity(Value, ABC):
    """s(x, y) = shift + phi(x, y), on rows first scaled to unit length if `unit_length`."""

    unit_length: ClassVar[bool] = False
    shift: float = 0.0

    @property
    @abstractmethod
    def phi(self) -> Phi: ...


class Dot(Similarity):
    """s(x, y) = x.y"""

    @property
    def phi(self) -> Phi:
        return Phi(Kind.DOT)


class Cosine(Dot):
    """s(x, y) = x.y / (|x| |y|). A zero row has similarity 0 to every row, and no gradient."""

    unit_length = True


class RBF(Similarity):
    """s(x, y) = exp(-|x - y|^2 / (2 tau^2))"""

    settings: ClassVar = {"tau": checks.positive}

    def __init__(self, tau: float = 1.0) -> None:
        self.tau = tau

    @property
    def phi(self) -> Phi:
        return rbf(self.tau)


class ShiftedEuclidean(Similarity):
    """s(x, y) = shift - |x - y|^2"""

    settings: ClassVar = {"shift": checks.number}

    def __init__(self, shift: float = 0.0) -> None:
        self.shift = shift

    @property
    def phi(self) -> Phi:
        return Phi(Kind.SQUARED_DISTANCE, -1.0)


def rbf(tau: float) -> Phi:
    return Phi(Kind.RBF, 1.0, 0.5 / tau / tau)


def check_similarity(name: str, value: object) -> Similarity:
    if not isinstance(value, Similarity):
        raise TypeError(
            f"{name} must be an object such as sk.RBF(tau=1.0), sk.Cosine(), sk.Dot() or "
            f"sk.ShiftedEuclidean(), but got {value!r}."
        )
    return value


def refuse_shift(name: str, similarity: Similarity, user: str) -> Similarity:
    """For a `user` whose kernels see phi alone."""
    if similarity.shift:
        raise ValueError(
            f"{name} must have no shift for {user}, but {similarity!r} has the shift "
            f"{similarity.shift}. Set it to 0."
        )
    return similarity
