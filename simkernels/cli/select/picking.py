"""The picks of `simkernels select`, in the order of its file."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

import simkernels as sk
from simkernels.batch import Floats, Integers
from simkernels.cli.select.inputs import Inputs
from simkernels.cli.spreadsheet import as_text
from simkernels.files.arrays import Array


class Picks(NamedTuple):
    indices: Integers
    gains: Floats
    counts: Integers

    def lines(self, ids: Array | None) -> Iterator[list[object]]:
        yield ["row" if ids is None else "id", "gain", "count"]
        for index, gain, count in zip(*self, strict=True):
            yield [index if ids is None else as_text(ids[index]), f"{gain:.7g}", count]


def pick(data: Inputs, k: int, f: sk.SetFunction, exact: bool, seed: int) -> Picks:
    arguments = data.query, data.given, data.labels
    try:
        picked = sk.select(
            data.rows, k, f, *arguments, exact=exact, seed=seed, progress=sys.stderr.isatty()
        )
    except torch.OutOfMemoryError as error:
        cause = str(error).partition(". ")[0]  # The rest is advice for Python.
        raise MemoryError(f"{cause}. Pass a smaller -k, or another --function.") from error
    picks = Picks(*(column.numpy() for column in picked))
    if data.labels is None:
        return picks
    order = _interleaved(data.labels.ravel()[picks.indices])
    return Picks(picks.indices[order], picks.gains[order], picks.counts[order])


def _interleaved(labels: Array) -> Integers:
    """An order of picks that come class by class, in which any first part is a smaller selection.

    Each class's first pick leads, and the rest follow in proportion to the classes' shares.
    """
    _, firsts, classes, sizes = np.unique(labels, True, True, True)
    ranks = np.arange(len(labels)) - firsts[classes]
    return np.lexsort((-sizes[classes], ranks / sizes[classes]))
