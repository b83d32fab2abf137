"""Each row's logsumexp over its columns, less its mean logit with those of its label."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from simkernels.backends.triton.gradient import add_gradient, heavy
from simkernels.backends.triton.launch import Kernel, int32, upload_together
from simkernels.backends.triton.phi import add_exponentials, make_phi, phi_value, share_of
from simkernels.backends.triton.tile import own_columns, own_rows, raw_tile
from simkernels.backends.triton.walk import Pairs, shared_classes
from simkernels.batch import Batch
from simkernels.similarity import Kind, Phi


@Kernel
def _contrast(
    sides: tl.tuple,
    width: tl.int32,
    stride: tl.int32,
    square: tl.int32,
    kind: tl.int32,
    gain: tl.float64,
    decay: tl.float64,
    row_begin: tl.int32,
    row_end: tl.int32,
    column_begin: tl.int32,
    column_end: tl.int32,
    splits: tl.int32,
    classes: tl.tuple,  # of the rows and of the columns
    out: tl.tensor,  # [splits, 2, n]: the logsumexp, and the sum over the row's class
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    pairs, phi = (sides, width, stride, square), make_phi(kind, gain, decay, dtype)
    i, real = own_rows(row_begin, row_end, splits, ROWS)
    begin, end = own_columns(column_begin, column_end, splits, COLUMNS)
    own, itself = tl.load(classes[0] + i), tl.where(square != 0, i, -1)
    peak = tl.full([ROWS], float("-inf"), dtype)
    total, positives = tl.full([ROWS], 0, dtype), tl.full([ROWS], 0, dtype)
    for start in tl.range(begin, end, COLUMNS, disable_licm=True):
        places = start + tl.arange(0, COLUMNS)
        j = tl.minimum(places, end - 1)
        logits = phi_value(phi, raw_tile(pairs, phi, i, j, DEPTH, PRECISION)[0])
        counted = (places < end)[None, :] & (itself[:, None] != j[None, :])
        same = own[:, None] == tl.load(classes[1] + j)[None, :]
        positives += tl.sum(tl.where(counted & same, logits, 0.0), 1)
        peak, total = add_exponentials(peak, total, tl.where(counted, logits, float("-inf")))
    out += (tl.program_id(0) % splits).to(tl.int64) * 2 * row_end + i
    tl.store(out, peak + tl.log(total), real)
    tl.store(out + row_end, positives, real)


@heavy
@triton.jit
def _weigh_contrast(
    layout: tl.tuple, terms: tl.tuple, i: tl.tensor, j: tl.tensor, values: tl.tensor
) -> tl.tensor:
    row_classes, row_logs, row_weights, row_pulls, classes, logs, weights, pulls, square = terms
    i, j = i[:, None], j[None, :]
    spread = tl.load(row_weights + i) * share_of(tl.load(row_logs + i), values)
    spread += tl.load(weights + j) * share_of(tl.load(logs + j), values)
    same = tl.load(row_classes + i) == tl.load(classes + j)
    spread -= tl.where(same, tl.load(row_pulls + i) + tl.load(pulls + j), 0.0)
    return tl.where(tl.where(tl.load(square) != 0, i, -1) == j, 0.0, spread)


class _Anchors(NamedTuple):
    """What the rows of one side bring to the weights of their pairs, [n] each."""

    classes: Tensor
    logsumexps: Tensor
    weights: Tensor  # of a row's softmax
    pulls: Tensor  # of each column in its class


def contrast(
    x: Batch, columns: Sequence[Batch], gain: float, weights: Tensor | None, mirrored: bool = False
) -> Tensor:
    sides, phi = [x, *columns], Phi(Kind.DOT, gain)
    ids = shared_classes(*(side.groups for side in sides))
    sizes = np.bincount(np.concatenate(ids[1:]), minlength=ids[0].max(initial=0) + 1)
    partners = [sizes[ids[0]] - any(y is x for y in columns)]
    if mirrored:
        partners.append(np.bincount(ids[0], minlength=ids[1].max(initial=0) + 1)[ids[1]])
    counts = np.concatenate(partners)
    shares = (counts > 0) / np.maximum(counts, 1)
    no, yes, shares_there, *classes = upload_together(x.rows, int32(0), int32(1), shares, *ids)

    walks = [Pairs.of(x.rows, None if y is x else y.rows, phi) for y in columns]
    found = [_reduce(walks, classes[0], classes[1:])]
    if mirrored:
        found.append(_reduce([walks[0].flipped()], classes[1], classes[:1]))
    logsumexps, positives = torch.cat(found, 1)
    is_anchor = shares_there > 0
    terms = torch.where(is_anchor, logsumexps - shares_there * positives, 0).clamp_min_(0)
    if weights is None:
        return terms

    # A row with no column has a logsumexp of -inf, which must not meet its weight of 0.
    parts = logsumexps.where(is_anchor, 0), weights * is_anchor, weights * shares_there
    count = x.rows.shape[0]
    ours = _Anchors(classes[0], *(part[:count] for part in parts))
    for index, (y, pairs) in enumerate(zip(columns, walks, strict=True)):
        if y is x:
            theirs = ours
        elif mirrored and index == 0:
            theirs = _Anchors(classes[1], *(part[count:] for part in parts))
        else:
            theirs = _Anchors(classes[1 + index], *[y.rows.new_zeros(y.rows.shape[0])] * 3)
        if x.grad is not None:
            both = (*ours, *theirs, yes if y is x else no)
            add_gradient(pairs, pairs.walk(), _weigh_contrast, None, both, x.grad)
        if y is not x and y.grad is not None:
            pairs = pairs.flipped()
            add_gradient(pairs, pairs.walk(), _weigh_contrast, None, (*theirs, *ours, no), y.grad)
    return terms


def _reduce(sides: list[Pairs], row_classes: Tensor, classes: Sequence[Tensor]) -> Tensor:
    """[2, n]: each row's logsumexp over the columns of all `sides`, and its sum over its class."""
    rows, parts = sides[0].x.rows, []
    for pairs, column_classes in zip(sides, classes, strict=True):
        walk = pairs.walk()
        parts.append(rows.new_empty(walk.splits if walk.programs else 0, 2, rows.shape[0]))
        pairs.run(_contrast, walk, classes=(row_classes, column_classes), out=parts[-1])
    logsumexps, positives = torch.cat(parts).unbind(1)
    return torch.stack([logsumexps.logsumexp(0), positives.sum(0)])
