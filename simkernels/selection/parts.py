"""One task for each class, with its share of the picks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from simkernels.batch import Floats, Integers
from simkernels.functions import SetFunction
from simkernels.functions.gains import Task, take
from simkernels.selection.inputs import Inputs
from simkernels.similarity import Kind, Phi

_PROBES = 32
_LEAST = 2.0**-20  # a few roundings of a similarity near 1


class Part(NamedTuple):
    task: Task
    members: Integers  # the number of each of the task's rows in the user's
    offsets: Floats  # each one's score, or -inf if it is given


def parts_of(f: SetFunction, inputs: Inputs, report: Callable[[int], None]) -> list[Part]:
    rows, classes, taken, given = inputs.rows, inputs.classes, inputs.taken, inputs.given
    offsets, free, count = inputs.scores[inputs.order], classes.counts, len(inputs.scores)
    if len(taken):
        if not 0 <= taken[0] <= taken[-1] < count:
            raise ValueError(
                f"given must hold indices from 0 to {count - 1}, but holds "
                f"{taken[0] if taken[0] < 0 else taken[-1]}."
            )
        places = np.flatnonzero(np.isin(inputs.order, taken))
        given, offsets[places] = take(rows, places) if len(places) else None, -np.inf
        free = free - np.bincount(classes.classes()[places], minlength=len(classes))
    if inputs.k > (available := int(free.sum())):
        which = "rows" if available == count else "rows that are neither given nor dropped"
        raise ValueError(f"k is {inputs.k}, but there are only {available} {which}.")
    whole = Task(f.similarity, 0, rows, rows, inputs.query, given, inputs.rounding, report)
    if f.similarity.phi.kind == Kind.RBF and len(rows) > 2:
        _check_tau(whole)
    parts = []
    for c, picks in enumerate(quotas(inputs.k, classes.counts, free).tolist()):
        span = slice(*classes.offsets[c : c + 2].tolist())
        own = rows[span]
        task = Task(f.similarity, picks, own, own, inputs.query, given, inputs.rounding, report)
        parts += [Part(task, inputs.order[span], offsets[span])] if picks else []
    return parts


def quotas(k: int, sizes: Integers, free: Integers) -> Integers:
    """One pick for each class if k allows, the rest by largest remainder, and none above `free`."""
    if len(sizes) == 1:
        return np.array([k])
    picks = np.minimum(free, int(k >= np.count_nonzero(free)))
    while rest := k - int(picks.sum()):
        weights = sizes * (picks < free)
        shares, remainders = np.divmod(rest * weights, weights.sum())
        shares[np.argsort(-remainders, kind="stable")[: rest - shares.sum()]] += 1
        picks = np.minimum(picks + shares, free)
    return picks


def _check_tau(task: Task) -> None:
    """Similarities that are all 0 or 1 would leave the picks to the order of the rows."""
    rows, decay = task.rows, task.similarity.phi.decay
    # A row's similarity to itself drowns any below rounding. One to a query counts until it is 0.
    for name, others, most in ("rows", rows, -np.log(_LEAST)), ("query", task.query, 80.0):
        if others is None:
            continue
        probes = others[:: -(-len(others) // _PROBES)].contiguous()
        squares = task.similarities(probes, rows, Phi(Kind.SQUARED_DISTANCE))
        exponents = squares * decay
        if ((exponents > _LEAST) & (exponents < most)).any() or not squares.any():
            continue
        if name == "query" and (exponents <= _LEAST).any():
            continue
        usual = float(torch.median(squares[squares > 0])) ** 0.5
        if usual == np.inf:
            raise ValueError("The squared distances overflow. Scale the rows down, and tau too.")
        raise ValueError(
            f"With {task.similarity!r} every similarity is 0 or 1, since a row of {name} is about "
            f"{usual:.3g} from the others. Use tau={usual / 2:.3g}."
        )
