"""The variances of a Gaussian process at the candidates, as it is told of more and more rows.

This is the incremental Cholesky factor of "Fast Greedy MAP Inference for Determinantal Point
Process to Improve Recommendation Diversity". Its cost is reading that factor for each pick, so it
is read once for a block of likely picks.
"""

import os

import numpy as np
import torch
from torch import Tensor

from simkernels.batch import Floats, Integers, upload
from simkernels.functions.gains import Task, lookahead, on_host
from simkernels.similarity import Kind


def keeps_factor(task: Task, members: int) -> bool:
    """For dot products, a d x d matrix says as much as a factor of more rows than that."""
    return task.similarity.phi.kind != Kind.DOT or members <= task.rows.shape[1]


def factor_bytes(task: Task, members: int) -> int:
    entries = members * (len(task.candidates) + members) * keeps_factor(task, members)
    return entries * task.rows.itemsize


def room_for_factors(task: Task) -> int:
    """Half of the device's memory."""
    if task.rows.is_cuda:
        return torch.cuda.mem_get_info(task.rows.device)[1] // 2
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def likely_order(
    covariances: list[Floats], scores: Floats, first: int, most: int, slack: float
) -> Integers:
    """The rows of a block that greedy would pick from `first` on, while the block holds the best.

    A gain is the logarithm of the first variance, over the second if there are two. Within `slack`
    of the best, the first row wins.
    """
    matrices, signs = np.stack(covariances), np.array([1.0, -1.0][: len(covariances)])
    variances, factors = np.einsum("sii->si", matrices).copy(), np.empty_like(matrices[:, :most])
    order, scores = [first], scores.copy()
    with np.errstate(all="ignore"):  # a singular block is refused when it is admitted
        least = (signs @ np.log(variances) + scores).min()
        for step in range(min(most, len(scores)) - 1):
            pick, done = order[-1], factors[:, :step]
            new = matrices[:, pick] - (done[:, None, :, pick] @ done)[:, 0]
            factors[:, step] = new / np.sqrt(new[:, pick, None])
            variances -= np.square(factors[:, step])
            variances[:, pick], scores[pick] = 1, -np.inf
            totals = np.fmax(signs @ np.log(variances) + scores, -np.inf)
            if not (best := totals.max()) > least - slack:
                break
            order.append(int((totals >= best - slack).argmax()))
    return np.array(order)


class Conditioning:
    """Rows become members in steps: a block's `covariances`, `prepare` some, and `admit` any."""

    def __init__(self, task: Task, jitter: float, members: int) -> None:
        self.task, self.jitter, self._count, self._start = task, jitter, 0, 0
        rows, width = task.candidates, task.rows.shape[1]
        #: What each candidate would multiply the determinant by.
        self.variances: Floats = task.own_similarities(rows) + jitter
        self._keeps_factor = keeps_factor(task, members)
        if self._keeps_factor:
            self._members = rows.new_empty(members, width)
            self._lower = rows.new_empty(members, members)  # the members' own factor
        else:
            self._remaining = task.similarity.phi.gain * rows.new_ones(width).diag()
            members = min(members, lookahead(task))
        self._factor = rows.new_empty(members, len(rows))
        self._admitted: list[int] = []

    def covariances(self, block: Tensor, places: Integers | None = None) -> Floats:
        """Those of these rows with each other, given the members, and with the jitter.

        If the rows are candidates, their `places` save a triangular solve.
        """
        task, count = self.task, self._settle()
        if self._keeps_factor:
            if places is None:
                known = task.similarities(block, self._members[:count]).T
                lower = self._lower[:count, :count]
                self._earlier = torch.linalg.solve_triangular(lower, known, upper=False).T
            else:
                self._earlier = self._factor[:count].index_select(1, upload(places, block)).T
            within = task.similarities(block, block).addmm_(
                self._earlier, self._earlier.T, alpha=-1
            )
        else:
            self._earlier = block @ self._remaining
            within = self._earlier @ block.T
        self._block, self._within = block, on_host(within)
        self._within.flat[:: len(block) + 1] += self.jitter
        return self._within

    def prepare(self, chosen: Integers) -> None:
        """Finds the covariances with the candidates of these rows of the last block."""
        task, places = self.task, upload(chosen, self._block)
        self._block, self._earlier = self._block[places], self._earlier[places]
        self._within = self._within[chosen][:, chosen]
        if self._keeps_factor:
            self._across = task.similarities(self._block, task.candidates)
            self._across.addmm_(self._earlier, self._factor[: self._count], alpha=-1)
        else:
            scaled = self._earlier / task.similarity.phi.gain
            self._across = task.similarities(scaled, task.candidates)
        self._floors = 1e-13 * task.own_similarities(self._block)
        self._inner = np.zeros_like(self._within)  # the factor's new rows, at the block

    def admit(self, place: int) -> bool:
        """Makes this row of the block a member, unless the members determine it."""
        done, start = len(self._admitted), self._start
        weights = self._inner[:done, place]
        inner = self._within[place] - weights @ self._inner[:done]
        if not inner[place] > self._floors[place]:
            return False
        root = float(np.sqrt(inner[place]))
        self._inner[done] = inner / root
        recent, new = self._factor[start : start + done], self._factor[start + done]
        share = upload(weights, new)
        torch.addmv(self._across[place], recent.T, share, beta=1 / root, alpha=-1 / root, out=new)
        self.variances -= np.square(new.numpy(force=True), dtype=np.float64)
        self._admitted.append(place)
        return True

    def _settle(self) -> int:
        """Files the last block's members with the others, and counts them all."""
        if places := self._admitted:
            lower = torch.from_numpy(np.tril(self._inner[: len(places), places].T)).to(self._block)
            start, self._count = self._count, self._count + len(places)
            if self._keeps_factor:
                self._start, new = self._count, slice(start, self._count)
                self._members[new] = self._block[places]
                self._lower[new, :start], self._lower[new, new] = self._earlier[places], lower
            else:
                known = torch.linalg.solve_triangular(lower, self._earlier[places], upper=False)
                self._remaining.addmm_(known.T, known, alpha=-1)
        self._admitted = []
        return self._count
