"""The trials of `simkernels ciml evaluate`, and their table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
from rich import box
from rich.progress import track
from rich.table import Table
from sklearn.base import clone

from simkernels.ciml import CIMLClassifier, Views, evaluation
from simkernels.ciml.baselines import MOST_SVM_ROWS, SVM, baselines
from simkernels.cli.output import plain_console, say
from simkernels.files.arrays import Array

_COLUMNS = ("accuracy", "precision", "F1", "CKA")


class Study:
    """One classifier on one data set. `compare` keeps what the pictures need."""

    def __init__(self, classifier: CIMLClassifier, data: Views, seed: int) -> None:
        assert data.labels is not None
        self.classifier, self.seed = classifier, seed
        self.views, self.labels = data.views, data.labels
        self.histories: list[list[dict[str, float]]] = []
        #: Z and the labels of the first split's test samples.
        self.embedded: tuple[Array, Array]

    def compare(self, splits: int, with_baselines: bool, with_ablation: bool) -> None:
        """Prints the scores of every model, all on the same splits."""
        models: dict[str, Any] = {"CIML": self.classifier}
        if with_ablation:
            models |= {name: self._variant(v) for name, v in evaluation.ABLATIONS.items()}
            if self.classifier.sim_loss is not None:
                models["no SIM term"] = self._variant({"sim_loss": None})
        if with_baselines:
            models |= baselines(len(self.labels))
        trials = defaultdict(list)
        for number, name in _progress(list(product(range(splits), models)), "Evaluating"):
            split = self._split(number)
            fitted = evaluation.fit(models[name], split)
            trials[name].append(evaluation.score(fitted, split))
            if name == "CIML":
                self.histories.append(fitted.history_)
                if number == 0:
                    self.embedded = fitted.transform(split.test[0]), split.test[1]
        plain_console().print(_table(trials))
        say(f"In %, mean ± standard deviation. Stratified 80/20 splits: {splits}.")
        say("Precision and F1 are means over the classes.")
        say("CKA is how alike the parts of Z are, from 0 to 1.")
        if with_baselines and SVM not in models:
            say(f"The SVM is left out above {MOST_SVM_ROWS:,} samples.")

    def sweep(self, name: str, splits: int) -> Array:
        """The mean accuracy at each pair of values of the sweep's two settings."""
        grid = evaluation.SWEEPS[name]
        accuracies = []
        cells = list(product(product(*grid.values()), range(splits)))
        for values, number in _progress(cells, name):
            split = self._split(number)
            fitted = evaluation.fit(self._variant(dict(zip(grid, values, strict=True))), split)
            accuracies.append(evaluation.score(fitted, split)["accuracy"])
        means: Array = np.reshape(accuracies, [*map(len, grid.values()), splits]).mean(axis=2)
        return means

    def _split(self, number: int) -> evaluation.Split:
        return evaluation.make_split(self.views, self.labels, self.seed + number)

    def _variant(self, changes: dict[str, Any]) -> Any:
        return clone(self.classifier).set_params(**changes)


def _progress[Item](items: Sequence[Item], title: str) -> Iterable[Item]:
    console = plain_console(stderr=True)
    return track(items, title, console=console, transient=True, disable=not console.is_terminal)


def _table(trials: dict[str, list[dict[str, float]]]) -> Table:
    table = Table("model", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in _COLUMNS:
        table.add_column(column, justify="right", no_wrap=True)
    for name, scores in trials.items():
        table.add_row(name, *(evaluation.spread(scores, column) for column in _COLUMNS))
    return table
