"""The contract's `ragged_logdet`, for backends that leave the d x d blocks to torch's products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simkernels.backends.closed_forms import covariance_roots, inner_graph
from simkernels.backends.contract import Factoring
from simkernels.backends.panels import padded_rows, size_buckets
from simkernels.backends.precision import for_full_products
from simkernels.batch import Batch, Groups, Integers, upload
from simkernels.similarity import Kind, Phi


class SmallerSide(NamedTuple):
    by_rows: Callable[[Batch, Phi, Factoring], Tensor]  # takes every block as phi(C, C)
    cholesky_logdet: Callable[[Tensor, float, Tensor | None], Tensor]

    def ragged_logdet(self, batch: Batch, phi: Phi, how: Factoring) -> Tensor:
        if not how.of_covariance:
            return self._of_rows(batch, phi, how)
        leaf = batch.rows.detach().requires_grad_(batch.grad is not None)
        with inner_graph():
            roots = covariance_roots(leaf, batch.groups)
        grad = None if batch.grad is None else torch.zeros_like(batch.grad)
        logdets = self._of_rows(Batch(roots.detach(), batch.groups, grad), phi, how)
        if batch.grad is not None:
            batch.grad += torch.autograd.grad(roots, leaf, grad)[0]
        return logdets

    def _of_rows(self, batch: Batch, phi: Phi, how: Factoring) -> Tensor:
        rows, groups, grad = batch.rows, batch.groups, batch.grad
        width = rows.shape[1]
        if phi.kind != Kind.DOT or groups.largest <= width:
            return self.by_rows(batch, phi, how)
        if len(groups) == 1:
            return self._by_columns(rows[None], grad, phi.gain, how)
        logdets = rows.new_empty(len(groups))

        def solve(classes: Integers, index: Tensor, part: Tensor) -> None:
            part_grad = None if grad is None else grad.new_zeros(len(index), width)
            logdets[upload(classes, rows)] = (
                self.by_rows(
                    Batch(part, Groups.of_sizes(groups.counts[classes]), part_grad), phi, how
                )
                if part.dim() == 2
                else self._by_columns(part, part_grad, phi.gain, how)
            )
            if grad is not None and part_grad is not None:
                grad.index_add_(0, index, part_grad)

        is_tall = groups.counts > width
        if len(short_classes := np.flatnonzero(~is_tall)):
            index = upload(groups.members(short_classes), rows)
            solve(short_classes, index, rows.index_select(0, index))
        for bucket, members in size_buckets(groups, np.flatnonzero(is_tall)):
            # Zero rows change nothing in Z^T Z, and get no gradient.
            solve(bucket, *padded_rows(rows, members))
        return logdets

    def _by_columns(
        self,
        padded: Tensor,  # [B, longest, d]
        grad: Tensor | None,  # [B * longest, d]
        gain: float,
        how: Factoring,
    ) -> Tensor:
        by_column = None if grad is None else grad.view_as(padded).mT
        return stacked_grams(self.cholesky_logdet, padded.mT, by_column, gain, how)


def stacked_grams(
    cholesky_logdet: Callable[[Tensor, float, Tensor | None], Tensor],
    stack: Tensor,
    grad: Tensor | None,
    gain: float,
    how: Factoring,
) -> Tensor:
    """logdet(gain X X^T + jitter I) for each X of the stack. `grad` has the stack's shape."""
    wide = for_full_products(stack)  # inverting a block magnifies its errors
    grams = (wide @ wide.mT).to(stack.dtype)
    if gain != 1:
        grams *= gain
    grams.diagonal(dim1=1, dim2=2).add_(how.jitter)
    inverses = None if grad is None else torch.empty_like(grams)
    logdets = cholesky_logdet(grams, how.min_pivot, inverses)
    if grad is not None and inverses is not None:
        if wide is stack:
            grad.baddbmm_(inverses, stack, alpha=2 * gain * how.weight)
        else:
            grad.add_(inverses.to(wide) @ wide, alpha=2 * gain * how.weight)
    return logdets
