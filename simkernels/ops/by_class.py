"""The public ops that take labels. Classes come in ascending order of label.

A row labelled -100 belongs to no class, and its row of an [N, K] result is zero. Embeddings of
shape [B, views, d] count as the views stacked one after another.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.backends.closed_forms import sum_by_class
from simkernels.backends.contract import Reduction
from simkernels.backends.panels import panels, piece_entries
from simkernels.batch import Batch, Groups, Labels, upload
from simkernels.ops.autograd import Forward, chain, differentiable
from simkernels.ops.dense import pairwise_step
from simkernels.ops.entry import in_one_node
from simkernels.ops.logdet import check_positive_definite, logdet_step
from simkernels.ops.reductions import class_table, panel_sums
from simkernels.similarity import Kind, Phi, Similarity, check_similarity


def class_sums(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[N, K]: the sum of each row's similarities to each class."""
    phi, shift = check_similarity("similarity", similarity).phi, similarity.shift

    def step(groups: Groups) -> Forward:
        if phi.kind == Kind.DOT:
            sums: Forward = partial(_dots_with_class_sums, groups, phi)
        else:
            sums = partial(class_table, groups, phi, Reduction.SUM)
        return _plus(sums, shift * groups.counts[:, None]) if shift else sums

    return in_one_node(step, z, labels, similarity.unit_length, per_row=True)


def block_sums(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[K, K]: the sum of the similarities between the rows of each two classes."""
    check_similarity("similarity", similarity)
    return in_one_node(partial(block_sums_step, similarity), z, labels, similarity.unit_length)


def class_max(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[N, K]: each row's largest similarity to each class."""
    phi, shift = check_similarity("similarity", similarity).phi, similarity.shift

    def step(groups: Groups) -> Forward:
        peaks = partial(class_table, groups, phi, Reduction.MAX)
        return _plus(peaks, np.array([shift])) if shift else peaks

    return in_one_node(step, z, labels, similarity.unit_length, per_row=True)


def class_logdet(z: Tensor, labels: Labels | None, similarity: Similarity, jitter: float) -> Tensor:
    """[K]: logdet(S_c + jitter I) for the similarities S_c within each class."""
    phi = check_positive_definite("similarity", similarity).phi
    step = partial(logdet_step, phi=phi, jitter=checks.non_negative("jitter", jitter))
    return in_one_node(step, z, labels, similarity.unit_length)


def block_sums_step(similarity: Similarity, groups: Groups) -> Forward:
    phi, shift = similarity.phi, similarity.shift
    if phi.kind == Kind.DOT:
        sums = chain(partial(_sum_rows, groups), pairwise_step(phi))
    else:
        sums = partial(_blocks, groups, phi, Reduction.SUM)
    return _plus(sums, shift * np.outer(groups.counts, groups.counts)) if shift else sums


def reduce_blocks(batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
    """[K, K]: entry (a, c) sums, over the rows of class a, their reduction over class c."""
    return differentiable(partial(_blocks, batch.groups, phi, reduction), batch.rows)


def _blocks(groups: Groups, phi: Phi, reduction: Reduction, wants_grad: bool, rows: Tensor) -> Any:
    size = rows.shape[0]
    # With classes of a few rows, the whole table is little larger than the result.
    if size <= 4 * len(groups) or size * len(groups) <= piece_entries(rows):
        table, pullback, saved = class_table(groups, phi, reduction, wants_grad, rows)
        transposed = backend_for(rows).transposed
        blocks, spread, _ = _sum_rows(groups, wants_grad, transposed(table))
        return (
            blocks,
            lambda upstream, *saved: pullback(transposed(*spread(upstream)), *saved),
            saved,
        )

    def summarise(table: Tensor, panel: range) -> Tensor:
        within = np.diff(groups.offsets.clip(panel.start, panel.stop))
        return sum_by_class(table.T.contiguous(), Groups.of_sizes(within))

    pieces = list(panels(range(size), len(groups), rows))
    return panel_sums(groups, phi, reduction, summarise, pieces, wants_grad, rows)


def _sum_rows(groups: Groups, wants_grad: bool, rows: Tensor) -> Any:
    def pullback(upstream: Tensor) -> tuple[Tensor]:
        return (upstream.index_select(0, upload(groups.classes(), upstream)),)

    return sum_by_class(rows, groups), pullback, ()


def _dots_with_class_sums(groups: Groups, phi: Phi, wants_grad: bool, rows: Tensor) -> Any:
    sums, spread, _ = _sum_rows(groups, wants_grad, rows)
    dots, to_both, saved = pairwise_step(phi)(wants_grad, sums, rows)

    def pullback(upstream: Tensor, *saved: Tensor | None) -> tuple[Tensor]:
        sums_grad, grad = to_both(upstream, *saved)
        assert grad is not None
        return (grad.add_(*spread(sums_grad)),)

    return dots, pullback, saved


def _plus(step: Forward, shifts: NDArray[Any]) -> Forward:
    def forward(wants_grad: bool, rows: Tensor) -> Any:
        result, pullback, saved = step(wants_grad, rows)
        return result + upload(shifts, result), pullback, saved

    return forward
