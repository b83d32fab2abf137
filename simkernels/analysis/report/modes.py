"""The overlap by nearest mode.

The nearest of 500 rows is nearer than the nearest of 5, whatever the geometry. So in each of many
draws, every class shows the same few rows, and one more of its rows looks for the nearest.
"""

import numpy as np
import torch
from torch import Tensor

from simkernels.analysis.report.moments import Moments
from simkernels.batch import Integers
from simkernels.ops import pairwise_distances

SHOWN = 4  # A class of five rows can then take part in full.
_MOST_DRAWS, _FEWEST_DRAWS = 1000, 100
_LOOKS = 5000  # over all the classes and draws


def nearest_mode_overlaps(moments: Moments, tau: float) -> Tensor:
    """[K, K]: FLQMI per row, over what each class would have with another sample of itself."""
    coverage = _log_coverage(moments, tau)
    own = coverage.diagonal()
    across = torch.logaddexp(coverage, coverage.T)
    return (across - torch.logaddexp(own, own[:, None])).exp().clamp(max=1)


def _log_coverage(moments: Moments, tau: float) -> Tensor:
    """[a, b]: over the draws, the summed RBF similarity of a's row to the nearest that b shows."""
    rows, groups, size = moments.rows, moments.rows.groups, len(moments.means)
    draws = int(np.clip(_LOOKS // size, _FEWEST_DRAWS, _MOST_DRAWS))
    # Drawing by rank in distance from the mean makes the result the same for any order of rows.
    ranked = np.lexsort((moments.squared_radii.numpy(), groups.classes()))
    picks = ranked[_draw(groups.counts, draws) + groups.offsets[:-1]]
    log_sums = moments.means.new_full((size, size), -torch.inf)
    for some in np.array_split(picks, -(-draws // max(1, 200 // size))):
        scaled = rows.take(some.ravel()).sub_(moments.centre).div_(tau * 2**0.5)
        # Float32 halves the time, and is enough unless a class lies very far out.
        scaled = scaled.float() if scaled.abs().max() < 1e3 else scaled
        distances = [
            pairwise_distances(draw[:size], draw[size:], squared=True)
            for draw in scaled.split((1 + SHOWN) * size)
        ]
        nearest = torch.stack([each.view(size, SHOWN, size).amin(dim=1) for each in distances])
        # In logs, since a loose class's similarities to itself can underflow.
        torch.logaddexp(log_sums, nearest.neg_().logsumexp(dim=0), out=log_sums)
    return log_sums


def _draw(counts: Integers, draws: int) -> Integers:
    """[draws, 1 + SHOWN, K]: distinct rows of each class. One that runs out repeats its last."""
    random = np.random.default_rng(0)
    # The row that looks goes evenly through its class, so that none is heard more than another.
    turns = random.permuted(np.tile(np.arange(draws)[:, None], len(counts)), axis=0)
    picks = [((turns + 0.5) * counts / draws).astype(np.int64)]
    for used in range(1, SHOWN + 1):
        pick = random.integers(np.maximum(counts - used, 1), size=turns.shape)
        for earlier in np.sort(picks, axis=0):
            pick += pick >= earlier
        picks.append(np.where(counts > used, pick, picks[-1]))
    return np.stack(picks, axis=1)
