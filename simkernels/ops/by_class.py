"""The public ops that take labels. Classes come in ascending order of label.

A row labelled -100 belongs to no class, and its row of an [N, K] result is zero. Embeddings of
shape [B, views, d] count as the views stacked one after another.
"""

import numpy as np
from torch import Tensor

from simkernels import checks
from simkernels.backends.closed_forms import sum_by_class
from simkernels.backends.contract import Reduction
from simkernels.batch import Batch, Groups, Labels, upload
from simkernels.ops.dense import pairwise
from simkernels.ops.entry import on_batch
from simkernels.ops.logdet import check_positive_definite, class_logdets
from simkernels.ops.reductions import class_reduce, sum_over_panels
from simkernels.similarity import Kind, Phi, Similarity, check_similarity


def class_sums(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[N, K]: the sum of each row's similarities to each class."""
    phi = check_similarity("similarity", similarity).phi

    def compute(batch: Batch) -> Tensor:
        if phi.kind == Kind.DOT:
            return pairwise(phi, batch.rows, sum_by_class(batch.rows, batch.groups))
        sums = class_reduce(batch, phi, Reduction.SUM).T
        if similarity.shift:
            return sums + upload(similarity.shift * batch.groups.counts, sums)
        return sums

    return on_batch(compute, z, labels, similarity.unit_length, per_row=True)


def block_sums(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[K, K]: the sum of the similarities between the rows of each two classes."""
    check_similarity("similarity", similarity)
    return on_batch(lambda batch: sum_blocks(batch, similarity), z, labels, similarity.unit_length)


def class_max(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[N, K]: each row's largest similarity to each class."""
    phi = check_similarity("similarity", similarity).phi

    def compute(batch: Batch) -> Tensor:
        peaks = class_reduce(batch, phi, Reduction.MAX).T
        return peaks + similarity.shift if similarity.shift else peaks

    return on_batch(compute, z, labels, similarity.unit_length, per_row=True)


def class_logdet(z: Tensor, labels: Labels | None, similarity: Similarity, jitter: float) -> Tensor:
    """[K]: logdet(S_c + jitter I) for the similarities S_c within each class."""
    phi = check_positive_definite("similarity", similarity).phi
    jitter = checks.non_negative("jitter", jitter)
    return on_batch(
        lambda batch: class_logdets(batch, phi, jitter), z, labels, similarity.unit_length
    )


def sum_blocks(batch: Batch, similarity: Similarity) -> Tensor:
    """`block_sums` for a sorted batch."""
    phi, counts = similarity.phi, batch.groups.counts
    if phi.kind == Kind.DOT:
        return pairwise(phi, sum_by_class(batch.rows, batch.groups))
    sums = reduce_blocks(batch, phi, Reduction.SUM)
    if similarity.shift:
        return sums + upload(similarity.shift * np.outer(counts, counts), sums)
    return sums


def reduce_blocks(batch: Batch, phi: Phi, reduction: Reduction) -> Tensor:
    """[K, K]: entry (a, c) sums, over the rows of class a, their reduction over class c."""
    groups, size = batch.groups, batch.rows.shape[0]

    def summarise(table: Tensor, panel: range) -> Tensor:
        if len(panel) == size:
            return sum_by_class(table.T, groups)
        within = np.diff(groups.offsets.clip(panel.start, panel.stop))
        return sum_by_class(table.T, Groups.of_sizes(within))

    # With classes this small, the whole table is little larger than the result.
    return sum_over_panels(batch, phi, reduction, summarise, at_once=size <= 4 * len(groups))
