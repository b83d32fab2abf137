"""What a backend computes. Each backend is a module with these functions.

Nothing here checks arguments or joins the graph. Apart from the input of `gather`, tensors are
contiguous, and all float32 or all float64. Class sizes and weights are NumPy arrays on the host.
A gradient twin *adds* to each side's `grad`, so the terms of a loss share one buffer.

A `Batch` is a side: x has the rows i, and y the columns j. Two sides share classes by label, and
either may lack a class or be empty. A side whose `grad` is None gets no gradient and costs none.
Only where `x is y` does a row meet itself. Otherwise the two sides' `grad`s must not overlap.
Where all sides have `scales`, a gradient may have twice the error of rounding it to bfloat16.

Results stay accurate for rows that are close together but far from the mean. A row's distance to
itself is exactly 0, and a distance of 0 has no gradient. Non-finite rows may give any values, but
no error and no access out of bounds. No function holds an [n, n] or an [n, K] array of its own,
except the blocks that it factors, and a `Batch.kept` of a few times the size of the rows.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from simkernels.batch import Batch, Floats, Integers, Scalar
from simkernels.similarity import Phi


class Reduction(IntEnum):
    """csrc/problem.h has the same numbers."""

    SUM = 0
    MAX = 1
    LOGSUMEXP = 2


class PairWeights(NamedTuple):
    """The weight of y's class c for a row of x's class a.

    It is own[a] if the two have the same label, and otherwise row[a] * column[c]. Each is an array,
    or one number for all classes.
    """

    own: Floats | float
    row: Floats | float = 0.0
    column: Floats | float = 1.0
    with_self: bool = True  # whether a sum over a row's own class counts the row itself

    def arrays(self, x: Batch, y: Batch) -> tuple[Floats, Floats, Floats]:
        """own [Kx], row [Kx] and column [Ky]"""
        own, row, column = np.empty(len(x.groups)), np.empty(len(x.groups)), np.empty(len(y.groups))
        own[:], row[:], column[:] = self[:3]
        return own, row, column


class LogMean(NamedTuple):
    """weight * log(the mean RBF similarity between classes) + pull * (the mean class variance).

    The rows have unit length, and both means are weighted by powers of class sizes n. The first is
    over each row i and each row j of another class (SUM) or the nearest j of each other class
    (MAX), with weights n_i^row_power * n_j^column_power. With one class that term is 0. The second
    is over the classes' sample variances, with weights n^(1 + row_power). The whole is multiplied
    by min(1, sqrt(size_limit / the mean class size)).
    """

    reduction: Reduction
    decay: float
    weight: float
    row_power: float  # neither power is above 0, and for SUM they are equal
    column_power: float
    pull: float
    size_limit: float = float("inf")


class Volume(NamedTuple):
    """weight * logdet(I + gain * the weighted mean of u u^T over unit rows), plus `LogMean`'s pull.

    A row's weight is n^row_power.
    """

    gain: float
    weight: float
    row_power: float
    pull: float


class Contrast(NamedTuple):
    """SupCon's loss, on `gain` times the cosine."""

    gain: float


class Matching(NamedTuple):
    """InfoNCE on `gain` times the cosine. The rows are queries, their keys, and then negatives."""

    gain: float
    pairs: int
    mirrored: bool  # whether each key is also matched against the queries


#: A whole loss, for a backend that can take it with the labels on its device.
type Recipe = LogMean | Volume | Contrast | Matching


class WholeLoss(Protocol):
    def __call__(
        self,
        labels: Tensor | None,
        grad_dtype: torch.dtype,
        wants_grad: bool,
        z: Tensor,
        temperature: Tensor | None = None,
    ) -> tuple[Tensor, Callable[..., tuple[Tensor, ...]], Sequence[Tensor | None]]:
        """The value, pullback(upstream, *saved), and those saved tensors.

        `z` is [N, d] or [B, views, d] as the user gave it, and `labels` is `batch.device_labels`.
        A `Contrast` or a `Matching` may take a `temperature` on the same device, which divides its
        gain. The pullback then gives its gradient after that of `z`.
        """


class Factoring(NamedTuple):
    jitter: float
    weight: float  # of each block's gradient
    min_pivot: float  # a block fails if a pivot is not above this share of its diagonal entry
    of_covariance: bool = False  # whether `closed_forms.covariance_roots` stand in for the rows


class Gathered(NamedTuple):
    rows: Tensor  # [n, d]
    inverse_lengths: Tensor | None  # [n] if scaled to unit length; 0 for a zero row
    guard: Tensor | None  # a scalar: NaN if a row is not finite, else 1. None also means 1
    grad: Tensor | None  # [n, d] zeros, if asked for

    def scales(self, source: Tensor) -> Tensor | None:
        """`Batch.scales`, for a term whose gradient goes back to `source`."""
        if source.dtype != torch.bfloat16 or not source.is_cpu:
            return None
        lengths = self.inverse_lengths
        return self.rows.new_ones(len(self.rows)) if lengths is None else lengths


class Table(NamedTuple):
    values: Tensor  # [Ky, R]
    winners: Tensor | None  # [Ky, R] int32, for MAX: the row of y that gave the value


