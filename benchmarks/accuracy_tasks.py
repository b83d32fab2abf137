"""Long-tailed classification tasks for `accuracy.py`.

Class sizes fall geometrically from `head` to `tail` training rows. The seed decides which classes
are rare and which rows are kept, so every loss sees the same data on a given seed.
"""

import gzip
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.io import loadmat
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn.functional import avg_pool2d


class Rows(NamedTuple):
    x: Tensor  # [N, features]
    y: Tensor  # [N], from 0 to K - 1


@dataclass(frozen=True)
class Task:
    name: str
    head: int  # training rows of the largest class
    tail: int  # and of the smallest
    width: int  # of the embedding
    batch: int  # samples a step; the loss sees two views of each
    steps: int
    chosen_on: bool  # whether the losses' defaults were chosen on this task
    mat_file: str | None = None


TASKS = (
    Task("Fashion-MNIST", 2000, 20, width=64, batch=128, steps=600, chosen_on=True),
    Task("digits", 120, 3, width=16, batch=32, steps=400, chosen_on=True),
    Task("100Leaves", 10, 1, width=128, batch=96, steps=200, chosen_on=True, mat_file="100Leaves"),
    Task("Scene-15", 160, 8, width=32, batch=64, steps=400, chosen_on=False, mat_file="Scene_15"),
    Task(
        "LandUse-21", 70, 7, width=256, batch=256, steps=200, chosen_on=False, mat_file="LandUse_21"
    ),
)


def read_fashion(folder: Path, part: str) -> Rows:
    """Read the `train` or `t10k` files, pooled to 14 x 14."""

    def read(name: str, header: int) -> Tensor:
        raw = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header))

    images = read("images-idx3", 16).view(-1, 1, 28, 28) / 255
    return Rows(avg_pool2d(images, 2).flatten(1), read("labels-idx1", 8).long())


def read_digits() -> Rows:
    x, y = load_digits(return_X_y=True)
    return Rows(torch.tensor(x / 16).float(), torch.tensor(y))


def read_mat(path: Path) -> Rows:
    """Read a multi-view file, with its views side by side."""
    with path.open("rb") as file:
        mat = loadmat(file)
    if "data" in mat:  # 100Leaves keeps its samples in columns
        views, labels = [view.T for view in mat["data"].ravel()], mat["truth"]
    else:
        views, labels = list(mat["X"].ravel()), mat["Y"]
    return Rows(torch.tensor(np.hstack(views)).float(), torch.tensor(labels.ravel()).long() - 1)


def load(task: Task, mat_dir: Path, fashion_dir: Path) -> tuple[Rows, Rows | None]:
    """The rows to cut from, and the test set where the data comes with one."""
    if task.mat_file is not None:
        return read_mat(mat_dir / f"{task.mat_file}.mat"), None
    if task.name == "digits":
        return read_digits(), None
    return read_fashion(fashion_dir, "train"), read_fashion(fashion_dir, "t10k")


def long_tailed(task: Task, pool: Rows, test: Rows | None, seed: int) -> tuple[Rows, Rows]:
    """Cut training rows from `pool`. With no `test`, test on each class's rows past `head`."""
    generator = torch.Generator().manual_seed(seed)
    classes = int(pool.y.max()) + 1
    sizes = np.geomspace(task.head, task.tail, classes).round().astype(int)
    kept, spare = [], []
    for label, size in zip(torch.randperm(classes, generator=generator), sizes, strict=True):
        rows = (pool.y == label).nonzero().ravel()
        rows = rows[torch.randperm(len(rows), generator=generator)]
        kept.append(rows[:size])
        spare.append(rows[task.head :])
    train = Rows(*(column[torch.cat(kept)] for column in pool))
    if test is None:
        test = Rows(*(column[torch.cat(spare)] for column in pool))
    if task.mat_file is not None:  # unlike pixels, these features differ widely in scale
        mean, std = train.x.mean(0), train.x.std(0)
        std = torch.where(std > 0, std, 1)
        train, test = (Rows((rows.x - mean) / std, rows.y) for rows in (train, test))
    return train, test
