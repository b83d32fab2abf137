"""Train an encoder with each loss, and print Markdown tables of accuracy and retrieval.

    python -m benchmarks.accuracy --data-dir FOLDER

docs/losses.md lists the files of FOLDER. A task whose files are missing is skipped. On a given seed
every loss gets the same rows, initial weights, batches and views.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

import simkernels as sk
from benchmarks.accuracy_scores import Rows, balanced_accuracy, map_at_r
from benchmarks.accuracy_tasks import ADAMW, SGD, Regime, Task, suites

DROPPED = 0.1  # the share of features that each view sets to zero
FIRST_SEED = 100  # the defaults were chosen on seeds 0 to 15

#: For each loss, [seeds, 2]: balanced accuracy and MAP@R.
Column = dict[str, np.ndarray]


class WeightedCrossEntropy(nn.Module):
    """A linear classifier on the embedding, with each class weighted by 1 / its training rows."""

    def __init__(self, width: int, sizes: Tensor) -> None:
        super().__init__()
        self.classifier, self.weights = nn.Linear(width, len(sizes)), 1 / sizes

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.classifier(embeddings), labels, self.weights)


class BalancedSupCon(nn.Module):
    """SupCon, with the anchors averaged within each class of the batch and then over classes."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        z, is_self = normalize(embeddings), torch.eye(len(labels), dtype=torch.bool)
        log_shares = (z / self.temperature @ z.T).masked_fill(is_self, -torch.inf).log_softmax(1)
        positives, sizes = (labels[:, None] == labels) & ~is_self, labels.bincount()[labels]
        terms = -log_shares.where(positives, 0).sum(1) / (sizes - 1).clamp_min(1)
        weights = (sizes > 1) / sizes
        return (terms * weights).sum() / weights.sum().clamp_min(1)


# Each takes the embedding's width and the sizes of the training classes.
MakeLoss = Callable[[int, Tensor], nn.Module]
LOSSES: dict[str, MakeLoss] = {
    "class-weighted cross-entropy": WeightedCrossEntropy,
    "SupCon, 0.1": lambda *_: sk.SupConLoss(0.1),
    "SupCon, 0.2": lambda *_: sk.SupConLoss(0.2),
    "class-balanced SupCon, 0.2": lambda *_: BalancedSupCon(0.2),
    "`GraphCutLoss()`": lambda *_: sk.GraphCutLoss(),
    "`FacilityLocationLoss()`": lambda *_: sk.FacilityLocationLoss(),
    "`LogDetLoss()`": lambda *_: sk.LogDetLoss(),
}


