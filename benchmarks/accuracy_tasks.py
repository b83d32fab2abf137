"""The tasks of `accuracy.py`: their data, encoders and training runs.

The seed decides which rows are kept, so every loss sees the same data on a given seed.
"""

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.io import loadmat
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from benchmarks.accuracy_scores import Rows, by_centroid, by_neighbours

ADAMW, SGD = "AdamW", "SGD"
SGD_RATE = 0.05


class Regime(NamedTuple):
    optimizer: str
    rate: float
    batch: int
    steps: int


@dataclass(frozen=True)
class Task:
    name: str
    split: Callable[[int], tuple[Rows, Rows]]  # a seed's training and test rows
    encoder: Callable[[int], nn.Module]  # for so many features
    regimes: tuple[Regime, ...]
    two_views: bool = True
    classify: Callable[[Rows, Tensor], Tensor] = by_centroid


def mlp(features: int, *, widths: tuple[int, ...], dropout: float = 0.0) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((features, *widths[:-1])):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def cnn(pixels: int) -> nn.Module:
    side = round(pixels**0.5)
    layers: list[nn.Module] = [nn.Unflatten(1, (1, side, side))]
    for inputs, outputs in pairwise((1, 16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), mlp(32 * (side // 4) ** 2, widths=(128, 64)))


@cache
def read_fashion(folder: Path, part: str, pooling: int) -> Rows:
    """Read the `train` or `t10k` files."""

    def read(name: str, header: int) -> Tensor:
        raw = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header))

    images = read("images-idx3", 16).view(-1, 1, 28, 28) / 255
    return Rows(avg_pool2d(images, pooling).flatten(1), read("labels-idx1", 8).long())


@cache
def read_mat(path: Path) -> Rows:
    """Read a multi-view file, with its views side by side."""
    with path.open("rb") as file:
        mat = loadmat(file)
    if "data" in mat:  # 100Leaves keeps its samples in columns
        views, labels = [view.T for view in mat["data"].ravel()], mat["truth"]
    else:
        views, labels = list(mat["X"].ravel()), mat["Y"]
    return Rows(torch.tensor(np.hstack(views)).float(), torch.tensor(labels.ravel()).long() - 1)


def cut(pool: Rows, head: int, tail: int, seed: int) -> tuple[Rows, Rows]:
    """Classes whose sizes fall geometrically from `head` to `tail`, and their rows past `head`."""
    generator = torch.Generator().manual_seed(seed)
    classes = int(pool.y.max()) + 1
    sizes = np.geomspace(head, tail, classes).round().astype(int)
    kept, spare = [], []
    for label, size in zip(torch.randperm(classes, generator=generator), sizes, strict=True):
        rows = (pool.y == label).nonzero().ravel()
        rows = rows[torch.randperm(len(rows), generator=generator)]
        kept.append(rows[:size])
        spare.append(rows[head:])
    return pool.take(torch.cat(kept)), pool.take(torch.cat(spare))


def split_fashion(folder: Path, pooling: int, head: int, tail: int, seed: int) -> tuple[Rows, Rows]:
    pool, test = (read_fashion(folder, part, pooling) for part in ("train", "t10k"))
    return cut(pool, head, tail, seed)[0], test


def split_digits(head: int, tail: int, seed: int) -> tuple[Rows, Rows]:
    x, y = load_digits(return_X_y=True)
    return cut(Rows(torch.tensor(x / 16).float(), torch.tensor(y)), head, tail, seed)


def split_mat(path: Path, head: int, tail: int, seed: int) -> tuple[Rows, Rows]:
    train, test = cut(read_mat(path), head, tail, seed)
    # Unlike pixels, these features differ widely in scale.
    mean, std = train.x.mean(0), train.x.std(0)
    std = torch.where(std > 0, std, 1)
    return Rows((train.x - mean) / std, train.y), Rows((test.x - mean) / std, test.y)


def split_sentences(path: Path, seed: int) -> tuple[Rows, Rows]:
    """The classes of 10 rows or more, with about a quarter of the sources held out."""
    with np.load(path) as file:
        x, names, sources = file["embeddings"], file["section"], file["source"]
    _, classes, counts = np.unique(names, return_inverse=True, return_counts=True)
    kept = counts[classes] >= 10
    y = np.unique(classes[kept], return_inverse=True)[1]
    rows = Rows(torch.tensor(x[kept]).float(), torch.tensor(y))
    held = torch.tensor(np.random.default_rng(seed).random(sources.max() + 1)[sources[kept]] < 0.25)
    return rows.take(~held), rows.take(held)


def both_optimizers(batch: int, steps: int) -> tuple[Regime, ...]:
    return Regime(ADAMW, 3e-3, batch, steps), Regime(SGD, SGD_RATE, batch, steps)


def with_mlp(
    name: str, split: Callable[[int], tuple[Rows, Rows]], width: int, batch: int, steps: int
) -> Task:
    return Task(name, split, partial(mlp, widths=(128, 128, width)), both_optimizers(batch, steps))


def suites(data: Path, fashion: Path) -> dict[str, list[Task]]:
    """The losses' defaults were chosen on the first two suites, with other seeds."""

    def mat(name: str, head: int, tail: int) -> Callable[[int], tuple[Rows, Rows]]:
        return partial(split_mat, data / f"{name}.mat", head, tail)

    sentences = Task(
        "Debian sections",
        partial(split_sentences, data / "debian_sections.npz"),
        partial(mlp, widths=(256, 128), dropout=0.2),
        (
            Regime(ADAMW, 1e-3, 64, 1200),
            Regime(ADAMW, 1e-3, 512, 300),
            Regime(SGD, SGD_RATE, 128, 600),
        ),
        two_views=False,
        classify=by_neighbours,
    )
    long_tails = [
        with_mlp("Fashion-MNIST", partial(split_fashion, fashion, 2, 2000, 20), 64, 128, 600),
        with_mlp("digits", partial(split_digits, 120, 3), 16, 32, 400),
        with_mlp("100Leaves", mat("100Leaves", 10, 1), 128, 96, 200),
        with_mlp("Scene-15", mat("Scene_15", 160, 8), 32, 64, 400),
        with_mlp("LandUse-21", mat("LandUse_21", 70, 7), 256, 256, 200),
    ]
    balanced = with_mlp("CCV", mat("CCV", 80, 80), 64, 128, 400)
    pixels = partial(split_fashion, fashion, 1, 1000, 1000)
    images = Task("CNN", pixels, cnn, both_optimizers(128, 600), two_views=False)
    return {
        "sentences": [sentences],
        "long-tails": long_tails,
        "balanced": [balanced],
        "cnn": [images],
    }
