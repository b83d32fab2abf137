"""The accuracy tables of docs/ciml.md: python -m benchmarks.ciml DATA_FOLDER TABLE

Each trial is appended to a file of results, so that a run can be stopped and taken up again.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import simkernels as sk
from simkernels.ciml import CIMLClassifier, evaluation, load_views
from simkernels.ciml.baselines import SVM, baselines
from simkernels.files.arrays import blanked

PAPER = ["LandUse_21", "Scene_15", "MSRC_v1"]
OTHERS = ["UCI_Digits", "my_UCI", "100Leaves", "BBCSport", "Data_3Sources"]
FURTHER = ["Movies", "Reuters-1200", "NGs", "CCV"]
MISSING_SHARE = 0.3

COMPARED = {"CIML": CIMLClassifier(), SVM: baselines(0)[SVM]}
VARIANTS = {name: CIMLClassifier(**changes) for name, changes in evaluation.ABLATIONS.items()}
VARIANTS["mine_weight=1"] = CIMLClassifier(mine_weight=1.0)
VARIANTS["with GraphCutLoss on Z"] = CIMLClassifier(sim_loss=sk.GraphCutLoss())
#: The data sets, the models, and the share of the views that is removed.
TABLES: dict[str, tuple[list[str], dict[str, Any], float]] = {
    "accuracy": (FURTHER + PAPER + OTHERS, COMPARED, 0.0),
    "missing": ([*PAPER, "100Leaves", "BBCSport"], COMPARED, MISSING_SHARE),
    "ablation": (PAPER[:2], {"CIML": COMPARED["CIML"], **VARIANTS}, 0.0),
}


def remove_views(views: list[np.ndarray], share: float, seed: int) -> list[np.ndarray]:
    """Blanks `share` of all (sample, view) pairs, and leaves each sample at least one view."""
    rng = np.random.default_rng(seed)
    size = views[0].shape[0]
    draws = rng.random((len(views), size))
    draws[rng.integers(len(views), size=size), np.arange(size)] = np.inf
    gone = draws < np.sort(draws, axis=None)[round(share * draws.size)]
    return [blanked(view, rows) for view, rows in zip(views, gone, strict=True)]


def trials(
    path: Path, model_name: str, model: Any, share: float, splits: int, results: Path
) -> Iterator[dict[str, float]]:
    lines = results.read_text().splitlines() if results.exists() else []
    done = {tuple(key): scores for key, scores in map(json.loads, lines)}
    data = load_views(path)
    for seed in range(splits):
        key = (path.stem, model_name, share, seed)
        if key not in done:
            views = remove_views(data.views, share, seed)
            split = evaluation.make_split(views, data.labels, seed)
            start = time.process_time()
            fitted = evaluation.fit(model, split)
            done[key] = {"seconds": time.process_time() - start, **evaluation.score(fitted, split)}
            with results.open("a") as file:
                print(json.dumps([key, done[key]]), file=file)
        yield done[key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the .mat files")
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--data", nargs="+", help="file names without .mat; by default the table's")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--results", type=Path, default=Path(".benchmarks/ciml.jsonl"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    names, models, share = TABLES[arguments.table]
    columns = ["accuracy", "precision", "F1", "CKA", "seconds"]
    print("| Data | Model |", " | ".join(columns), "|\n" + "| --- " * (2 + len(columns)) + "|")
    for name in arguments.data or names:
        for model_name, model in models.items():
            path = arguments.folder / f"{name}.mat"
            rows = list(trials(path, model_name, model, share, arguments.splits, arguments.results))
            cells = [evaluation.spread(rows, column) for column in columns]
            print("|", " | ".join([name, model_name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
