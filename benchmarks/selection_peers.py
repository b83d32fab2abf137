"""Other ways to the same picks, each from the rows. They get NumPy's float32 similarities.

As a script it times one of them. It needs only NumPy and the peer, which cannot share an
environment with simkernels.
"""

from __future__ import annotations

import heapq
import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Run(NamedTuple):
    picks: list[int]
    seconds: float
    cpu_seconds: float
    extra_bytes: int


def _peak_bytes() -> int:
    """getrusage would start from the parent's peak."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def timed(method: Callable[..., Array], f: Any, rows: Array, k: int, **arguments: Any) -> Run:
    method(f, rows[:300], 5, **arguments)  # apricot compiles here
    before, start, cpu_start = _peak_bytes(), time.perf_counter(), time.process_time()
    picks = method(f, rows, k, **arguments)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return Run(picks.tolist(), seconds, cpu_seconds, _peak_bytes() - before)


def rbf(x: Array, y: Array, tau: float) -> Array:
    """For rows of unit length."""
    s = (x / tau**2) @ np.ascontiguousarray(y.T)  # x @ x.T would take a slower route
    s -= 1 / tau**2
    return np.exp(s, out=s)


def apricot(f: Any, rows: Array, k: int) -> Array:
    import apricot

    kind, settings = {
        "FacilityLocation": lambda: (apricot.FacilityLocationSelection, {"optimizer": "lazy"}),
        "GraphCut": lambda: (apricot.GraphCutSelection, {"optimizer": "naive", "alpha": f.lam}),
    }[f.name]()
    return kind(k, metric="precomputed", **settings).fit(rbf(rows, rows, f.tau)).ranking


def submodlib(
    f: Any, rows: Array, k: int, query: Array | None = None, given: Array | None = None
) -> Array:
    import submodlib as lib

    n, other = len(rows), given if query is None else query

    def s(x: Array = rows, y: Array = rows) -> Array:
        return rbf(x, y, f.tau)

    # Its lazy greedy is exact only where gains never rise.
    optimizer = "NaiveGreedy" if f.name == "LogDet" and query is not None else "LazyGreedy"
    if f.name == "FacilityLocation":
        if other is None:
            made = lib.FacilityLocationFunction(n, "dense", separate_rep=False, sijs=s())
        elif query is None:
            made = lib.FacilityLocationConditionalGainFunction(n, len(other), s(), s(y=other))
        elif f.mi == "flvmi":
            made = lib.FacilityLocationMutualInformationFunction(n, len(other), s(), s(y=other))
        else:
            made = lib.FacilityLocationVariantMutualInformationFunction(n, len(other), s(y=other))
    elif f.name == "GraphCut":  # its lambda is on the other term
        if other is None:
            made = lib.GraphCutFunction(n, "dense", 1 / f.lam, separate_rep=False, ggsijs=s())
        elif query is None:
            made = lib.GraphCutConditionalGainFunction(n, len(other), 1 / f.lam, s(), s(y=other))
        else:
            made = lib.GraphCutMutualInformationFunction(n, len(other), s(y=other))
    elif other is None:
        made = lib.LogDeterminantFunction(n, "dense", f.jitter, sijs=s())
    else:
        kind = "ConditionalGain" if query is None else "MutualInformation"
        make = getattr(lib, f"LogDeterminant{kind}Function")
        made = make(n, len(other), f.jitter, s(), s(y=other), s(other, other))
    return np.array([pick for pick, _ in made.maximize(k, optimizer, show_progress=False)])


def lazy_cover(f: Any, rows: Array, k: int) -> Array:
    """Lazy greedy for facility location on the dense matrix."""
    s, picks = rbf(rows, rows, f.tau), []
    cover, scratch = np.zeros(len(s), s.dtype), np.empty(len(s), s.dtype)
    heap = [(-gain, row, 0) for row, gain in enumerate(s.sum(1).tolist())]
    heapq.heapify(heap)
    while len(picks) < k:
        _, row, step = heapq.heappop(heap)
        if step == len(picks):
            picks.append(row)
            np.maximum(cover, s[row], out=cover)
        else:
            gain = np.subtract(np.maximum(s[row], cover, out=scratch), cover, out=scratch).sum()
            heapq.heappush(heap, (-float(gain), row, len(picks)))
    return np.array(picks)


def fast_volume(f: Any, rows: Array, k: int) -> Array:
    """The fast greedy for LogDet, with each column computed when it is needed."""
    factor, picks = np.empty((k, len(rows)), rows.dtype), np.empty(k, np.int64)
    variances = np.full(len(rows), 1 + f.jitter, rows.dtype)
    for step in range(k):
        pick = picks[step] = variances.argmax()
        column = np.exp((rows @ rows[pick] - 1) / f.tau**2)
        factor[step] = (column - factor[:step, pick] @ factor[:step]) / variances[pick] ** 0.5
        variances -= np.square(factor[step])
        variances[pick] = -np.inf
    return picks


if __name__ == "__main__":
    method, settings, inputs = sys.argv[1:]
    arrays = dict(np.load(inputs))
    run = timed(
        globals()[method], SimpleNamespace(**json.loads(settings)), k=int(arrays.pop("k")), **arrays
    )
    print("\n" + json.dumps(run))
