"""A classifier that judges each row without its own label, and the chance that the label is wrong.

It multiplies three opinions: the distances to the class means, the votes of the nearest rows, and
the class sizes. Their powers are fitted, so the means count for little where classes have many
modes.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import softmax
from torch import Tensor

from simkernels.analysis.report.inputs import LabelledRows
from simkernels.analysis.report.moments import Moments, whiten
from simkernels.analysis.report.search import Neighbours
from simkernels.batch import Floats, Integers
from simkernels.ops import pairwise_distances

FITTED_ROWS = 2048  # plenty for three numbers
_WRONG_SHARE = 0.04  # of the labels, as assumed before any row is seen
_CANDIDATES = 16  # classes for each row, so that no table is [n, K]
_USUAL_POWERS = np.array([0.5, 0.6, 0.4])  # of the means, the votes and the sizes
_SPARE_VOTES = 0.05  # shared out by size, so that no class is ruled out
_ROUNDS = 2


class Verdicts(NamedTuple):
    """Each is [n]."""

    given: Tensor  # the most likely class
    suggested: Tensor  # the most likely of the other classes
    log_odds: Tensor  # that the label is wrong; -inf for the only row of a class


def classify(moments: Moments, neighbours: Neighbours, sample: Integers) -> Verdicts:
    rows = moments.rows
    shares = (moments.counts / len(rows)).float()
    ballot = _Ballot(rows, neighbours, shares)
    candidates, nearness = _shortlist(moments, ballot)
    is_single = (moments.counts < 2)[rows.classes]
    votes = ballot.log_votes(candidates, shares.new_ones(len(rows)))
    log_sizes = shares.log()[candidates]
    sample = sample[~is_single[sample].numpy()]
    opinions = np.stack([each[sample].double() for each in (nearness, votes, log_sizes)], axis=-1)

    def weigh(powers: list[float], votes: Tensor) -> Tensor:
        logits = powers[0] * nearness + powers[1] * votes + powers[2] * log_sizes
        logits[is_single, 0] = logits[is_single].amin(dim=1) - 1
        return logits

    # A fit would take a common slip for an overlap of two classes. So one that expects many slips
    # goes first, and is believed only where it is very sure.
    powers = _fitted_powers(opinions, np.full(len(sample), 0.25))
    slips = _slips(weigh(powers, votes), candidates, shares, unlikely=1e-4)
    for _ in range(_ROUNDS):
        powers = _fitted_powers(opinions, slips[sample].double().numpy())
        logits = weigh(powers, votes)
        # Rows with one wrong label would vouch for each other, so the doubtful vote less.
        trust = ((logits[:, 0] - logits.amax(dim=1)) / 2).exp().clamp(min=1e-3)
        votes = ballot.log_votes(candidates, trust)
        logits = weigh(powers, votes)
        slips = _slips(logits, candidates, shares, unlikely=0.1)
    suggested = candidates.gather(1, logits[:, 1:].argmax(dim=1, keepdim=True) + 1)[:, 0]
    given = torch.where(logits[:, 0] == logits.amax(dim=1), rows.classes, suggested)
    log_odds = logits[:, 1:].logsumexp(dim=1) - logits[:, 0] + slips.log()
    return Verdicts(given, suggested, log_odds.masked_fill(is_single, -torch.inf))


class _Ballot:
    def __init__(self, rows: LabelledRows, neighbours: Neighbours, shares: Tensor) -> None:
        self.rows, self.voters, self.shares = rows, neighbours.places, shares
        self.weights = torch.empty_like(neighbours.distances)
        for distances, weights in zip(
            neighbours.distances.split(8192), self.weights.split(8192), strict=True
        ):
            ranks = torch.searchsorted(distances, distances)  # the same for equal distances
            # Beyond twice the third distance, a voter is of another cluster than a small one's.
            reach = 4 * distances[:, :3].amax(dim=1, keepdim=True)
            weights[:] = torch.where(distances > reach, reach / distances, 1).square() / (ranks + 2)

    def table(self, here: slice, trust: Tensor | None = None) -> Tensor:
        """[R, K]: the log of each class's share of the votes."""
        voters, weights = self.voters[here].flatten(), self.weights[here]
        if trust is not None:
            weights = weights * trust.index_select(0, voters).view_as(weights)
        classes = self.rows.classes.index_select(0, voters).view_as(weights)
        votes = (_SPARE_VOTES * self.shares).repeat(len(weights), 1)
        return votes.scatter_add_(1, classes, weights / weights.sum(dim=1, keepdim=True)).log_()

    def log_votes(self, candidates: Tensor, trust: Tensor) -> Tensor:
        votes = trust.new_empty(candidates.shape)
        for start in range(0, len(votes), 2048):
            here = slice(start, start + 2048)
            votes[here] = self.table(here, trust).gather(1, candidates[here])
        return votes