def fit(task: Task, regime: Regime, train: Rows, make_loss: MakeLoss, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    encoder = task.encoder(train.x.shape[1])
    # A loss that draws initial weights must not change the dropout that follows.
    with torch.random.fork_rng():
        loss_fn = make_loss(len([*encoder.parameters()][-1]), train.y.bincount())
    parameters = [*encoder.parameters(), *loss_fn.parameters()]
    optimizer = (
        torch.optim.AdamW(parameters, regime.rate, fused=True)
        if regime.optimizer == ADAMW
        else torch.optim.SGD(parameters, regime.rate, momentum=0.9, fused=True)
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, regime.steps)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(regime.steps):
        rows = torch.randperm(len(train.y), generator=generator)[: regime.batch]
        x, y = train.take(rows.repeat(2) if task.two_views else rows)
        if task.two_views:
            x = x * (torch.rand(x.shape, generator=generator) > DROPPED)
        optimizer.zero_grad()
        loss_fn(encoder(x), y).backward()
        optimizer.step()
        schedule.step()
    return encoder.eval()


def trial(task: Task, regime: Regime, make_loss: MakeLoss, seed: int) -> list[float]:
    train, test = task.split(seed)
    encoder = fit(task, regime, train, make_loss, seed)
    with torch.no_grad():
        known, unseen = (
            Rows(normalize(torch.cat([encoder(part) for part in x.split(1024)])), y)
            for x, y in (train, test)
        )
    return [balanced_accuracy(task.classify(known, unseen.x), unseen.y), map_at_r(unseen)]


def column(task: Task, regime: Regime, seeds: range, results: Path) -> Column:
    """Each trial is appended to `results`, so that a run can be stopped and taken up again."""
    lines = results.read_text().splitlines() if results.exists() else []
    done = {tuple(key): scores for key, scores in map(json.loads, lines)}
    for loss, make_loss in LOSSES.items():
        for seed in seeds:
            if (key := (task.name, *regime, loss, seed)) not in done:
                done[key] = trial(task, regime, make_loss, seed)
                with results.open("a") as file:
                    print(json.dumps([key, done[key]]), file=file)
    return {
        loss: np.array([done[task.name, *regime, loss, seed] for seed in seeds]) for loss in LOSSES
    }


def table(columns: dict[str, Column]) -> str:
    """Mean scores, over a row that says how well a gap between two losses is known."""

    def pair(scores: np.ndarray) -> str:
        return "{:.1f} / {:.1f}".format(*scores)

    def gap_error(by_loss: Column) -> str:
        scores = np.array(list(by_loss.values()))  # [losses, seeds, 2]
        first, second = np.triu_indices(len(scores), 1)
        variance = (scores[first] - scores[second]).var(1, ddof=1).mean(0)
        return pair(np.sqrt(variance / scores.shape[1]))

    lines = [["Loss", *columns], ["---"] * (1 + len(columns))]
    lines += [[loss, *(pair(c[loss].mean(0)) for c in columns.values())] for loss in LOSSES]
    lines += [["standard error of a gap", *map(gap_error, columns.values())]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def headed(results: dict[tuple[str, Regime], Column]) -> dict[str, Column]:
    """A column for each regime of one task, or for each of several under AdamW, and their means."""
    if len({name for name, _ in results}) == 1:
        return {f"{r.optimizer}, batch {r.batch}": c for (_, r), c in results.items()}
    columns = {name: c for (name, r), c in results.items() if r.optimizer == ADAMW}
    for optimizer in (ADAMW, SGD):
        its = [c for (_, r), c in results.items() if r.optimizer == optimizer]
        columns[f"Mean, {optimizer}"] = {
            loss: np.mean([c[loss] for c in its], 0) for loss in LOSSES
        }
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, default=Path(), help="folder of the data files")
    parser.add_argument(
        "--fashion-dir",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="folder of Fashion-MNIST's .gz files (default: that of Debian's package)",
    )
    parser.add_argument("--suite", choices=suites(Path(), Path()), help="by default, all")
    parser.add_argument("--seeds", type=int, default=5, help="how many seeds (default: 5)")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(".benchmarks/accuracy.jsonl"),
        help="trials in this file are not run again, so delete it after changing a loss",
    )
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("--seeds must be at least 2")
    torch.set_num_threads(1)  # so that the figures do not depend on the number of cores
    args.results.parent.mkdir(parents=True, exist_ok=True)

    seeds = range(FIRST_SEED, FIRST_SEED + args.seeds)
    print(f"Balanced accuracy / MAP@R in %, the mean of {args.seeds} seeds.")
    for suite, tasks in suites(args.data_dir, args.fashion_dir).items():
        if args.suite not in (None, suite):
            continue
        results = {}
        for task in tasks:
            try:
                task.split(FIRST_SEED)
            except FileNotFoundError as error:
                print(f"skipping {task.name}: no {error.filename}", file=sys.stderr)
                continue
            for regime in task.regimes:
                print(f"{task.name}: {regime}", file=sys.stderr)
                results[task.name, regime] = column(task, regime, seeds, args.results)
        if results:
            print(f"\n## {suite}\n\n{table(headed(results))}", flush=True)


if __name__ == "__main__":
    main()
