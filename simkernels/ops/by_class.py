"""The public ops that take labels. Classes come in ascending order of label.

A row labelled -100 belongs to no class, and its row of an [N, K] result is zero. Embeddings of
shape [B, views, d] count as the views stacked one after another.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from simkernels import checks
from simkernels.backends.closed_forms import sum_by_class
from simkernels.backends.contract import Reduction
from simkernels.batch import Batch, Labels, upload
from simkernels.ops.dense import pairwise
from simkernels.ops.entry import on_batch
from simkernels.ops.logdet import check_positive_definite, class_logdets
from simkernels.ops.matches import best_matches
from simkernels.ops.reductions import class_table, reduce_blocks
from simkernels.ops.too_large import matrix_by_class
from simkernels.similarity import Kind, Similarity, check_similarity


def class_sums(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[N, K]: the sum of each row's similarities to each class."""
    return _matrix("class_sums", _sums, z, labels, similarity, by_row=True)


def block_sums(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[K, K]: the sum of the similarities between the rows of each two classes."""
    return _matrix("block_sums", summed_blocks, z, labels, similarity, by_row=False)


def class_max(z: Tensor, labels: Labels | None, similarity: Similarity) -> Tensor:
    """[N, K]: each row's largest similarity to each class."""
    return _matrix("class_max", _maxima, z, labels, similarity, by_row=True)


def class_logdet(z: Tensor, labels: Labels | None, similarity: Similarity, jitter: float) -> Tensor:
    """[K]: logdet(S_c + jitter I) for the similarities S_c within each class."""
    phi = check_positive_definite("similarity", similarity).phi
    compute = partial(class_logdets, phi=phi, jitter=checks.non_negative("jitter", jitter))
    return on_batch(("class_logdet", None), compute, z, labels, similarity.unit_length)


def summed_blocks(similarity: Similarity, batch: Batch) -> Tensor:
    phi, shift, counts = similarity.phi, similarity.shift, batch.groups.counts
    if phi.kind == Kind.DOT:
        sums = pairwise(phi, sum_by_class(batch.rows, batch.groups))
    else:
        sums = reduce_blocks(batch, phi, Reduction.SUM)
    return sums + upload(shift * np.outer(counts, counts), sums) if shift else sums


def _sums(similarity: Similarity, batch: Batch) -> Tensor:
    phi, shift = similarity.phi, similarity.shift
    if phi.kind == Kind.DOT:
        sums = pairwise(phi, batch.rows, sum_by_class(batch.rows, batch.groups))
    else:
        sums = class_table(batch, phi, Reduction.SUM).T
    return sums + upload(shift * batch.groups.counts, sums) if shift else sums


def _maxima(similarity: Similarity, batch: Batch) -> Tensor:
    m = best_matches(batch, similarity)
    values = m.values(class_table(m.batch, m.phi, m.reduction), range(len(batch.rows))).T
    return values + m.shift if m.shift else values


def _matrix(
    name: str,
    compute: Callable[[Similarity, Batch], Tensor],
    z: Tensor,
    labels: Labels | None,
    similarity: Similarity,
    by_row: bool,
) -> Tensor:
    unit_length = check_similarity("similarity", similarity).unit_length
    run = partial(on_batch, (name, None), partial(compute, similarity), z, labels, unit_length)
    return matrix_by_class(partial(run, by_row), z, labels, by_row)
