"""Differentiable building blocks. This layer joins the backends to autograd."""

from simkernels.ops.by_class import block_sums, class_logdet, class_max, class_sums
from simkernels.ops.dense import cholesky_logdet, pairwise_distances, pairwise_similarity

__all__ = [
    "block_sums",
    "cholesky_logdet",
    "class_logdet",
    "class_max",
    "class_sums",
    "pairwise_distances",
    "pairwise_similarity",
]
