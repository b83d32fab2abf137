"""The report's suspects against cleanlab's, on shuffled labels: the table of docs/report.md.

cleanlab ranks the probabilities of a logistic regression under five-fold cross-validation. Its
form for each task is the best of `--search`, which uses other seeds, as our own design did.
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, confusion_matrix
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from benchmarks.accuracy_tasks import read_fashion
from benchmarks.report import table
from benchmarks.selection import components
from benchmarks.selection_peers import Array
from simkernels.analysis import geometry_report

SHUFFLED, FASHION_ROWS, SEARCH_SEEDS = 0.04, 50_000, (100, 101)
METHODS = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")


class Task(NamedTuple):
    x: Array
    y: Array
    alpha: float  # of the L2 penalty
    class_weight: str | None
    method: str = "self_confidence"

    def shuffled(self, seed: int) -> Array:
        random, labels = np.random.default_rng(seed), self.y.copy()
        rows = random.choice(len(labels), round(SHUFFLED * len(labels)), replace=False)
        labels[rows] = random.permutation(labels[rows])
        return labels

    def precision(self, labels: Array, scores: Array) -> float:
        return 100 * float(average_precision_score(labels != self.y, scores))


def probabilities(task: Task, labels: Array) -> Array:
    model = LogisticRegression(alpha=task.alpha, class_weight=task.class_weight, max_iter=1000)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_predict(model, task.x, labels, cv=folds, method="predict_proba")


def by_cleanlab(task: Task, labels: Array) -> Array:
    return -get_label_quality_scores(labels, probabilities(task, labels), method=task.method)


def by_report(task: Task, labels: Array) -> Array:
    rows = [suspect.row for suspect in geometry_report(task.x, labels).suspects(len(labels))]
    scores = np.zeros(len(labels))
    scores[rows] = np.arange(len(rows), 0, -1)
    return scores


def measure(task: Task, rank: Callable[[Task, Array], Array], seed: int) -> tuple[float, ...]:
    labels = task.shuffled(seed)
    wall, cpu = time.perf_counter(), time.process_time()
    scores = rank(task, labels)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return task.precision(labels, scores), wall, cpu


def compare(name: str, task: Task, seeds: int) -> list[dict[str, str]]:
    ranks = {"cleanlab": by_cleanlab, "`suspects`": by_report}
    runs = np.array([[measure(task, r, seed) for r in ranks.values()] for seed in range(seeds)])
    return [
        {
            "Task and method": f"{name}, {method}",
            "Average precision, %": f"{each[:, 0].mean():.1f}",
            "By seed": ", ".join(f"{precision:.1f}" for precision in each[:, 0]),
            "Time, s": f"{np.median(each[:, 1]):.2f}",
            "CPU time, s": f"{np.median(each[:, 2]):.2f}",
        }
        for method, each in zip(ranks, runs.swapaxes(0, 1), strict=True)
    ]


def search(name: str, task: Task) -> list[dict[str, str]]:
    lines, draws = [], list(map(task.shuffled, SEARCH_SEEDS))
    for alpha, weight in itertools.product((0.1, 0.3, 1, 3, 10), (None, "balanced")):
        form = task._replace(alpha=alpha, class_weight=weight)
        fits = [partial(get_label_quality_scores, y, probabilities(form, y)) for y in draws]
        line = {"Form": f"{name}, alpha={alpha}, class_weight={weight}"}
        # cleanlab cannot adjust the last method.
        for method, adjust in list(itertools.product(METHODS, (False, True)))[:-1]:
            scores = [-fit(method=method, adjust_pred_probs=adjust) for fit in fits]
            mean = np.mean(list(map(task.precision, draws, scores)))
            line[method + ", adjusted" * adjust] = f"{mean:.1f}"
        lines.append(line)
    return lines


def describe_text(x: Array, sections: Array) -> None:
    """The findings on the labels as they are, beside a classifier's, and on one common slip."""
    names, y = np.unique(sections, return_inverse=True)
    theirs = confusion_matrix(
        y, probabilities(Task(x, y, 0.1, None), y).argmax(1), normalize="true"
    )
    recalls, report = theirs.diagonal().copy(), geometry_report(x, y)
    np.fill_diagonal(theirs, 0)
    crowded = recalls[["crowded" in c.findings for c in report.classes]]
    print(
        f"{len(crowded)} of {len(names)} classes are crowded. Logistic regression recalls under "
        f"half of {np.sum(crowded < 0.5)} of them, and of {np.sum(recalls < 0.5)} in all."
    )
    large = [c for c in report.classes if c.count >= 20]
    agreed = sum(theirs[c.label, c.neighbour] == theirs[c.label].max() for c in large)
    print(
        f"The neighbour is its main confusion for {agreed} of {len(large)} classes of 20 or more."
    )
    labels, fonts = sections.copy(), np.flatnonzero(sections == "fonts")
    labels[np.random.default_rng(0).choice(fonts, 15, replace=False)] = "haskell"
    wrong = [s.label != sections[s.row] for s in geometry_report(x, labels).suspects(None)]
    print(
        f"Of 15 fonts labelled haskell, {sum(wrong)} are among the {len(wrong)} suspects, and "
        f"{sum(wrong[:20])} among the first 20."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path(), help="has debian_sections.npz")
    parser.add_argument("--fashion-dir", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--search", action="store_true", help="try each form of cleanlab")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The least populated class")
    with np.load(options.data_dir / "debian_sections.npz") as file:
        text, sections = file["embeddings"].astype(np.float32), file["section"]
    images = components(options.fashion_dir)[:FASHION_ROWS]
    garments = read_fashion(options.fashion_dir, "train", 1).y.numpy()[:FASHION_ROWS]
    tasks = {
        "Text": Task(text, np.unique(sections, return_inverse=True)[1], 0.3, "balanced"),
        "Fashion": Task(images, garments, 3, None),
    }
    run = search if options.search else partial(compare, seeds=options.seeds)
    print(table([line for name, task in tasks.items() for line in run(name, task)]))
    describe_text(text, sections)


if __name__ == "__main__":
    main()