def _shortlist(moments: Moments, ballot: _Ballot) -> tuple[Tensor, Tensor]:
    """[n, C] each: a row's own class and then its likeliest others, and its nearness to them.

    The nearness is a Gaussian's log density, as in linear discriminant analysis.
    """
    rows, counts = moments.rows, moments.counts
    # With this ridge a row's leverage is about 1/40 at most, so the metric need not leave it out.
    strength = 0.1 + 40 * rows.width / len(rows)
    ridge = moments.ridge(strength, capped=True)
    inverse = whiten(torch.eye(rows.width, dtype=torch.float64), moments.factor(ridge))
    # The ridge is to change the metric's shape, not its scale.
    metric = (inverse * ((1 + strength) * moments.shares.sum()).sqrt()).float()
    variance = (1 + strength) * (rows.width - float(ridge @ inverse.square().sum(dim=1)))
    means = (moments.means - moments.centre).float() @ metric
    rest = (counts - 1).clamp(min=1)
    # A sample mean strays by variance / n. Without the row, its own class's mean is farther too.
    strays, own_strays = (variance / counts).float(), (variance / rest).float()
    stretch = (counts / rest).square().float()
    shape = len(rows), min(_CANDIDATES, len(counts))
    candidates, nearness = torch.empty(shape, dtype=torch.int64), means.new_empty(shape)
    for places in rows.pieces():
        here = slice(places[0], places[-1] + 1)
        points, own = rows.take(places).sub_(moments.centre).float(), rows.classes[here, None]
        squares = pairwise_distances(points @ metric, means, squared=True)
        to_own = squares.gather(1, own) * stretch[own] - own_strays[own]
        table = (squares - strays).scatter_(1, own, to_own)
        table = (table.amin(dim=1, keepdim=True) - table) / 2
        likely = (table + ballot.table(here)).scatter_(1, own, torch.inf)
        candidates[here] = likely.topk(shape[1]).indices
        nearness[here] = table.gather(1, candidates[here])
    return candidates, nearness


def _fitted_powers(opinions: Floats, slips: Floats) -> list[float]:
    """The most probable, for opinions [R, C, 3] with each row's own class first."""

    def cost(logs: Floats) -> tuple[float, Floats]:
        powers = _USUAL_POWERS * np.exp(logs)
        chances = softmax(opinions @ powers, axis=1)
        right = (1 - _WRONG_SHARE) * chances[:, 0]
        likelihoods = right + slips
        slopes = right / likelihoods @ (opinions[:, 0] - (chances[:, None] @ opinions)[:, 0])
        # A log-normal prior keeps the powers usual where rows are few, or all are easy.
        return logs @ logs - np.log(likelihoods).sum(), 2 * logs - powers * slopes

    fit = minimize(cost, np.zeros(3), jac=True, bounds=[(-20, 3)] * 3, tol=1e-5)
    powers: list[float] = (_USUAL_POWERS * np.exp(fit.x)).tolist()
    return powers


def _slips(logits: Tensor, candidates: Tensor, shares: Tensor, unlikely: float) -> Tensor:
    """[n]: the chance that a row of its likeliest class gets its label by mistake.

    Slips follow the classes' sizes, unless far more rows share one than the classifier expects.
    """
    chances, size = logits.softmax(dim=1), len(shares)
    likeliest = candidates.gather(1, logits.argmax(dim=1, keepdim=True))
    mistakes = likeliest * size + candidates  # [n, C]
    is_unlikely = chances < unlikely
    own = mistakes[:, 0]
    expected = mistakes.flatten().bincount(chances.mul_(is_unlikely).flatten())[own]
    seen = own.bincount(is_unlikely[:, 0].float())[own]
    # Less two standard deviations, so that a coincidence counts for nothing.
    beyond = (seen - 2 * seen.sqrt() - 2 * expected) / likeliest[:, 0].bincount()[likeliest[:, 0]]
    return beyond.maximum(_WRONG_SHARE * shares[candidates[:, 0]])
