"""A classifier that judges each row without its own label, and the chance that the label is wrong.

It multiplies three opinions: the distances to the class means, the votes of the nearest rows, and
the class sizes. Their powers are fitted, so the means count for little where classes have many
modes.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import softmax
from torch import Tensor

from simkernels.analysis.report.inputs import LabelledRows
from simkernels.analysis.report.moments import Moments, dots, means_of
from simkernels.analysis.report.search import Neighbours, Search
from simkernels.batch import Floats, Integers
from simkernels.ops import pairwise_distances

_FITTED_ROWS = 2048  # plenty for four numbers
_FEWEST_VOTERS = 8
_WRONG_SHARE = 0.04  # of the labels, at least: a fit cannot tell fewer from an overlap of classes
_CANDIDATES = 16  # classes for each row, so that no table is [n, K]
_USUAL_POWERS = np.array([0.5, 0.6, 0.4])  # of the means, the votes and the sizes
_SPARE_VOTES = 0.05  # shared out by size, so that no class is ruled out
_ROUNDS = 2
_TABLE_ROWS = 2048  # at a time, so that no temporary is large
_EXCESS = 5  # A lower factor takes the long tails of hard classes for common mistakes.


class Verdicts(NamedTuple):
    """Each is [n]."""

    given: Tensor  # the most likely class
    suggested: Tensor  # the most likely of the other classes
    log_odds: Tensor  # that the label is wrong; -inf for the only row of a class


def classify(
    moments: Moments, search: Search, neighbours: Neighbours, originals: Integers
) -> Verdicts:
    """A copy would tell a row its own label. So only the originals are judged, for their copies.

    This uses up `neighbours`.
    """
    rows, sample = moments.rows, search.sample(_FITTED_ROWS)
    kept, places = np.unique(originals, return_inverse=True)
    if len(kept) < len(rows):
        rows, neighbours = rows.only(kept), neighbours.reduce_to(kept)
        sample = np.unique(places[sample])
        if neighbours.distances[:, :_FEWEST_VOTERS].isinf().any():
            neighbours = Search(rows).completed(neighbours)
    return Verdicts(*(each[places] for each in _judge(rows, moments, neighbours, sample)))


def _judge(
    rows: LabelledRows, moments: Moments, neighbours: Neighbours, sample: Integers
) -> Verdicts:
    counts = torch.from_numpy(rows.groups.counts)
    shares = counts.float() / len(rows)
    ballot = _Ballot(rows, neighbours, shares)
    candidates, nearness = _shortlist(rows, moments, ballot)
    is_single = (counts < 2)[rows.classes]
    votes = ballot.log_votes(candidates, shares.new_ones(len(rows)))
    sample = sample[~is_single[sample].numpy()]
    sampled = nearness[sample], votes[sample], shares.log()[candidates[sample]]
    opinions = torch.stack(sampled, dim=-1).double().numpy()

    def weigh(powers: list[float], votes: Tensor) -> Tensor:
        logits = (powers[2] * shares.log())[candidates].add_(nearness, alpha=powers[0])
        logits.add_(votes, alpha=powers[1])
        logits[is_single, 0] = logits[is_single].amin(dim=1) - 1
        return logits

    # A fit would take a common slip for an overlap of two classes. So one that expects many slips
    # goes first, and is believed only where it is very sure.
    own_shares = shares[rows.classes]
    fit = partial(_fit, opinions, own_shares[sample].double().numpy())
    powers, wrong_share = fit(np.full(len(sample), 0.25))
    slips = _slips(weigh(powers, votes), candidates, len(shares), unlikely=1e-4)
    for _ in range(_ROUNDS):
        powers, wrong_share = fit(slips[sample].double().numpy())
        logits = weigh(powers, votes)
        # Rows with one wrong label would vouch for each other, so the doubtful vote less.
        trust = ((logits[:, 0] - logits.amax(dim=1)) / 2).exp().clamp(min=1e-3)
        votes = ballot.log_votes(candidates, trust)
        logits = weigh(powers, votes)
        slips = _slips(logits, candidates, len(shares), unlikely=0.1)
    suggested = candidates.gather(1, logits[:, 1:].argmax(dim=1, keepdim=True) + 1)[:, 0]
    given = torch.where(logits[:, 0] == logits.amax(dim=1), rows.classes, suggested)
    prior_odds = slips.maximum(wrong_share * own_shares) / (1 - wrong_share)
    log_odds = logits[:, 1:].logsumexp(dim=1) - logits[:, 0] + prior_odds.log()
    return Verdicts(given, suggested, log_odds.masked_fill(is_single, -torch.inf))


class _Ballot:
    def __init__(self, rows: LabelledRows, neighbours: Neighbours, shares: Tensor) -> None:
        self.rows, self.voters, self.shares = rows, neighbours.places, shares
        self.weights = torch.empty_like(neighbours.distances)
        for distances, weights in zip(
            neighbours.distances.split(_TABLE_ROWS), self.weights.split(_TABLE_ROWS), strict=True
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
        votes = (_SPARE_VOTES * self.shares).expand(len(weights), -1).clone()
        return votes.scatter_add_(1, classes, weights / weights.sum(dim=1, keepdim=True)).log_()

    def log_votes(self, candidates: Tensor, trust: Tensor) -> Tensor:
        votes = trust.new_empty(candidates.shape)
        for start in range(0, len(votes), _TABLE_ROWS):
            here = slice(start, start + _TABLE_ROWS)
            votes[here] = self.table(here, trust).gather(1, candidates[here])
        return votes


def _shortlist(rows: LabelledRows, moments: Moments, ballot: _Ballot) -> tuple[Tensor, Tensor]:
    """[n, C] each: a row's own class and then its likeliest others, and its nearness to them.

    The nearness is a Gaussian's log density, as in linear discriminant analysis.
    """
    counts = torch.from_numpy(rows.groups.counts // rows.views).float()  # of samples
    means = moments.means if rows is moments.rows else means_of(rows)
    # With this ridge a row's leverage is about 1/40 at most, so the metric need not leave it out.
    strength = 0.1 + 40 * rows.width / len(rows)
    ridge = moments.ridge(strength, capped=True)
    inverse = moments.whitening(ridge)
    # The ridge is to change the metric's shape, not its scale.
    metric = (inverse * ((1 + strength) * moments.shares.sum()).sqrt()).float()
    variance = (1 + strength) * (rows.width - float(ridge @ inverse.square().sum(dim=0)))
    means = dots((means - moments.centre).float(), metric)
    # A sample mean strays by variance / n.
    strays, own_strays = variance / counts, variance / (counts - 1).clamp(min=1)
    shape = len(rows), min(_CANDIDATES, len(counts))
    candidates, nearness = torch.empty(shape, dtype=torch.int64), means.new_empty(shape)
    for places in rows.pieces():
        here = slice(places[0], places[-1] + 1)
        points = dots(rows.take(places).sub_(moments.centre).float(), metric)
        squares, own = pairwise_distances(points, means, squared=True), rows.classes[here, None]
        # Its own class's mean lies farther off without the sample, or if that is all, the view.
        gaps = points.sub_(means[own[:, 0]]).unflatten(0, (-1, rows.views))
        others = counts[own[:: rows.views], None] - 1
        gaps += torch.where(
            others > 0, gaps.mean(dim=1, keepdim=True) / others, gaps / max(rows.views - 1, 1)
        )
        to_own = gaps.square_().sum(dim=2).view(-1, 1) - own_strays[own]
        table = (squares - strays).scatter_(1, own, to_own)
        table = (table.amin(dim=1, keepdim=True) - table) / 2
        likely = (table + ballot.table(here)).scatter_(1, own, torch.inf)
        candidates[here] = likely.topk(shape[1]).indices
        nearness[here] = table.gather(1, candidates[here])
    return candidates, nearness


def _fit(opinions: Floats, shares: Floats, slips: Floats) -> tuple[list[float], float]:
    """The most probable powers, and share of wrong labels.

    `opinions` is [R, C, 3], with each row's own class first. `shares` [R] is that class's size.
    """
    usual = np.append(_USUAL_POWERS, _WRONG_SHARE)

    def cost(logs: Floats) -> tuple[float, Floats]:
        values = usual * np.exp(logs)
        chances, wrong = softmax(opinions @ values[:3], axis=1), values[3]
        right = (1 - wrong) * chances[:, 0]
        likelihoods = right + np.maximum(slips, wrong * shares)
        slopes = np.append(
            right / likelihoods @ (opinions[:, 0] - (chances[:, None] @ opinions)[:, 0]),
            (((wrong * shares > slips) * shares - chances[:, 0]) / likelihoods).sum(),
        )
        # A log-normal prior keeps the values usual where rows are few, or all are easy.
        return logs @ logs - np.log(likelihoods).sum(), 2 * logs - values * slopes

    bounds = [*[(-20, 3)] * 3, (0, np.log(0.5 / _WRONG_SHARE))]
    *powers, wrong = usual * np.exp(
        minimize(cost, np.zeros(4), jac=True, bounds=bounds, tol=1e-5).x
    )
    return list(map(float, powers)), float(wrong)


def _slips(logits: Tensor, candidates: Tensor, size: int, unlikely: float) -> Tensor:
    """[n]: the chance that a row of its likeliest class gets its label by a common mistake.

    That is one that far more rows share than the classifier expects. Otherwise it is 0 or less.
    """
    likeliest = candidates.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0]
    expected, seen = logits.new_zeros(2, size**2)
    for start in range(0, len(logits), _TABLE_ROWS):
        here = slice(start, start + _TABLE_ROWS)
        chances = logits[here].softmax(dim=1)
        mistakes, is_unlikely = likeliest[here, None] * size + candidates[here], chances < unlikely
        expected.index_add_(0, mistakes.flatten(), chances.mul_(is_unlikely).flatten())
        seen.index_add_(0, mistakes[:, 0], is_unlikely[:, 0].float())
    own = likeliest * size + candidates[:, 0]
    # Less two standard deviations, so that a coincidence counts for nothing.
    beyond: Tensor = seen[own] - 2 * seen[own].sqrt() - _EXCESS * expected[own]
    return beyond / likeliest.bincount()[likeliest]
