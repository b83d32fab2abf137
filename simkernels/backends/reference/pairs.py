"""phi for every pair of two sets of rows, and its gradient."""

import torch
from torch import Tensor

from simkernels.backends.panels import GPU_ENTRIES, panels
from simkernels.similarity import Kind, Phi

# The matrix-product form of a squared distance keeps enough digits down to this share of the
# two rows' squared lengths.
_CLOSE = 1 / 32
_DIRECT = "donot_use_mm_for_euclid_dist"


def phi_values(x: Tensor, y: Tensor, phi: Phi, identical: Tensor | None = None) -> Tensor:
    """Differentiable [..., R, M]. `identical` marks pairs whose distance is known to be 0."""
    if phi.kind == Kind.DOT:
        return phi.gain * (x @ y.mT)
    squared = _squared_distances(x, y, identical)
    if phi.kind == Kind.RBF:
        return phi.gain * torch.exp(-phi.decay * squared)
    if phi.kind == Kind.DISTANCE:
        zero = squared == 0
        return phi.gain * squared.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)
    return phi.gain * squared


def _squared_distances(x: Tensor, y: Tensor, identical: Tensor | None) -> Tensor:
    centre = (y.detach() / y.shape[-2]).sum(-2, keepdim=True)  # a mean of no rows would be NaN
    near_x, near_y = x - centre, y - centre
    lengths = near_x.square().sum(-1)[..., :, None] + near_y.square().sum(-1)[..., None, :]
    squared = lengths - 2 * (near_x @ near_y.mT)
    trusted = squared >= _CLOSE * lengths
    if not (trusted if identical is None else trusted | identical).all():
        # On a GPU, the gradient of cdist holds every pair's difference.
        parts = [x] if x.is_cpu else x.split(max(1, 4 * GPU_ENTRIES // y.numel()), -2)
        distances = [torch.cdist(part, y, compute_mode=_DIRECT) for part in parts]
        squared = torch.cat(distances, -2).square()
    return squared if identical is None else squared.masked_fill(identical, 0)


def is_self(panel: range, rows: Tensor) -> Tensor:
    """[R, n]: where a row of the panel meets itself."""
    index = torch.arange(len(rows), device=rows.device)
    return index[panel.start : panel.stop, None] == index


def panel_values(x: Tensor, y: Tensor | None, phi: Phi, panel: range) -> Tensor:
    """[R, M]: the panel's rows of x against all of y, or of x itself."""
    here = x[panel.start : panel.stop]
    return phi_values(here, x, phi, is_self(panel, x)) if y is None else phi_values(here, y, phi)


def pairwise(x: Tensor, y: Tensor | None, phi: Phi) -> Tensor:
    values = x.new_empty(len(x), len(x if y is None else y))
    for panel in panels(range(len(x)), values.shape[1], x):
        values[panel.start : panel.stop] = panel_values(x, y, phi, panel)
    return values


def pairwise_grad(
    x: Tensor, y: Tensor | None, phi: Phi, values: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor | None]:
    x = x.detach().requires_grad_()
    x.grad = torch.zeros_like(x)
    if y is not None:
        y = y.detach().requires_grad_()
        y.grad = torch.zeros_like(y)
    with torch.enable_grad():
        for panel in panels(range(len(x)), values.shape[1], x):
            panel_values(x, y, phi, panel).backward(upstream[panel.start : panel.stop])
    return x.grad, None if y is None else y.grad
