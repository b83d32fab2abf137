"""Whether picked rows train a better classifier, and find a rare class: docs/selection.md's tables.

The set functions have the settings of `simkernels select`. Those were chosen with other seeds.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import simkernels as sk
from benchmarks.accuracy_scores import Rows
from benchmarks.accuracy_tasks import read_fashion, split_sentences
from benchmarks.report import table
from benchmarks.selection import components
from simkernels.cli.select.coverage import usual_distance
from simkernels.cli.select.functions import Function, set_function

SHARES = (0.01, 0.05, 0.1)
RANDOM_DRAWS = 5
POOL, RARE_ROWS, QUERY_ROWS = 10_000, 50, 5
Scores = dict[str, dict[str, list[float]]]  # by method, then by column


def fashion_splits(folder: Path) -> Callable[[int], tuple[Rows, Rows]]:
    rows = Rows(torch.from_numpy(components(folder)), read_fashion(folder, "train", 1).y)

    def split(seed: int) -> tuple[Rows, Rows]:
        order = torch.randperm(len(rows.y), generator=torch.Generator().manual_seed(seed))
        return rows.take(order[:POOL]), rows.take(order[POOL : 2 * POOL])

    return split


def by_function(name: Function, x: Tensor, k: int, query: Tensor | None = None) -> Tensor:
    f = set_function(name, usual_distance(x.numpy()), k / len(x))
    return sk.select(x, k, f, query).indices


def by_centres(x: Tensor, k: int, seed: int) -> Tensor:
    """A row near each k-means centre, and no row twice."""
    distances = KMeans(k, n_init=1, random_state=seed).fit_transform(x.numpy())
    return torch.from_numpy(linear_sum_assignment(distances.T)[1])


def balanced_accuracy(train: Rows, test: Rows) -> float:
    model = LogisticRegression(C=10, class_weight="balanced", max_iter=300)
    is_right = model.fit(train.x.numpy(), train.y.numpy()).predict(test.x.numpy()) == test.y.numpy()
    return float(np.mean([is_right[test.y == label].mean() for label in test.y.unique()]))


def training_sets(x: Tensor, k: int, seed: int) -> Iterator[tuple[str, Tensor]]:
    random = np.random.default_rng(seed)
    for _ in range(RANDOM_DRAWS):
        yield "random", torch.from_numpy(random.choice(len(x), k, replace=False))
    yield "k-means", by_centres(x, k, seed)
    for name in Function:
        yield name, by_function(name, x, k)


def rare_classes(pool: Rows, test: Rows) -> Iterator[tuple[Rows, Tensor, int]]:
    """A pool in which a class has 10 to 50 rows, its query from the held-out rows, and the class.

    Where no class is so rare, each in turn is thinned.
    """
    sizes = torch.bincount(pool.y)
    for label, size in enumerate(sizes.tolist()):
        query = test.x[test.y == label][:QUERY_ROWS]
        if len(query) == QUERY_ROWS and (10 <= size <= RARE_ROWS or sizes.min() > RARE_ROWS):
            is_rare = pool.y == label
            yield pool.take(~is_rare | (is_rare.cumsum(0) <= RARE_ROWS)), query, label


def searches(x: Tensor, k: int, query: Tensor) -> Iterator[tuple[str, Tensor]]:
    cosines = sk.ops.pairwise_similarity(x, query, similarity=sk.Cosine())
    yield "cosine, to the nearest query row", cosines.amax(1).topk(k).indices
    yield "cosine, mean over the query", cosines.mean(1).topk(k).indices
    # Saturated coverage is left out: each search visits all pairs of rows several times.
    for name in (Function.FACILITY_LOCATION, Function.GRAPH_CUT, Function.LOGDET):
        yield name, by_function(name, x, k, query)


def show(scores: Scores) -> None:
    rows = [
        {"Picked by": method} | {name: f"{100 * np.mean(each):.1f}" for name, each in cells.items()}
        for method, cells in scores.items()
    ]
    print(table(rows), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path(), help="has debian_sections.npz")
    parser.add_argument("--fashion-dir", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--text-splits", type=int, default=3)
    parser.add_argument("--fashion-splits", type=int, default=1)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The number of unique classes")  # 1% has few rows in each
    text = partial(split_sentences, options.data_dir / "debian_sections.npz")
    tasks = {"Text": list(map(text, range(options.text_splits)))}
    if options.fashion_splits:
        split = fashion_splits(options.fashion_dir)
        tasks["Fashion"] = list(map(split, range(options.fashion_splits)))
    for task, splits in tasks.items():
        trained: Scores = defaultdict(lambda: defaultdict(list))
        found: Scores = defaultdict(lambda: defaultdict(list))
        whole, queries = [], 0
        for seed, (pool, test) in enumerate(splits):
            whole.append(balanced_accuracy(pool, test))
            for share in SHARES:
                for method, picks in training_sets(pool.x, round(share * len(pool.y)), seed):
                    accuracy = balanced_accuracy(pool.take(picks), test)
                    trained[method][f"{share:.0%}"].append(accuracy)
            for rows, query, label in rare_classes(pool, test):
                is_rare, queries = rows.y == label, queries + 1
                for method, picks in searches(rows.x, int(is_rare.sum()), query):
                    found[method]["% of the rare class"].append(
                        is_rare[picks].double().mean().item()
                    )
        print(f"{task}: balanced accuracy in %. The whole pool gives {100 * np.mean(whole):.1f}.")
        show(trained)
        print(f"{task}: {queries} searches.")
        show(found)


if __name__ == "__main__":
    main()
