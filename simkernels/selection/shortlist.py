"""The candidates of an approximate selection: the most typical rows of each of many clusters."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from simkernels.batch import Floats, Integers, upload
from simkernels.functions import SetFunction
from simkernels.functions.gains import Task, on_host, pieces, take
from simkernels.selection.peers import Peers
from simkernels.similarity import Kind, Phi

# Greedy picks rows at the heart of about k clusters. Finer clusters would cost more and find fewer.
_ROUNDS, _ROWS_PER_CLUSTER = 4, 4
_CLOSENESS = Phi(Kind.SQUARED_DISTANCE, -1.0)
# The rows that stand in for V in an estimate of the first gains.
_SAMPLE = 1024


def _clusters(task: Task) -> int:
    return max(2 * task.picks, 256)


def pairs_with_shortlist(task: Task) -> float:
    """About how many pairs a selection then visits. If an exact one visits fewer, it is taken."""
    return 32.0 * len(task.rows) * _clusters(task)


def shortlist(f: SetFunction, task: Task, offsets: Floats, seed: int, peers: Peers) -> Integers:
    """Rows of the task that can be picked, ascending, and at least twice as many as the picks."""
    random, count = np.random.default_rng(seed), len(task.rows)
    centres = take(task.rows, random.choice(count, min(count, _clusters(task)), replace=False))
    for _ in range(_ROUNDS):
        own = task.nearest(task.rows[peers.share(count)], centres, _CLOSENESS)[1]
        cluster = np.concatenate(peers.gather_objects(own))
        sizes = np.bincount(cluster, minlength=len(centres))
        centres = torch.zeros_like(centres).index_add_(0, upload(cluster, centres), task.rows)
        centres /= upload(sizes.clip(1), centres)[:, None]
    merit = offsets + sizes[cluster] * _with_own_centre(task, centres, cluster)
    by_cluster = np.lexsort((-merit, cluster))
    by_cluster = by_cluster[
        np.append(True, merit[by_cluster[1:]] != merit[by_cluster[:-1]])
    ]  # without copies
    ranks = np.arange(len(by_cluster)) - cluster[by_cluster].searchsorted(cluster[by_cluster])
    typical = by_cluster[ranks < _ROWS_PER_CLUSTER]

    # A typical row may be far from the query, or have a poor score.
    sample = take(task.rows, random.choice(count, min(count, _SAMPLE), replace=False))
    is_free = offsets > -np.inf
    first_gains = np.where(is_free, f.gains(replace(task, rows=sample, picks=1)).values, -np.inf)
    best = [np.argsort(-by, kind="stable")[: 2 * task.picks] for by in (first_gains, offsets)]
    chosen: Integers = np.unique(np.concatenate([typical, *best[: 1 + offsets[is_free].any()]]))
    return peers.gather_objects(chosen[is_free[chosen]])[0]  # a GPU's sums may differ by rank


def _with_own_centre(task: Task, centres: Tensor, cluster: Integers) -> Floats:
    """Each row's similarity to the centre of its cluster."""
    phi, raw = task.similarity.phi, np.empty(len(cluster))
    for piece in pieces(len(cluster)):
        rows, own = task.rows[piece], take(centres, cluster[piece])
        raw[piece] = on_host((rows * own if phi.kind == Kind.DOT else (rows - own).square()).sum(1))
    if phi.kind == Kind.RBF:
        return phi.gain * np.exp(-phi.decay * raw)
    return phi.gain * (np.sqrt(raw) if phi.kind == Kind.DISTANCE else raw)
