"""The batch shapes that are timed, and the seeded inputs made from them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from simkernels import SupConLoss


@dataclass(frozen=True)
class Shape:
    """N rows of width d in K classes. Skewed class sizes fall as 1 / rank."""

    n: int
    d: int
    k: int
    skewed: bool = False
    variant: str = ""  # another kind of input or of call; sweep.py lists them
    m: int = 0  # the rows of a second set, which need no gradient

    def __str__(self) -> str:
        name = f"n{self.n}_d{self.d}_k{self.k}_{'skewed' if self.skewed else 'even'}"
        name += f"_m{self.m}" * bool(self.m)
        return f"{name}_{self.variant}" if self.variant else name

    def class_sizes(self) -> Tensor:
        """[K] sizes that sum to N, none of them 0."""
        ranks = torch.arange(1, self.k + 1, dtype=torch.float64)
        shares = 1 / ranks if self.skewed else torch.ones_like(ranks)
        if self.variant == "giant_class":
            shares[0] = 2 * shares.sum()
        sizes = 1 + (shares / shares.sum() * (self.n - self.k)).long()
        sizes[: self.n - int(sizes.sum())] += 1
        return sizes

    def batch(
        self, device: str = "cpu", dtype: torch.dtype = torch.float32, seed: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Unit-length rows around class centres, and their labels 0..K-1, shuffled.

        Squared distances are near 1 within a class and 2 between classes at any width, so no
        RBF similarity with tau near 1 underflows.
        """
        generator = torch.Generator().manual_seed(seed)
        labels = torch.repeat_interleave(self.class_sizes())
        labels = labels[torch.randperm(self.n, generator=generator)]
        if self.variant == "views":
            labels = (torch.arange(self.n // 2) % self.k).repeat_interleave(2)
        centres = torch.randn(self.k, self.d, generator=generator)
        spread = 0.15 if self.variant == "clustered" else 1.0  # as late in training
        rows = centres[labels] + spread * torch.randn(self.n, self.d, generator=generator)
        if self.variant == "trained":
            rows = trained_embeddings(labels, self.d)
        length = 4.0 if self.variant == "large_norms" else 1.0
        dtype = {"bfloat16": torch.bfloat16, "float64": torch.float64}.get(self.variant, dtype)
        z = (length * torch.nn.functional.normalize(rows)).to(device, dtype)
        return z.requires_grad_(), labels.to(device)

    def with_references(self, device: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """The batch, and M other rows with their labels."""
        references, names = replace(self, n=self.m).batch(device, dtype, seed=1)
        return *self.batch(device, dtype), references.detach(), names

    def pairs(self, device: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """N queries, a key near each, and M negatives if there are any."""
        rows, others = (
            replace(self, n=n).batch(device, dtype, n)[0].detach()
            for n in (self.n, self.n + self.m)
        )
        noise = others[: self.n].roll(1, 1)
        negatives = [others[self.n :].clone()] if self.m else []
        return rows.requires_grad_(), (rows.detach() + noise).requires_grad_(), *negatives


def trained_embeddings(labels: Tensor, width: int) -> Tensor:
    """What a small network makes of noisy classes, after training on them with SupCon."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        inputs = torch.randn(int(labels.max()) + 1, 32)[labels] + 0.7 * torch.randn(len(labels), 32)
        network = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, width))
        optimiser, loss_fn = torch.optim.Adam(network.parameters(), 0.01), SupConLoss()
        for batch in torch.randint(len(labels), (60, 128)):
            optimiser.zero_grad()
            loss_fn(network(inputs[batch]), labels[batch]).backward()
            optimiser.step()
    return network(inputs).detach()


SHAPES = (
    Shape(256, 128, 10),
    Shape(256, 768, 10, skewed=True),
    Shape(256, 64, 128),
    Shape(512, 256, 50, skewed=True),
    Shape(1024, 128, 100),
    Shape(1024, 768, 512),
    Shape(2048, 64, 10, skewed=True),
    Shape(2048, 512, 100, skewed=True),
    Shape(4096, 128, 100),
    Shape(4096, 256, 2048),
)

# Each shape costs a compilation for each compiled peer, so the losses take fewer.
LOSS_SHAPES = (
    Shape(256, 128, 10),
    Shape(1024, 768, 512),
    Shape(2048, 128, 100, skewed=True),
)

# Mutual information and the further measures, for K from 10 to 100.
MEASURE_SHAPES = (
    Shape(256, 128, 10),
    Shape(1024, 512, 30),
    Shape(2048, 64, 100),
)

REFERENCE_SHAPES = (
    Shape(128, 128, 100, m=65_536),
    Shape(256, 768, 50, skewed=True, m=4096),
    Shape(2048, 256, 1000, m=4096),
)

PAIR_SHAPES = (Shape(256, 768, 10), Shape(1024, 384, 100), Shape(4096, 128, 100))

OP_SHAPES = (Shape(256, 16, 10), Shape(2048, 256, 50))

BFLOAT16_SHAPES = tuple(
    replace(shape, variant="bfloat16") for shape in (*LOSS_SHAPES, Shape(4096, 256, 100))
)

MEMORY_SHAPES = tuple(Shape(32_768, 128, k) for k in (10, 100, 1000, 16_384))
