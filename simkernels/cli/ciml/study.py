"""The trials of `simkernels ciml evaluate`, and their table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from rich import box
from rich.progress import track
from rich.table import Table
from sklearn.base import clone

from simkernels.ciml import CIMLClassifier, ViewReport, Views, evaluation, view_report
from simkernels.ciml.baselines import MOST_SVM_ROWS, SVM, baselines
from simkernels.cli.output import plain_console, printable, say
from simkernels.files.arrays import Array

_COLUMNS = ("accuracy", "precision", "F1", "confidence", "CKA")
_LONGEST_NAME = 24


class Study:
    """One classifier on one data set. `compare` keeps what the pictures need."""

    def __init__(self, classifier: CIMLClassifier, data: Views, seed: int) -> None:
        assert data.labels is not None
        self.classifier, self.seed = classifier, seed
        self.views, self.labels = data.views, data.labels
        self.view_names = data.view_names
        self.histories: list[list[dict[str, float]]] = []
        #: Z and the labels of the first split's test samples.
        self.embedded: tuple[Array, Array]
        self.report: ViewReport

    def compare(self, splits: int, with_baselines: bool, with_ablation: bool, watch: bool) -> None:
        """Prints every model's scores on the same splits, and what each view gives CIML."""
        models: dict[str, Any] = {"CIML": self.classifier}
        if with_ablation:
            models |= {name: self._variant(v) for name, v in evaluation.ABLATIONS.items()}
            if self.classifier.sim_loss is not None:
                models["no SIM term"] = self._variant({"sim_loss": None})
        if with_baselines:
            models |= baselines(len(self.labels))
        trials, reports = defaultdict(list), []
        for number, name in _progress(list(product(range(splits), models)), "Evaluating"):
            split = self._split(number)
            fitted = evaluation.fit(models[name], split, watch and name == "CIML")
            trials[name].append(evaluation.score(fitted, split))
            if name == "CIML":
                self.histories.append(fitted.history_)
                reports.append(view_report(fitted, *split.test))
                if number == 0:
                    self.embedded = fitted.transform(split.test[0]), split.test[1]
        plain_console().print(_table(trials))
        say(f"In %, mean ± standard deviation. Stratified 80/20 splits: {splits}.")
        say("Precision and F1 are means over the classes.")
        say("Confidence is the mean probability of the predicted class. It should match accuracy.")
        say("CKA is how alike the parts of Z are, from 0 to 1.")
        if with_baselines and SVM not in models:
            say(f"The SVM is left out above {MOST_SVM_ROWS:,} samples.")
        pooled = ViewReport.pooled(reports, evaluation.TEST_SHARE)
        self.report = replace(pooled, names=self.view_names)
        _print_views(self.report)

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


def _print_views(report: ViewReport) -> None:
    console, table = plain_console(), _plain_table("view", ["alone", "lost without it", "shares"])
    for view, name in enumerate(report.names):
        loss = f"{_figure(report.loss[view])} ± {_figure(report.error[view])}"
        shown = printable(name, console.encoding)[:_LONGEST_NAME]
        shared = [f"{other}: {_figure(bits)}" for other, bits in enumerate(report.shared[view], 1)]
        del shared[view]
        table.add_row(f"{view + 1} {shown}", _figure(report.alone[view]), loss, ", ".join(shared))
    table.columns[-1].no_wrap, table.columns[-1].justify = False, "left"
    console.print(table)
    say("On the test rows, with views hidden from the fitted model: the accuracy from one view,")
    say("the points lost without it ± a standard error, and the bits shared with each other view.")
    for note in report.notes() or ["No view was found to do harm."]:
        say(note)


def _figure(value: float) -> str:
    return "-" if np.isnan(value) else f"{value:z.1f}"


def _plain_table(first: str, columns: Sequence[str]) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, justify="right", no_wrap=True)
    return table


def _table(trials: dict[str, list[dict[str, float]]]) -> Table:
    table = _plain_table("model", _COLUMNS)
    for name, scores in trials.items():
        table.add_row(name, *(evaluation.spread(scores, column) for column in _COLUMNS))
    return table
