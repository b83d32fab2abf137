"""Scaled views, and the batches that the network gets from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from simkernels.ciml import missing
from simkernels.files.arrays import Array, Matrix


@dataclass(frozen=True)
class Samples:
    """They stay on the host, and batches go to the device."""

    views: list[Matrix]  # [N, d_i] float32
    present: Array  # [V, N]

    def __len__(self) -> int:
        return int(self.present.shape[1])

    def __getitem__(self, rows: Array | slice) -> Samples:
        return Samples([view[rows] for view in self.views], self.present[:, rows])

    @cached_property
    def _sources(self) -> list[Array]:
        return [missing.stand_ins(has).numpy() for has in torch.from_numpy(self.present)]

    def batch(self, rows: Array) -> Samples:
        """Those rows, with stand-ins for the views that they lack."""
        pairs = zip(self.views, self._sources, strict=True)
        return Samples([view[sources[rows]] for view, sources in pairs], self.present[:, rows])

    def without(self, unwanted: Array) -> Samples:
        """Those views count as missing, [V, N] or [V, 1], except in a row that has no other."""
        rest = self.present & ~unwanted
        return Samples(self.views, np.where(rest.any(axis=0), rest, self.present))

    def mixed(self, targets: Array, shares: Array) -> tuple[Samples, Array]:
        """Each row and its targets [B, K], moved by its share towards the row before it.

        This is "mixup: Beyond Empirical Risk Minimization". Only views that both rows have move.
        """
        before = np.arange(len(self)) - 1
        by_view = shares * (self.present & self.present[:, before])
        overall = by_view.sum(axis=0) / self.present.sum(axis=0)
        views = [_towards(view, before, own) for view, own in zip(self.views, by_view, strict=True)]
        return Samples(views, self.present), _towards(targets, before, overall)

    def tensors(self, device: torch.device, dtype: torch.dtype) -> tuple[list[Tensor], Tensor]:
        views = [_tensor(view).to(device, dtype) for view in self.views]
        return views, torch.from_numpy(self.present).to(device)


def joined(views: Sequence[Matrix]) -> Matrix:
    """Side by side, and sparse if any of them is."""
    if any(map(sparse.issparse, views)):
        return sparse.hstack([sparse.csr_array(view) for view in views], format="csr")
    return np.hstack(views)


def unit_views(samples: Samples) -> list[Matrix]:
    """The views with rows of about unit length, or of zeros where they are missing."""
    lengths = [1 if sparse.issparse(view) else view.shape[1] ** 0.5 for view in samples.views]
    triples = zip(samples.views, samples.present, lengths, strict=True)
    return [_scaled_rows(view, has / length) for view, has, length in triples]


def _towards(rows: Matrix, others: Array, shares: Array) -> Matrix:
    return _scaled_rows(rows, 1 - shares) + _scaled_rows(rows[others], shares)


def _scaled_rows(rows: Matrix, factors: Array) -> Matrix:
    factors = factors.astype(rows.dtype)
    if not sparse.issparse(rows):
        return rows * factors[:, None]
    values = rows.data * factors.repeat(np.diff(rows.indptr))
    return sparse.csr_array((values, rows.indices, rows.indptr), rows.shape)


def _tensor(view: Matrix) -> Tensor:
    if not sparse.issparse(view):
        return torch.from_numpy(view)
    entries = view.sorted_indices().tocoo()
    places = torch.from_numpy(np.array([entries.row, entries.col], np.int64))
    return torch.sparse_coo_tensor(
        places,
        torch.from_numpy(entries.data),
        view.shape,
        is_coalesced=True,
        check_invariants=False,
    )
