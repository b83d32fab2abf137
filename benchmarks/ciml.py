"""The accuracy tables of docs/ciml.md: python -m benchmarks.ciml DATA_FOLDER TABLE

Each trial is appended to a file of results, so that a run can be stopped and taken up again.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import simkernels as sk
from simkernels.ciml import CIMLClassifier, evaluation, load_views, training
from simkernels.ciml.baselines import BOOSTING, LINEAR, SVM, TREES, baselines
from simkernels.files.arrays import Matrix, blanked

PAPER = ["LandUse_21", "Scene_15", "MSRC_v1"]
OTHERS = ["UCI_Digits", "100Leaves", "BBCSport", "Data_3Sources"]
FURTHER = ["Movies", "Reuters-1200", "NGs", "CCV"]
SPLITS, FEWER_SPLITS = 10, {"CCV": 5}
MISSING_SHARE, NOISE_WIDTH = 0.3, 100
VOTES = ("network", "exemplars", "linear")

MODELS = {
    "CIML": CIMLClassifier(),
    **baselines(0),
    **{name: CIMLClassifier(**changes) for name, changes in evaluation.ABLATIONS.items()},
    "mine_weight=1": CIMLClassifier(mine_weight=1.0),
    "the paper's model": CIMLClassifier(mine_weight=1.0, holdout=0.0, mixup=0.0, view_dropout=0.0),
    "gk_weight=0": CIMLClassifier(gk_weight=0.0),
    "mixup=0": CIMLClassifier(mixup=0.0),
    "FacilityLocationLoss": CIMLClassifier(sim_loss=sk.FacilityLocationLoss(), sim_weight=0.3),
    "GraphCutLoss": CIMLClassifier(sim_loss=sk.GraphCutLoss(), sim_weight=0.3),
    "LogDetLoss": CIMLClassifier(sim_loss=sk.LogDetLoss(), sim_weight=0.3),
}
BASELINES = [LINEAR, SVM, TREES, BOOSTING]


def unchanged(views: list[Matrix], seed: int) -> list[Matrix]:
    return views


def add_noise(views: list[Matrix], seed: int) -> list[Matrix]:
    return [*views, np.random.default_rng(seed).normal(size=(views[0].shape[0], NOISE_WIDTH))]


def remove_views(views: list[Matrix], seed: int) -> list[Matrix]:
    """Blanks a share of all (sample, view) pairs, and leaves each sample at least one view."""
    rng = np.random.default_rng(seed)
    size = views[0].shape[0]
    draws = rng.random((len(views), size))
    draws[rng.integers(len(views), size=size), np.arange(size)] = np.inf
    gone = draws < np.sort(draws, axis=None)[round(MISSING_SHARE * draws.size)]
    return [blanked(view, rows) for view, rows in zip(views, gone, strict=True)]


Change = Callable[[list[Matrix], int], list[Matrix]]
#: The data sets, the models, and what is done to the views.
TABLES: dict[str, tuple[list[str], list[str], Change]] = {
    "lead": (FURTHER, ["CIML", *BASELINES], unchanged),
    "accuracy": (PAPER + OTHERS, ["CIML", SVM], unchanged),
    "missing": (["LandUse_21", "MSRC_v1"], ["CIML", SVM], remove_views),
    "noise": (["LandUse_21", "MSRC_v1", "Movies"], ["CIML"], add_noise),
    "ablation": (PAPER[:1], [n for n, m in MODELS.items() if type(m) is CIMLClassifier], unchanged),
}


def pieces(fitted: CIMLClassifier, split: evaluation.Split) -> dict[str, float]:
    """The accuracy of a linear probe on Z, and of each vote by itself."""
    (known, known_labels), (views, labels) = split.train, split.test
    probe = make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cg"))
    probe.fit(fitted.transform(known), known_labels)
    shares = {"probe": probe.score(fitted.transform(views), labels)}
    predictor = fitted.predictor_
    if predictor.refinement is not None:
        samples = predictor.intake(views)
        votes = predictor.refinement.votes(samples, training.encode(predictor.module, samples))
        hits = fitted.classes_[votes.argmax(axis=2)] == labels
        shares |= dict(zip(VOTES, hits.mean(axis=1), strict=True))
    return {name: 100 * float(share) for name, share in shares.items()}


def trials(
    path: Path, model: str, change: Change, splits: int, results: Path
) -> Iterator[dict[str, float]]:
    lines = results.read_text().splitlines() if results.exists() else []
    done = {tuple(key): scores for key, scores in map(json.loads, lines)}
    data = load_views(path)
    for seed in range(splits):
        key = (path.stem, model, change.__name__, seed)
        if key not in done:
            split = evaluation.make_split(change(data.views, seed), data.labels, seed)
            start = time.process_time()
            fitted = evaluation.fit(MODELS[model], split)
            done[key] = {"seconds": time.process_time() - start, **evaluation.score(fitted, split)}
            if isinstance(fitted, CIMLClassifier):
                done[key] |= pieces(fitted, split)
            with results.open("a") as file:
                print(json.dumps([key, done[key]]), file=file)
        yield done[key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the .mat files")
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--data", nargs="+", help="file names without .mat; by default the table's")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="by default the table's")
    parser.add_argument("--splits", type=int, help="by default ten, and five on CCV")
    parser.add_argument("--results", type=Path, default=Path(".benchmarks/ciml.jsonl"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    names, models, change = TABLES[arguments.table]
    columns = ["accuracy", "precision", "F1", "confidence", "CKA", "probe", *VOTES, "seconds"]
    print("| Data | Model |", " | ".join(columns), "|\n" + "| --- " * (2 + len(columns)) + "|")
    for name, model in product(arguments.data or names, arguments.models or models):
        splits = arguments.splits or FEWER_SPLITS.get(name, SPLITS)
        path = arguments.folder / f"{name}.mat"
        rows = list(trials(path, model, change, splits, arguments.results))
        cells = [evaluation.spread(rows, column) for column in columns]
        print("|", " | ".join([name, model, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
