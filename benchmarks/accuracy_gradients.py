"""Compare each loss's gradient with SupCon's, for docs/losses.md.

python -m benchmarks.accuracy_gradients
"""

from itertools import product

import torch
from torch import Tensor, nn

import simkernels as sk
from benchmarks.shapes import Shape

LOSSES = (sk.GraphCutLoss(), sk.FacilityLocationLoss(), sk.LogDetLoss(), sk.SupConLoss())
COSINES = (0.0, 0.2, 0.5)  # of two rows in one class; that between classes is 0
SHAPES = [
    Shape(rows, 128, classes, skewed)
    for rows, classes, skewed in product((64, 256, 1024, 4096), (10, 32), (False, True))
]


def gradient(loss_fn: nn.Module, z: Tensor, labels: Tensor) -> Tensor:
    z = z.detach().requires_grad_()
    return torch.autograd.grad(loss_fn(z, labels), z)[0].double()


def norm_ratios(shape: Shape, cosine: float) -> Tensor:
    """The norm of each loss's gradient, over that of the last loss."""
    labels = torch.repeat_interleave(shape.class_sizes())
    centres, noise = torch.randn(shape.k, shape.d), torch.randn(shape.n, shape.d)
    z = cosine**0.5 * centres[labels] + (1 - cosine) ** 0.5 * noise
    norms = torch.stack([gradient(loss_fn, z, labels).norm() for loss_fn in LOSSES])
    return norms / norms[-1]


def float16_error(loss_fn: nn.Module, z: Tensor, labels: Tensor) -> float:
    half, full = (gradient(loss_fn, x, labels) for x in (z, z.float()))
    return float((half - full).norm() / full.norm())


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    half = torch.randn(4096, 768).half(), torch.arange(4096) % 16
    # [cosines, shapes, losses]
    ratios = torch.stack([torch.stack([norm_ratios(s, c) for s in SHAPES]) for c in COSINES])
    lines = [["Loss", *(f"Cosine {cosine:g}" for cosine in COSINES), "Error in float16"]]
    lines += [["---"] * len(lines[0])]
    for loss_fn, its in zip(LOSSES, ratios.unbind(2), strict=True):
        ranges = [f"{by_shape.min():.2f} to {by_shape.max():.2f}" for by_shape in its]
        lines += [
            [f"`{type(loss_fn).__name__}()`", *ranges, f"{float16_error(loss_fn, *half):.1%}"]
        ]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    main()
