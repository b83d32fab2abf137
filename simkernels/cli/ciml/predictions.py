"""The CSV file of `simkernels ciml predict`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from simkernels.ciml import CIMLClassifier, Views
from simkernels.ciml.inputs import UnmatchedViews
from simkernels.cli.ciml.inputs import as_options
from simkernels.cli.output import STDOUT
from simkernels.cli.spreadsheet import as_text, writing_csv

_HINT = "If the views and their columns are in the order of `fit`, pass --in-order."


def save(classifier: CIMLClassifier, data: Views, in_order: bool, path: Path) -> list[str]:
    """Returns what to tell the user."""
    probabilities = _probabilities(classifier, data, in_order)
    guesses = classifier.classes_[probabilities.argmax(axis=1)]
    ids = range(1, len(guesses) + 1) if data.ids is None else data.ids
    with writing_csv(path) as write:
        write(["id", "label", *(as_text(f"p({c})") for c in classifier.classes_)])
        for id_, guess, row in zip(ids, guesses, probabilities, strict=True):
            write([as_text(id_), as_text(guess), *(f"{p:.6f}" for p in row)])
    notes = [] if path == STDOUT else [f"Saved {len(guesses):,} predictions to {path}."]
    if options := as_options(data.reading):
        notes.append(f"The input was read with {options}.")
    if data.labels is not None:
        # As text, since a file that holds only some of the classes may read as numbers.
        agreement = np.mean(guesses.astype(str) == data.labels.astype(str))
        notes.append(f"{agreement:.1%} of them equal the labels in the input.")
    return notes


def _probabilities(classifier: CIMLClassifier, data: Views, in_order: bool) -> np.ndarray:
    if len(data.views) != len(classifier.layouts_):
        raise ValueError(
            f"The model has {len(classifier.layouts_)} views, but the input has {len(data.views)}. "
            "For a view that all samples lack, pass a file of its header, ids and empty cells."
        )
    if in_order:
        return classifier.predict_proba(replace(data, view_names=[""] * len(data.views)))
    titled = sum(layout.columns is not None for layout in classifier.layouts_)
    if sum(names is not None for names in data.feature_names) < titled:
        raise ValueError(f"The model's columns have names, and not all of these do. {_HINT}")
    try:
        return classifier.predict_proba(data)
    except UnmatchedViews as error:
        raise ValueError(f"{error} {_HINT}" if error.ambiguous else str(error)) from error
