"""The public ops that take labels. Classes come in ascending order of label.

A row labelled -100 belongs to no class, and its row of an [N, K] result is zero. Embeddings of
shape [B, views, d] count as the views stacked one after another.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from simkernels import checks
from simkernels.backends.contract import Reduction
from simkernels.batch import Batch, Groups, Labels, upload
from simkernels.ops.autograd import Forward, chain
from simkernels.ops.blocks import blocks_step, sum_rows_step
from simkernels.ops.dense import pairwise_step
from simkernels.ops.entry import in_one_node
from simkernels.ops.logdet import check_positive_definite, logdet_step
from simkernels.ops.matches import best_matches
from simkernels.ops.reductions import class_table
from simkernels.ops.too_large import matrix_by_class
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

    return _matrix("class_sums", step, z, labels, similarity, per_row=True)


def block_sums(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[K, K]: the sum of the similarities between the rows of each two classes."""
    check_similarity("similarity", similarity)
    return _matrix("block_sums", partial(block_sums_step, similarity), z, labels, similarity)


def class_max(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[N, K]: each row's largest similarity to each class."""
    check_similarity("similarity", similarity)

    def peaks(groups: Groups, wants_grad: bool, rows: Tensor) -> Any:
        matches = best_matches(Batch(rows, groups), similarity)
        values, pullback, saved = matches.step(wants_grad)
        return values + matches.shift if matches.shift else values, pullback, saved

    return _matrix(
        "class_max", lambda groups: partial(peaks, groups), z, labels, similarity, per_row=True
    )


def class_logdet(z: Tensor, labels: Labels | None, similarity: Similarity, jitter: float) -> Tensor:
    """[K]: logdet(S_c + jitter I) for the similarities S_c within each class."""
    phi = check_positive_definite("similarity", similarity).phi
    step = partial(logdet_step, phi=phi, jitter=checks.non_negative("jitter", jitter))
    return in_one_node("class_logdet", step, z, labels, similarity.unit_length)


def _matrix(
    name: str,
    step: Callable[[Groups], Forward],
    z: Tensor,
    labels: Labels | None,
    similarity: Similarity,
    per_row: bool = False,
) -> Tensor:
    def compute() -> Tensor:
        return in_one_node(name, step, z, labels, similarity.unit_length, per_row=per_row)

    return matrix_by_class(compute, z, labels, per_row)


def block_sums_step(similarity: Similarity, groups: Groups) -> Forward:
    phi, shift = similarity.phi, similarity.shift
    if phi.kind == Kind.DOT:
        sums = chain(partial(sum_rows_step, groups), pairwise_step(phi))
    else:
        sums = partial(blocks_step, groups, phi, Reduction.SUM)
    return _plus(sums, shift * np.outer(groups.counts, groups.counts)) if shift else sums


def _dots_with_class_sums(groups: Groups, phi: Phi, wants_grad: bool, rows: Tensor) -> Any:
    sums, spread, _ = sum_rows_step(groups, wants_grad, rows)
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
