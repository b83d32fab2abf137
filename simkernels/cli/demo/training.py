"""The demo's data, and the training of one encoder for each loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, normalize, one_hot

import simkernels as sk

CLASSES = 10
FIRST_RARE = 7
LARGEST_CLASS, SMALLEST_CLASS = 120, 4
TEST_ROWS_PER_CLASS = 50
BATCH = 128
WIDTH = 64


@dataclass(frozen=True)
class Digits:
    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor

    def describe(self) -> str:
        sizes = ", ".join(map(str, self.train_y.bincount().tolist()))
        return (
            f"Training images of the digits 0 to 9: {sizes}.\n"
            f"Test images: {TEST_ROWS_PER_CLASS} of each.\n"
        )


@dataclass(frozen=True)
class Outcome:
    """A trained encoder's view of the test rows, and its nearest-centroid accuracy on them."""

    embeddings: Tensor
    accuracy: float
    rare_accuracy: float


class CrossEntropy(nn.Module):
    """The baseline: a linear classifier on the embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.head(embeddings), labels)


LOSSES: dict[str, Callable[[], nn.Module]] = {
    "cross-entropy": CrossEntropy,
    "GraphCutLoss": sk.GraphCutLoss,
    "FacilityLocationLoss": sk.FacilityLocationLoss,
    "LogDetLoss": sk.LogDetLoss,
}


def long_tailed_digits(seed: int) -> Digits:
    """Training classes that shrink geometrically, and a balanced test set."""
    pixels, targets = load_digits(return_X_y=True)
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(seed))
    x, y = torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(targets)[order]
    rank = one_hot(y).cumsum(0).gather(1, y[:, None])[:, 0]  # within the class, from 1
    kept = (LARGEST_CLASS * (SMALLEST_CLASS / LARGEST_CLASS) ** (y / (CLASSES - 1))).round()
    test = rank <= TEST_ROWS_PER_CLASS
    train = ~test & (rank <= TEST_ROWS_PER_CLASS + kept)
    return Digits(x[train], y[train], x[test], y[test])


def train(data: Digits, loss_fn: nn.Module, epochs: int, on_epoch: Callable[[], None]) -> nn.Module:
    encoder = nn.Sequential(
        *(nn.Linear(data.train_x.shape[1], 128), nn.BatchNorm1d(128), nn.ReLU()),
        *(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU()),
        nn.Linear(128, WIDTH),
    )
    optimizer = torch.optim.AdamW([*encoder.parameters(), *loss_fn.parameters()], lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    rows = len(data.train_y)
    for _ in range(epochs):
        for batch in torch.randperm(rows).tensor_split(rows // BATCH):
            views = batch.repeat(2)  # each image twice, with different pixels dropped
            loss = loss_fn(encoder(dropout(data.train_x[views], 0.1)), data.train_y[views])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
        on_epoch()
    return encoder.eval()


@torch.no_grad()
def evaluate(data: Digits, encoder: nn.Module) -> Outcome:
    known, embeddings = normalize(encoder(data.train_x)), normalize(encoder(data.test_x))
    centroids = normalize(one_hot(data.train_y).T.float() @ known)
    right = ((embeddings @ centroids.T).argmax(1) == data.test_y).float()
    return Outcome(embeddings, float(right.mean()), float(right[data.test_y >= FIRST_RARE].mean()))


def train_each(data: Digits, epochs: int, seed: int, console: Console) -> dict[str, Outcome]:
    outcomes = {}
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console) as progress:
        for name, make_loss in LOSSES.items():
            task = progress.add_task(name, total=epochs)
            torch.manual_seed(seed)
            loss_fn = make_loss()
            torch.manual_seed(seed + 1)  # every loss gets the same weights and the same batches
            encoder = train(data, loss_fn, epochs, partial(progress.advance, task))
            outcomes[name] = evaluate(data, encoder)
    return outcomes


def accuracy_table(outcomes: dict[str, Outcome]) -> Table:
    table = Table("loss", title="Test accuracy, nearest centroid, one seed", box=box.ROUNDED)
    table.add_column("all digits", justify="right")
    table.add_column(f"rare digits ({FIRST_RARE} to 9)", justify="right")
    for name, outcome in outcomes.items():
        table.add_row(name, f"{outcome.accuracy:.1%}", f"{outcome.rare_accuracy:.1%}")
    return table
