"""Figures from nearest rows.

The nearest of 500 rows is nearer than the nearest of 5, whatever the geometry. So in each of many
draws, every class shows the same few rows, and one more of its rows looks for the nearest.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simkernels.analysis.report.moments import Moments
from simkernels.batch import Integers
from simkernels.ops import pairwise_distances

SHOWN = 4  # A class of five rows can then take part in full.
_MOST_DRAWS, _FEWEST_DRAWS = 1000, 100
_PAIRS_OF_CLASSES = 200_000_000  # over all the draws: a few seconds' work


@dataclass(frozen=True)
class Neighbours:
    """Means over the draws. Entry [a, b] is for a row of class a and the rows shown by b."""

    log_coverage: Tensor  # [K, K]: log of the RBF similarity to the nearest of them
    taken: Tensor  # [K, K]: how often that row is the nearest of all

    def overlaps(self) -> Tensor:
        """[K, K]: FLQMI per row, over what each class would have with another sample of itself."""
        own = self.log_coverage.diagonal()
        across = torch.logaddexp(self.log_coverage, self.log_coverage.T)
        return (across - torch.logaddexp(own, own[:, None])).exp().clamp(max=1)

    def crowding(self) -> Tensor:
        return (1 - self.taken.diagonal()).clamp(min=0)

    def nearest_classes(self) -> Tensor:
        """[K]: the class that takes the most rows, and among equals the one that covers best."""
        taken = self.taken.clone().fill_diagonal_(-1)
        leaders = taken == taken.amax(dim=1, keepdim=True)
        return self.log_coverage.masked_fill(~leaders, -torch.inf).argmax(dim=1)


def find_neighbours(rows: Tensor, moments: Moments, tau: float) -> Neighbours:
    groups, size = moments.groups, len(moments.groups)
    draws = int(np.clip(_PAIRS_OF_CLASSES // size**2, _FEWEST_DRAWS, _MOST_DRAWS))
    # Drawing by rank in distance from the mean makes the result the same for any order of rows.
    ranked = np.lexsort((moments.residuals.norm(dim=1).numpy(), groups.classes()))
    picks = torch.from_numpy(ranked[_draw(groups.counts, draws) + groups.offsets[:-1]])
    scaled = (rows - moments.means.median(dim=0).values).div_(tau * 2**0.5)
    # Float32 halves the time, and is enough unless a class lies very far out.
    scaled = scaled.float() if scaled.abs().max() < 1e3 else scaled
    log_sums = scaled.new_full((size, size), -torch.inf)
    taken = scaled.new_zeros(size, size)
    for pick in picks:  # [1 + SHOWN, K]
        distances = pairwise_distances(scaled[pick[0]], scaled[pick[1:].flatten()], squared=True)
        nearest = distances.view(size, SHOWN, size).amin(dim=1)
        winners = nearest == nearest.amin(dim=1, keepdim=True)  # Equal rows share the win.
        taken += winners / winners.sum(dim=1, keepdim=True)
        # In logs, since a loose class's similarities to itself can underflow.
        torch.logaddexp(log_sums, nearest.neg_(), out=log_sums)
    return Neighbours(log_sums.double() - np.log(draws), taken.double() / draws)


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