class Bands(NamedTuple):
    """Row i has the bands of phi from starts[i] to starts[i + 1], and at least one."""

    starts: Integers
    levels: Integers  # the row of the sums that each adds to
    low: Floats
    high: Floats


class PairList(Protocol):
    """The pairs of rows x and y whose phi is above the finite `low` of x's row's last band."""

    @property
    def is_whole(self) -> bool:
        """Whether they have all fitted. If not, only `survey` is of use."""

    def survey(self, rows: range, bands: Bands, sums: Floats) -> None:
        """Lists the next rows of x, and adds each band's `excess_sums` to its level of [L, M] sums.

        If x is y, each pair is visited once, and the sums are whole only after the last rows.
        """

    def excess_sums(self, rows: Integers, low: Floats, high: Floats) -> Floats:
        """The backend's, for bounds within these rows' last bands."""


class Backend(Protocol):
    __name__: str

    def takes(self, tensor: Tensor) -> bool:
        """Whether it can run on this tensor's device."""

    def gather(
        self, z: Tensor, order: Integers | None, unit_length: bool, with_grad: bool = False
    ) -> Gathered:
        """z[order], widened from half precision to float32. For None it may be z itself.

        `with_grad` asks for the zeros that its terms will add to, which costs least here.
        """

    def scatter(
        self, grad: Tensor, scale: Tensor, gathered: Gathered, order: Integers | None, size: int
    ) -> Tensor:
        """The gradient twin of `gather` for the upstream `scale * grad`: a new [size, d]."""

    def whole_loss(self, z: Tensor, recipe: Recipe) -> WholeLoss | None:
        """A way to take this loss of these rows with no wait for the device, if it has one."""

    def pairwise(self, x: Tensor, y: Tensor | None, phi: Phi) -> Tensor:
        """phi(x_i, y_j), [R, M]. None stands for x itself."""

    def pairwise_grad(
        self, x: Tensor, y: Tensor | None, phi: Phi, values: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """New gradients for x and y, given the `values` that `pairwise` returned."""

    def row_reduce(self, batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
        """[2, n]: each row's SUM or LOGSUMEXP over the rest of its class, and over other classes.

        An empty LOGSUMEXP is -inf.
        """

    def row_reduce_grad(
        self, batch: Batch, phi: Phi, reduction: Reduction, values: Tensor, upstream: Tensor
    ) -> None: ...

    def class_reduce(
        self, x: Batch, y: Batch, phi: Phi, reduction: Reduction, panel: range
    ) -> Table:
        """The reduction over each class of y, for each of the panel's rows of x."""

    def class_reduce_grad(
        self,
        x: Batch,
        y: Batch,
        phi: Phi,
        reduction: Reduction,
        panel: range,
        table: Table,
        upstream: Tensor,
    ) -> None: ...

    def weighted_total(
        self, x: Batch, y: Batch, phi: Phi, reduction: Reduction, weights: PairWeights
    ) -> Scalar:
        """The weighted sum of the whole SUM or MAX table, with its gradient in the same pass.

        A SUM takes time linear in the rows where `phi.has_closed_sums`.
        """

    def contrast(
        self,
        x: Batch,
        columns: Sequence[Batch],
        gain: float,
        weights: Tensor | None,
        mirrored: bool = False,
    ) -> Tensor:
        """[n]: each row's logsumexp of gain * x_i.y_j over all columns, less the mean of that logit
        over the columns with its label. It is never negative, and 0 for a row with no such column.

        The rows have a length of at most 1. `columns` may hold x itself, and a row is then not its
        own column. With `mirrored`, the m rows of columns[0], which is not x, also get terms
        against x alone, so there are n + m. With `weights`, one for each term, the gradient of the
        weighted sum is added in the same pass. A term's two parts nearly cancel there, and keep
        their digits only if they meet pair by pair.
        """

    def pairwise_streamed(self, x: Tensor, y: Tensor, phi: Phi) -> Tensor:
        """`pairwise` for a few rows x and any number of y, rounded as in `excess_sums`."""

    def excess_sums(
        self, x: Tensor, y: Tensor, phi: Phi, low: Floats, high: Floats, mirrored: bool = False
    ) -> Floats:
        """[M]: the sum over i of clamp(phi(x_i, y_j), low_i, high_i) - low_i, added in float64.

        A `low` of -inf is not subtracted. With `mirrored`, y's bounds follow x's, and the sums of
        x's rows over y come first.
        """

    def pair_list(self, x: Tensor, y: Tensor, phi: Phi, capacity: int) -> PairList | None:
        """An empty list with room for at least so many pairs, if this backend keeps lists."""

    def ragged_logdet(self, batch: Batch, phi: Phi, how: Factoring) -> Tensor:
        """logdet(phi(C, C) + jitter I) for each class, [K], and NaN for one that fails.

        Under DOT, a class with more rows than columns has the d x d block of its columns instead.
        If none fails, each adds its weighted gradient to `batch.grad`.
        """

    def cholesky_logdet(
        self, matrices: Tensor, min_pivot: float, inverses: Tensor | None
    ) -> Tensor:
        """The same for (A + A^T) / 2 of each matrix of [B, n, n]. Fills `inverses` if given."""
