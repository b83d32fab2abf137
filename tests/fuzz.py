"""Seeded random cases for each function of the contract: the C++ against `reference` in float64.

The contract promises no values for hostile rows, so those cases only have to return.
"""

import contextlib
import math
import os
import random
from collections.abc import Sequence
from unittest import mock

import numpy as np
import pytest
import torch
from accuracy import (
    GRADIENT_TOLERANCE,
    VALUE_TOLERANCE,
    assert_close,
    assert_within_twice_the_rounding,
)
from batches import randn
from torch import Tensor

from simkernels import batch
from simkernels.backends import cpu, reference
from simkernels.backends.contract import Bands, Factoring, PairWeights, Reduction, Table
from simkernels.backends.cpu.bfloat16 import MIN_WIDTH
from simkernels.batch import IGNORED_LABEL, Batch, Groups
from simkernels.similarity import Kind, Phi

SUM, MAX, LOGSUMEXP = Reduction
MIN_PIVOT = 1e-6


def emulating_bfloat16():
    """Has bfloat16 rows take their own kernels on the instruction sets that only emulate them."""
    return mock.patch.object(
        cpu, "multiplies_bfloat16", lambda: cpu.extension.bfloat16_products() != "none"
    )


class Case(random.Random):
    """The draws of one seed."""

    def __init__(self, seed: str, max_rows: Sequence[int] = (4, 40, 140, 420)):
        super().__init__(seed)
        self.max_rows = max_rows
        self.dtype = self.choice([torch.float32, torch.float64])
        self.is_hostile = self.random() < 0.25
        self.width = self.size(self.choice([9, 70, 300]), least=1)
        self.phi = Phi(self.choice(list(Kind)), self.choice([1, 2.5, -0.6]), self.uniform(0.1, 2))
        self.offset = 0 if self.phi.kind == Kind.DOT else self.choice([0, 0, 50])
        self.is_half = False

    def make_half(self) -> None:
        """From now on, sides come from bfloat16."""
        self.is_half, self.dtype, self.width = True, torch.float32, self.size(300, least=MIN_WIDTH)
        self.offset = self.choice([0, 0, 0.05, self.offset])

    @contextlib.contextmanager
    def machine(self):
        """Any instruction set and thread count. A user may change them between passes."""
        before, names = torch.get_num_threads(), cpu.instruction_sets()
        torch.set_num_threads(self.randint(1, 5))
        try:
            # choice() would make the later draws depend on how many names this machine has.
            name = names[int(self.random() * len(names))]
            with cpu.use_instruction_set(name), emulating_bfloat16():
                yield
        finally:
            torch.set_num_threads(before)

    def run(self, kernel, *arguments):
        with self.machine():
            return kernel(*arguments)

    def size(self, most: int | None = None, least: int = 0) -> int:
        """Half of the sizes lie next to the edge of a vector or a tile."""
        most = most or self.choice(self.max_rows)
        size = self.randint(least, most)
        if self.random() < 0.5:
            size += self.randint(-1, 1) - size % self.choice([8, 32, 64])
        return size if least <= size <= most else self.randint(least, most)

    def groups(self) -> Groups:
        left, sizes = self.size(), []
        limits = self.sample([1, 2, 5, 13, 70, 1000, 1000], 2)
        while left:
            sizes.append(min(left, self.randint(1, self.choice(limits))))
            left -= sizes[-1]
        labels = sorted(self.sample(range(len(sizes) + self.choice([0, 1, 9])), len(sizes)))
        return Groups.of_sizes(np.array(sizes, np.int64), np.array(labels, np.int64))

    def randn(self, *shape: int) -> Tensor:
        return randn(*shape, seed=self.getrandbits(32)).to(self.dtype)

    def spoil(self, tensor: Tensor) -> Tensor:
        """In a hostile case, makes some rows or entries huge, tiny or not finite."""
        limits = torch.finfo(tensor.dtype)
        scales = [math.nan, math.inf, -math.inf, limits.max / 2, limits.max**0.5, limits.tiny, 0]
        for _ in range(self.choice([1, 3, 30]) if self.is_hostile and tensor.numel() else 0):
            row = tensor[self.randrange(len(tensor))].view(-1)
            row[self.choice([slice(None), self.randrange(len(row))])] *= self.choice(scales)
        return tensor

    def rows(self, count: int) -> Tensor:
        """Spread out, in tight clusters, or with duplicates."""
        rows = self.randn(count, self.width)
        spread = self.choice([None, None, 1e-2, 0])
        if spread is not None and count:
            centres = [self.randrange(count // 3 + 1) for _ in range(count)]
            rows = rows[centres] + spread * self.randn(count, self.width)
        return self.spoil(rows / self.width**0.5 + self.offset)

    def batch(self) -> tuple[Tensor, Groups]:
        groups = self.groups()
        return self.rows(int(groups.offsets[-1])), groups

    def side(self, unit_length: bool = False) -> Batch:
        rows, groups = self.batch()
        rows = rows - self.offset if unit_length else rows
        source = rows.bfloat16() if self.is_half else rows
        gathered = reference.gather(source, None, unit_length)
        grad = self.grads(rows)[0] if self.random() < 0.8 else None
        return Batch(gathered.rows, groups, grad, scales=gathered.scales(source))

    def sides(self) -> tuple[Batch, Batch]:
        """One side twice, or two that may have rows in common."""
        x, y = self.side(), self.side()
        shared = min(len(x.rows), len(y.rows), self.choice([0, 0, 1, 50]))
        y.rows[:shared] = x.rows[:shared]
        return x, self.choice([x, y])

    def grads(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For the kernel and for the reference. They hold something, since a kernel must add."""
        grad = self.randn(*rows.shape) / 100
        return grad, grad.double().clone()

    def term_sizes(self, function, want: Tensor, *rows: Tensor | None) -> Tensor:
        """What the error of want = function(*rows, phi) is taken against."""
        if self.phi.kind != Kind.DOT:
            return want.abs()
        magnitudes = (None if part is None else part.double().abs() for part in rows)
        return function(*magnitudes, Phi(Kind.DOT, abs(self.phi.gain))).abs()

    def check_value(self, got: Tensor, want: Tensor, sizes: Tensor) -> None:
        is_empty = want == -math.inf
        assert torch.equal(got == -math.inf, is_empty)
        got, want, sizes = (part[~is_empty] for part in (got, want, sizes))
        assert_close(got, want, VALUE_TOLERANCE[self.dtype], sizes.norm().item())

    def check_gradient(self, got: Tensor, want: Tensor, size: float | None = None) -> None:
        assert_close(got, want, GRADIENT_TOLERANCE[self.dtype], size, "gradient")

    def check_gradients(self, sides: Sequence[Batch], wide: Sequence[Batch]) -> None:
        for side, want in zip(sides, wide, strict=True):
            if side.grad is not None and self.is_half:
                assert_within_twice_the_rounding(side.grad.bfloat16(), want.grad)
            elif side.grad is not None:
                self.check_gradient(side.grad, want.grad)


def in_float64(*sides: Batch) -> list[Batch]:
    """Copies for the reference. A side that is listed twice stays one."""
    copies = {side: Batch(side.rows.double(), side.groups) for side in sides}
    for side, copy in copies.items():
        copy.grad = None if side.grad is None else side.grad.double().clone()
    return [copies[side] for side in sides]


def with_rows(x: Batch, y: Batch, x_rows: Tensor, y_rows: Tensor) -> tuple[Batch, Batch]:
    """The same classes, with no gradient."""
    first = Batch(x_rows, x.groups, scales=x.scales)
    return first, first if x is y else Batch(y_rows, y.groups, scales=y.scales)


def group(case: Case) -> None:
    extremes = [-(2**63), 2**63 - 1, IGNORED_LABEL]
    pool = [
        case.randint(-110, 50) * case.choice([1, 1, 1, 2**40][: case.randint(3, 4)])
        for _ in range(case.size(30, least=1))
    ]
    pool += case.sample(extremes, case.choice([0, 0, 1, 3]))
    labels = case.choices(pool, k=case.size())
    order, groups = batch.group(np.array(labels, np.int64).repeat(2)[::2])
    kept = [place for place, label in enumerate(labels) if label != IGNORED_LABEL]
    assert order.tolist() == sorted(kept, key=labels.__getitem__)
    assert groups.labels.tolist() == sorted({labels[place] for place in kept})
    assert groups.counts.tolist() == [labels.count(label) for label in groups.labels]
    assert groups.offsets.tolist() == [0, *groups.counts.cumsum()]


def gather(case: Case) -> None:
    size, unit_length = case.size(), case.random() < 0.5
    z = case.rows(size)
    z = z.bfloat16() if case.dtype == torch.float32 and case.random() < 0.4 else z
    order = np.array(case.sample(range(size), case.choice([size, size // 2])), np.int64)
    order = case.choice([order, order, None])
    got = case.run(cpu.gather, z, order, unit_length, case.random() < 0.5)
    assert got.grad is None or torch.equal(got.grad, torch.zeros_like(got.rows))
    upstream, scale = case.randn(*got.rows.shape), case.randn()
    grad = case.run(cpu.scatter, upstream, scale, got, order, size)
    want = reference.gather(z, order, unit_length)  # in z's dtype, which decides what a zero row is
    assert (got.guard is not None) == want.guard.isnan()
    if got.guard is None and (unit_length or not case.is_hostile):
        case.check_value(got.rows, want.rows, want.rows)
    if not case.is_hostile:
        want = reference.gather(z.double(), order, unit_length)
        terms = upstream * scale * (want.inverse_lengths[:, None] if unit_length else 1)
        want_grad = reference.scatter(upstream.double(), scale, want, order, size)
        case.check_gradient(grad, want_grad, terms.norm().item())


def pairwise(case: Case) -> None:
    x, y = case.rows(case.size()), case.choice([None, case.rows(case.size())])
    values = case.run(cpu.pairwise, x, y, case.phi)
    upstream = case.randn(*values.shape)
    grads = case.run(cpu.pairwise_grad, x, y, case.phi, values, upstream)
    if case.is_hostile:
        return
    wide = x.double(), None if y is None else y.double()
    want = reference.pairwise(*wide, case.phi)
    case.check_value(values, want, case.term_sizes(reference.pairwise, want, x, y))
    want_grads = reference.pairwise_grad(*wide, case.phi, want, upstream.double())
    for grad, want_grad in zip(grads, want_grads, strict=True):
        if want_grad is not None:
            case.check_gradient(grad, want_grad if want.numel() else torch.zeros_like(grad))


def selection(case: Case) -> None:
    x, mirrored = case.rows(case.size()), case.random() < 0.5
    y = x if case.random() < 0.5 else case.rows(case.size())
    bounds = (case.randn(2, len(x) + len(y)) * case.phi.gain / 3).double().numpy()
    low, high = bounds.min(0), bounds.max(0)
    own, capacity = (low[: len(x)], high[: len(x)]), case.randint(0, 2 * len(x) * len(y))
    # Every other row has a band below its last, which adds to a level of its own.
    rows = np.arange(len(x)).repeat(1 + np.arange(len(x)) % 2)
    is_last = np.diff(rows, append=len(x)) > 0
    edges = np.where(is_last, own[0][rows], -np.inf), np.where(is_last, own[1][rows], own[0][rows])
    bands = Bands(rows.searchsorted(np.arange(len(x) + 1)), is_last.astype(np.int64), *edges)
    surveyed, cut = np.zeros((2, len(y))), case.randint(0, len(x))
    with case.machine():
        values = cpu.pairwise_streamed(x, y, case.phi)
        sums = cpu.excess_sums(x, y, case.phi, *(low, high) if mirrored else own, mirrored)
        pairs = cpu.pair_list(x, y, case.phi, capacity)
        for part in range(cut), range(cut, len(x)):
            pairs.survey(part, bands, surveyed)
        listed = pairs.excess_sums(np.arange(len(x)), *own)
    if case.is_hostile:
        return
    want = reference.pairwise(x.double(), y.double(), case.phi)
    case.check_value(values, want, case.term_sizes(reference.pairwise, want, x, y))
    # The kernels round each pair alike, so their sums agree to float64's last digits.
    values, across = values.double().numpy(), (low[len(x) :], high[len(x) :])
    excess = (values.T.clip(*own) - own[0]).sum(1)
    assert sums[len(sums) - len(y) :] == pytest.approx(excess, abs=1e-10)
    assert surveyed[1] == pytest.approx(excess, abs=1e-10)
    assert surveyed[0] == pytest.approx(np.minimum(values.T, own[0])[:, 1::2].sum(1), abs=1e-10)
    assert pairs.is_whole or not 0 < capacity >= (own[0] < values.T).sum()
    assert not pairs.is_whole or listed == pytest.approx(excess, abs=1e-10)
    if mirrored:
        assert sums[: len(x)] == pytest.approx((values.clip(*across) - across[0]).sum(1), abs=1e-10)


def row_reduce(case: Case) -> None:
    rows, groups = case.batch()
    reduction, (grad, want_grad) = case.choice([SUM, LOGSUMEXP]), case.grads(rows)
    batch, upstream = Batch(rows, groups, grad), case.randn(2, len(rows))
    values = case.run(cpu.row_reduce, batch, case.phi, reduction)
    case.run(cpu.row_reduce_grad, batch, case.phi, reduction, values, upstream)
    if case.is_hostile:
        return

    def expect(rows, phi):
        return reference.row_reduce(Batch(rows, groups), phi, reduction)

    want = expect(rows.double(), case.phi)
    # Rounding the argument of a logarithm moves it by epsilon, however small it is.
    case.check_value(values, want, case.term_sizes(expect, want, rows) + (reduction == LOGSUMEXP))
    wide = Batch(rows.double(), groups, want_grad)
    reference.row_reduce_grad(wide, case.phi, reduction, want, upstream.double())
    case.check_gradient(grad, want_grad)


def class_reduce(case: Case) -> None:
    (x, y), reduction = case.sides(), case.choice(list(Reduction))
    wide = in_float64(x, y)
    ends = sorted(case.randint(0, len(x.rows)) for _ in range(2))
    panel = case.choice([range(len(x.rows)), range(*ends)])
    problem = case.phi, reduction, panel
    table = case.run(cpu.class_reduce, x, y, *problem)
    upstream = case.randn(*table.values.shape)
    case.run(cpu.class_reduce_grad, x, y, *problem, table, upstream)
    if reduction == MAX:  # callers index by the winners, so even hostile rows must give real ones
        assert (np.arange(len(y.groups)) == y.groups.classes()[table.winners.numpy()].T).all()
    if case.is_hostile:
        return

    def expect(x_rows, y_rows, phi):
        sides = with_rows(x, y, x_rows, y_rows)
        return reference.class_reduce(*sides, phi, reduction, panel).values

    want = expect(wide[0].rows, wide[1].rows, case.phi)
    sizes = case.term_sizes(expect, want, x.rows, y.rows) + (reduction == LOGSUMEXP)
    case.check_value(table.values, want, sizes)
    if reduction == MAX:  # of tied rows any may win, so the gradient follows the kernel's choice
        pairs = all_pairs(case, *wide)[:, panel.start : panel.stop]
        case.check_value(pairs.gather(0, table.winners.long()), want, sizes)
    reference.class_reduce_grad(*wide, *problem, Table(want, table.winners), upstream.double())
    case.check_gradients((x, y), wide)


def all_pairs(case: Case, x: Batch, y: Batch) -> Tensor:
    """[m, n]"""
    return reference.pairwise(y.rows, None if x is y else x.rows, case.phi)


def has_ties(case: Case, x: Batch, y: Batch) -> bool:
    pairs, groups = all_pairs(case, x, y), y.groups
    if not pairs.numel():
        return False
    blocks = [block for block in pairs.split(groups.counts.tolist()) if len(block) > 1]
    gaps = (-block.topk(2, dim=0).values.diff(dim=0).max() for block in blocks)
    return any(gap < VALUE_TOLERANCE[case.dtype] for gap in gaps)


def scalar(value) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64)


def weighted_total(case: Case) -> None:
    (x, y), reduction = case.sides(), case.choice([SUM, MAX])
    wide = in_float64(x, y)
    by_class = [case.randn(len(side.groups)).double().numpy() for side in (x, x, y)]
    # A weight may be one number, and the closed sums have a shortcut where no pair crosses classes.
    given = [case.choice([weights, weights, 0.0, 0.7]) for weights in by_class]
    weights = PairWeights(*given, with_self=reduction == MAX or case.random() < 0.5)
    totals = [
        case.run(cpu.weighted_total, *sides, case.phi, reduction, weights)
        for sides in (with_rows(x, y, x.rows, y.rows), (x, y))
    ]
    if case.is_hostile:
        return

    def sum_of_sizes(x_rows, y_rows, phi):
        sides, sizes = with_rows(x, y, x_rows, y_rows), PairWeights(*map(abs, given))
        return scalar(reference.weighted_total(*sides, phi, reduction, sizes))

    want = scalar(reference.weighted_total(*wide, case.phi, reduction, weights))
    size = sum_of_sizes(wide[0].rows, wide[1].rows, case.phi)
    size = case.term_sizes(sum_of_sizes, size, x.rows, y.rows)
    for total in totals:
        case.check_value(scalar(total), want, size)
    if reduction == SUM or not has_ties(case, *wide):
        case.check_gradients((x, y), wide)


def contrast(case: Case) -> None:
    x, *others = sides = [case.side(unit_length=not case.is_hostile) for _ in range(3)]
    columns = case.choice([[x], others[:1], case.sample(sides, case.randint(1, 3))])
    mirrored, gain = columns[0] is not x and case.random() < 0.5, case.choice([0.5, 10.0, 60.0])
    wide = in_float64(x, *columns)
    upstream = case.randn(len(x.rows) + mirrored * len(columns[0].rows))
    found = [
        case.run(cpu.contrast, x, columns, gain, given, mirrored) for given in (None, upstream)
    ]
    if case.is_hostile:
        return
    want = reference.contrast(wide[0], wide[1:], gain, upstream.double(), mirrored)
    for terms in found:
        case.check_value(terms, want, want + gain)
    case.check_gradients((x, *columns), wide)


def check_logdets(case: Case, got: Tensor, want: Tensor, sizes: Tensor) -> None:
    assert torch.equal(got.isnan(), want.isnan()), "other blocks failed"
    sound = ~want.isnan()
    case.check_value(got[sound], want[sound], want.abs().maximum(sizes)[sound])


def ragged_logdet(case: Case) -> None:
    rows, groups = case.batch()
    grad, want_grad = case.choice([case.grads(rows), case.grads(rows), (None, None)])
    # A diagonal above the sum of a row's entries keeps a block of any phi well conditioned.
    pairs = reference.pairwise(rows.double(), None, case.phi)
    peak = pairs.abs().max().item() if len(rows) else 0.0
    jitter = (1 + 2 * peak * groups.largest) * case.choice([1, 1, 1, 1, -1])
    if case.is_hostile:
        jitter = case.choice([0.0, 1.0, 1e30, math.inf])
    of_covariance = case.phi.kind == Kind.DOT and case.random() < 0.5
    problem = case.phi, Factoring(jitter, case.gauss() * jitter, MIN_PIVOT, of_covariance)
    got = case.run(cpu.ragged_logdet, Batch(rows, groups, grad), *problem)
    if case.is_hostile:
        return
    want = reference.ragged_logdet(Batch(rows.double(), groups, want_grad), *problem)
    check_logdets(case, got, want, torch.from_numpy(groups.counts))
    if grad is not None and not want.isnan().any():
        case.check_gradient(grad, want_grad)


def cholesky_logdet(case: Case) -> None:
    size = case.size()
    count = case.randint(0, 2 if size > 100 else 40)
    noise = case.randn(count, size, size) / max(size, 1) ** 0.5
    # The last term is antisymmetric, and must be ignored.
    matrices = case.spoil(noise @ noise.mT + torch.eye(size) + (noise - noise.mT))
    if count and size and case.random() < 0.3:
        matrices[case.randrange(count)].diagonal()[case.randrange(size)] = -1
    inverses = case.choice([torch.empty_like(matrices)] * 2 + [None])
    got = case.run(cpu.cholesky_logdet, matrices, MIN_PIVOT, inverses)
    if case.is_hostile:
        return
    want_inverses = torch.empty_like(matrices, dtype=torch.float64)
    want = reference.cholesky_logdet(matrices.double(), MIN_PIVOT, want_inverses)
    check_logdets(case, got, want, torch.tensor(size))
    if inverses is not None:
        case.check_gradient(inverses[~want.isnan()], want_inverses[~want.isnan()])


def in_bfloat16(check):
    def half_check(case: Case) -> None:
        case.make_half()
        check(case)

    half_check.__name__ = f"{check.__name__}_in_bfloat16"
    return half_check


CHECKS = [
    group,
    gather,
    pairwise,
    selection,
    row_reduce,
    class_reduce,
    weighted_total,
    contrast,
    ragged_logdet,
    cholesky_logdet,
    *map(in_bfloat16, [class_reduce, weighted_total, contrast]),
]
each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)


def each_seed(share: float = 1):
    cases = int(os.environ.get("SIMKERNELS_FUZZ_CASES", 30))
    return pytest.mark.parametrize("seed", range(math.ceil(share * cases)))
