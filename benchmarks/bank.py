"""What a memory bank does for rare classes at a batch of 32, on the Debian sections.

    python -m benchmarks.bank --data-dir FOLDER

The data, the encoder and the scores are those of `accuracy.py`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import normalize

import simkernels as sk
from benchmarks.accuracy import FIRST_SEED, fit
from benchmarks.accuracy_scores import Rows, balanced_accuracy, map_at_r
from benchmarks.accuracy_tasks import ADAMW, Regime, Task, suites

REGIME = Regime(ADAMW, 1e-3, batch=32, steps=1500)
LOSSES = (sk.SupConLoss, sk.GraphCutLoss)
SIZES = (0, 128, 1024)
RARE = 30  # a class with fewer training rows is in about one batch in five, or fewer


def trial(task: Task, loss: nn.Module, seed: int) -> list[float]:
    """The mean recall of the rare classes and of the others, and MAP@R."""
    train, test = task.split(seed)
    encoder = fit(task, REGIME, train, lambda *_: loss, seed)
    with torch.no_grad():
        known, unseen = (Rows(normalize(encoder(x)), y) for x, y in (train, test))
    guesses, is_rare = task.classify(known, unseen.x), train.y.bincount()[test.y] < RARE
    recalls = [balanced_accuracy(guesses[part], test.y[part]) for part in (is_rare, ~is_rare)]
    return [*recalls, map_at_r(unseen)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path(), help="folder of the data file")
    parser.add_argument("--seeds", type=int, default=5, help="how many seeds (default: 5)")
    args = parser.parse_args()
    torch.set_num_threads(1)
    (task,) = suites(args.data_dir, Path())["sentences"]
    print("Rare classes / other classes / MAP@R, in %.\n")
    print(f"| Loss | {' | '.join(f'Bank of {size}' for size in SIZES)} |")
    print("| --- " * (1 + len(SIZES)) + "|", flush=True)
    gains = []
    for make in LOSSES:
        scores = np.array(
            [
                [
                    trial(task, sk.MemoryBank(make(), size) if size else make(), FIRST_SEED + seed)
                    for seed in range(args.seeds)
                ]
                for size in SIZES
            ]
        )
        cells = (" / ".join(f"{score:.1f}" for score in cell) for cell in scores.mean(1))
        print(f"| `{make.__name__}()` | {' | '.join(cells)} |", flush=True)
        gains += list(scores[1:] - scores[0])
    errors = np.sqrt(np.var(gains, axis=1, ddof=1).mean(0) / args.seeds)
    print("\nStandard error of a gain: " + " / ".join(f"{error:.1f}" for error in errors))


if __name__ == "__main__":
    main()
