"""The log-determinant of a set's similarities."""

from typing import ClassVar

import numpy as np
from torch import Tensor

from simkernels import checks
from simkernels.batch import Batch, Integers, Scalar, upload
from simkernels.functions.by_unions import UnionFunction
from simkernels.ops.class_pairs import PairFunction
from simkernels.ops.dense import pairwise
from simkernels.ops.logdet import (
    Namer,
    check_positive_definite,
    class_logdets,
    logdet_total,
    singular,
    stack_logdets,
)
from simkernels.ops.unions import (
    blocks_of_matrix,
    column_products,
    union_namer,
    unions_are_flat,
    unions_are_tall,
)
from simkernels.similarity import Kind, Similarity


class LogDet(UnionFunction):
    """f(A) = logdet(S_A + jitter * I), for the similarities S_A among the rows of A."""

    settings: ClassVar = {"similarity": check_positive_definite, "jitter": checks.non_negative}
    loss_name = "LogDetLoss"

    def __init__(self, similarity: Similarity, jitter: float = 1e-3) -> None:
        self.similarity = similarity
        self.jitter = jitter

    def per_class(self, batch: Batch, name: Namer | None = None) -> Tensor:
        return class_logdets(batch, self.similarity.phi, self.jitter, name)

    def class_total(self, batch: Batch, weight: float, name: Namer | None = None) -> Scalar:
        return logdet_total(batch, self.similarity.phi, self.jitter, weight, name)

    def has_shortcut(self, batch: Batch) -> bool:
        return unions_are_flat(batch) or self._adds_products(batch)

    def _adds_products(self, batch: Batch) -> bool:
        return self.similarity.phi.kind == Kind.DOT and self.jitter > 0 and unions_are_tall(batch)

    def shortcut(self, batch: Batch) -> tuple[Tensor, PairFunction]:
        groups, width = batch.groups, batch.rows.shape[1]
        if not self._adds_products(batch):
            return blocks_of_matrix(groups, pairwise(self.similarity.phi, batch.rows), self.jitter)

        def values(products: Tensor, a: Integers, b: Integers) -> Tensor:
            """A union's Z^T Z is the sum of its classes'."""
            matrices = products.index_select(0, upload(a, products))
            matrices += products.index_select(0, upload(b, products))
            name = union_namer(groups, a, b)
            logdets = stack_logdets(matrices, lambda pair: singular(name(pair), self.jitter))
            sizes = groups.counts[a] + groups.counts[b]
            return logdets + upload((sizes - width) * np.log(self.jitter), logdets)

        products = column_products(batch.rows, groups, self.jitter / 2)
        return self.per_class(batch), PairFunction(
            values, products, np.full(len(groups), width * width // 2 + 1)
        )
