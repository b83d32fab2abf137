"""Picks rows greedily by a set function. docs/selection.md defines what is maximised."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from simkernels import checks
from simkernels.batch import Floats, Integers, Labels
from simkernels.functions import FacilityLocation, SetFunction
from simkernels.functions.base import check_set_function
from simkernels.functions.gains import Task, pieces, take
from simkernels.ops.autograd import full_precision
from simkernels.ops.dense import pairwise
from simkernels.ops.outside_graph import outside_graph
from simkernels.selection.greedy import greedy
from simkernels.selection.inputs import Inputs, Rows, read
from simkernels.selection.parts import Part, parts_of
from simkernels.selection.peers import Peers
from simkernels.selection.progress import Progress
from simkernels.selection.shortlist import pairs_with_shortlist, shortlist
from simkernels.similarity import Cosine, Kind
from simkernels.verify.first_call import checked
from simkernels.verify.samples import leading_rows

_DEFAULT = FacilityLocation(Cosine())


class Selection(NamedTuple):
    indices: Tensor  # [k] int64, distinct, in the order picked
    gains: Tensor  # [k] float64: what each pick added
    counts: Tensor  # [k] int64: how many rows are most similar to each pick


@outside_graph
def select(
    rows: Rows,
    k: int,
    f: SetFunction | None = None,
    query: Rows | None = None,
    given: Rows | None = None,
    labels: Labels | None = None,
    scores: Rows | None = None,
    exact: bool = True,
    *,
    seed: int = 0,
    progress: bool = False,
    group: ProcessGroup | None = None,
) -> Selection:
    """Picks k of the rows [N, d], each time the one that adds most to f.

    Args:
        f: by default `FacilityLocation(Cosine())`.
        query: rows [Q, d]. The picks then maximise their mutual information with these.
        given: rows [M, d], or indices into `rows`, that count as picked already.
        labels: a class for each row. Each class then gets its share of k, from its own rows.
        scores: [N], each added to its row's gain.
        exact: False allows an approximation in time linear in N, which `seed` fixes.
        progress: whether to show a bar with the time left.
        group: processes that each pass their own rows, labels and scores. Indices then count
            through the ranks' rows in order.
    """
    peers = Peers(group)
    with peers.sharing_errors():
        f = _DEFAULT if f is None else check_set_function("f", f)
        f.check_selection()
        exact, seed = checks.flag("exact", exact), checks.whole_number("seed", seed)
        bar = Progress(checks.flag("progress", progress) and not peers.place)
        inputs = read(f, rows, k, query, given, labels, scores, peers)
    inputs = inputs.joined(peers, f"{f!r} {exact} {seed}")
    sample = inputs.rows

    def run() -> Selection:
        with torch.no_grad(), full_precision(sample), bar:
            return _select(f, inputs, None if exact else seed, peers, bar)

    call = partial(pairwise, f.similarity.phi)
    return checked(("select", None), sample, run, lambda: (call, leading_rows(sample, sample[:32])))


def _select(
    f: SetFunction, inputs: Inputs, seed: int | None, peers: Peers, bar: Progress
) -> Selection:
    """`seed` is None for exact greedy."""
    parts = parts_of(f, inputs, bar.advance)
    costs = [f.pairs_to_select(part.task) for part in parts]
    limits = [np.inf if seed is None else pairs_with_shortlist(part.task) for part in parts]
    counting = sum(len(part.members) * part.task.picks for part in parts)
    bar.expect((sum(map(min, costs, limits)) + counting) / peers.size)
    found = [
        _pick(f, part, seed if cost > limit else None, peers)
        for part, cost, limit in zip(parts, costs, limits, strict=True)
    ]
    nothing = np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64)
    columns = map(np.concatenate, zip(nothing, *found, strict=True))
    return Selection(*(torch.from_numpy(column).to(inputs.rows.device) for column in columns))


def _pick(
    f: SetFunction, part: Part, seed: int | None, peers: Peers
) -> tuple[Integers, Floats, Integers]:
    task: Task = part.task
    if seed is None:
        share = peers.share(len(task.rows))
        places, candidates = np.arange(share.start, share.stop), task.rows[share]
    else:
        places = shortlist(f, task, part.offsets, seed, peers)
        places = places[peers.share(len(places))]
        candidates = take(task.rows, places)
    task = replace(task, candidates=candidates, scores=part.offsets)
    picks, gains = greedy(f, task, places, part.offsets[places], peers)
    return part.members[picks], gains, _counts(task, picks, peers)


def _counts(task: Task, picks: Integers, peers: Peers) -> Integers:
    """How many rows are most similar to each pick."""
    share, picked = peers.share(len(task.rows)), take(task.rows, picks)
    parts: Iterable[Tensor] = [task.rows[share]]
    if task.similarity.phi.kind != Kind.DOT:
        # A tile with a distance of 0 is computed twice, so the picks come together at the end.
        own = np.arange(share.start, share.stop)
        own = own[np.isin(own, picks).argsort(kind="stable")]
        parts = (take(task.rows, own[piece]) for piece in pieces(len(own)))
    counts = np.zeros(len(picks), np.int64)
    for rows in parts:
        counts += np.bincount(task.nearest(rows, picked)[1], minlength=len(picks))
    total: Integers = peers.gather(counts).sum(0)
    return total
