"""Train one encoder with each default loss on long-tailed tasks, and print a Markdown table.

    python -m benchmarks.accuracy --mat-dir FOLDER

FOLDER holds 100Leaves.mat, Scene_15.mat and LandUse_21.mat. A task whose files are missing is
skipped. On a given seed every loss gets the same rows, initial weights, batches and views.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from pytorch_metric_learning.losses import SupConLoss
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

import simkernels as sk
from benchmarks.accuracy_tasks import TASKS, Rows, Task, load, long_tailed

HIDDEN = 128
DROPPED = 0.1  # the share of features that each view sets to zero
FIRST_SEED = 100  # the defaults were chosen on seeds 0 to 5


class CrossEntropy(nn.Module):
    """Cross-entropy of a linear classifier on the embedding."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(width, classes)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.classifier(embeddings), labels)


# Each takes the embedding width and the class count.
MakeLoss = Callable[[int, int], nn.Module]
BASELINE = "SupCon, temperature 0.1"
LOSSES: dict[str, MakeLoss] = {
    "cross-entropy": CrossEntropy,
    BASELINE: lambda *_: SupConLoss(temperature=0.1),
    # The best of 0.05, 0.1, 0.15, 0.2 and 0.3 on the tasks that our defaults were chosen on.
    "SupCon, temperature 0.2": lambda *_: SupConLoss(temperature=0.2),
    "`GraphCutLoss()`": lambda *_: sk.GraphCutLoss(),
    "`FacilityLocationLoss()`": lambda *_: sk.FacilityLocationLoss(),
    "`LogDetLoss()`": lambda *_: sk.LogDetLoss(),
}


def fit(task: Task, train: Rows, make_loss: MakeLoss, seed: int, steps: int) -> nn.Module:
    torch.manual_seed(seed)
    encoder = nn.Sequential(
        nn.Linear(train.x.shape[1], HIDDEN),
        nn.BatchNorm1d(HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, HIDDEN),
        nn.BatchNorm1d(HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, task.width),
    )
    loss_fn = make_loss(task.width, int(train.y.max()) + 1)
    optimizer = torch.optim.AdamW([*encoder.parameters(), *loss_fn.parameters()], 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    # Its own generator, so that a loss which draws initial weights still sees the same batches.
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        rows = torch.randperm(len(train.y), generator=generator)[: task.batch].repeat(2)
        x = train.x[rows]
        views = x * (torch.rand(x.shape, generator=generator) > DROPPED)
        optimizer.zero_grad()
        loss_fn(encoder(views), train.y[rows]).backward()
        optimizer.step()
        schedule.step()
    return encoder.eval()


@torch.no_grad()
def balanced_accuracy(encoder: nn.Module, train: Rows, test: Rows) -> float:
    """Mean recall over classes, in %, of the nearest training centroid by cosine."""
    z = normalize(encoder(train.x))
    sums = z.new_zeros(int(train.y.max()) + 1, z.shape[1]).index_add(0, train.y, z)
    right = (encoder(test.x) @ normalize(sums).T).argmax(1) == test.y
    return 100 * float((test.y.bincount(right.float()) / test.y.bincount()).mean())


def table(tasks: list[Task], scores: dict[str, np.ndarray]) -> str:
    """Lay out each loss's [tasks, seeds] scores as mean ± standard deviation over seeds."""

    def cell(by_seed: np.ndarray, sign: str = "") -> str:
        return f"{by_seed.mean():{sign}.1f} ± {by_seed.std(ddof=1):.1f}"

    names = [task.name + (" †" if task.chosen_on else "") for task in tasks]
    groups = {"all": list(range(len(tasks)))}
    if held_out := [i for i, task in enumerate(tasks) if not task.chosen_on]:
        groups["held out"] = held_out
    header = ["Loss", *names, "Mean", *(f"Gain, {group}" for group in groups)]
    lines = [header, ["---"] * len(header)]
    for loss, score in scores.items():
        gain = score - scores[BASELINE]
        gains = [cell(gain[i].mean(0), "+") if loss != BASELINE else "" for i in groups.values()]
        lines.append([loss, *map(cell, score), cell(score.mean(0)), *gains])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + (
        f"\n\nBalanced accuracy in %, mean ± standard deviation over {scores[BASELINE].shape[1]} "
        f"seeds. Gains are over {BASELINE}, seed by seed.\n"
        "† The defaults were chosen on this task, with other seeds. The rest are held out."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mat-dir", type=Path, default=Path(), help="folder of the .mat files")
    parser.add_argument(
        "--fashion-dir",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="folder of Fashion-MNIST's .gz files (default: that of Debian's package)",
    )
    parser.add_argument("--seeds", type=int, default=5, help="how many seeds (default: 5)")
    parser.add_argument("--longer", type=int, default=1, help="train this many times as long")
    args = parser.parse_args()
    if args.seeds < 2 or args.longer < 1:
        parser.error("--seeds must be at least 2, and --longer at least 1")
    torch.set_num_threads(1)  # so that the figures do not depend on the number of cores

    tasks: list[Task] = []
    scores: dict[str, list[list[float]]] = {loss: [] for loss in LOSSES}
    seeds = range(FIRST_SEED, FIRST_SEED + args.seeds)
    for task in TASKS:
        try:
            pool, fixed_test = load(task, args.mat_dir, args.fashion_dir)
        except FileNotFoundError as error:
            print(f"skipping {task.name}: no {error.filename}", file=sys.stderr)
            continue
        tasks.append(task)
        for loss, make_loss in LOSSES.items():
            by_seed = []
            for seed in seeds:
                train, test = long_tailed(task, pool, fixed_test, seed)
                encoder = fit(task, train, make_loss, seed, task.steps * args.longer)
                by_seed.append(balanced_accuracy(encoder, train, test))
            scores[loss].append(by_seed)
            print(f"{task.name}, {loss}: {np.round(by_seed, 2)}", file=sys.stderr)
    print(table(tasks, {loss: np.array(score) for loss, score in scores.items()}))


if __name__ == "__main__":
    main()
