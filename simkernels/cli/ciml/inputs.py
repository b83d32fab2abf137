"""From the options to data, and an account of what was read."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from simkernels.ciml import CIMLClassifier, Views, loading
from simkernels.ciml.loading.reading import Reading
from simkernels.cli.ciml.options import Reader
from simkernels.cli.output import naming_options
from simkernels.cli.reading import OPTIONS
from simkernels.files.arrays import row_sums
from simkernels.files.source import listed

_OPTIONS = OPTIONS | {
    "views": "--views NAME",
    "labels": "--labels NAME",
    "no_labels": '--labels ""',
    "mask": "--mask NAME",
    "no_mask": '--mask ""',
    "rows": "--samples-in rows",
    "columns": "--samples-in columns",
}


def read_labelled(files: Sequence[Path], options: Reader) -> Views:
    if options.labels and Path(options.labels).is_file() and Path(options.labels).suffix:
        raise ValueError(
            "--labels names a column or a variable. List a file of labels with the rest."
        )
    data, paths = _read(files, options, None), listed(map(str, files))
    if data.labels is None:
        raise ValueError(
            f"{paths}: no labels were found. Name them with --label-column, or give their column "
            "the header `label`."
        )
    if len(data.views) < 2:
        raise ValueError(
            f"{paths}: CIML needs at least two views, but this is one. Give each view a file, or "
            "name each numbered run of columns, such as a0, a1, ..., with --views."
        )
    return data


def read_like_fit(files: Sequence[Path], options: Reader, classifier: CIMLClassifier) -> Views:
    """A column that the model learnt from is a feature, however it looks in the new files."""
    features = list(classifier.reading_.feature_columns)
    for layout in classifier.layouts_:
        features += [name for name, count in Counter(layout.columns).items() if count == 1]
    return _read(files, options, replace(classifier.reading_, feature_columns=features))


def _read(files: Sequence[Path], options: Reader, earlier: Reading | None) -> Views:
    given = Reading(
        id_column=options.id_column,
        label_column=options.label_column,
        ignore_columns=options.ignore_column or (),
        feature_columns=options.feature_column or (),
        views=options.views or (),
        labels=False if options.labels == "" else options.labels,
        mask=False if options.mask == "" else options.mask,
        samples_in=options.samples_in,
    )
    with naming_options(_OPTIONS):
        return loading.read(files, given, earlier)


def describe(data: Views) -> str:
    """What was read, so that the user can see a wrong reading at once."""
    views = []
    for name, view in zip(data.view_names, data.views, strict=True):
        absent = int(np.isnan(row_sums(view)).sum())
        views.append(f"{name} ({view.shape[1]} wide{f', {absent:,} missing' if absent else ''})")
    classes = "" if data.labels is None else f" in {len(np.unique(data.labels)):,} classes"
    return f"{data.views[0].shape[0]:,} samples{classes}; views {listed(views)}."


def as_options(reading: Reading) -> str:
    """Those that change what is read, so that the user sees which came from `fit`."""
    values = {
        "--id-column": [reading.id_column],
        "--label-column": [reading.label_column],
        "--ignore-column": reading.ignore_columns,
        "--views": reading.views,
        "--labels": [reading.labels],
        "--mask": [reading.mask],
        "--samples-in": [reading.samples_in],
    }
    pairs = [(option, v or "") for option, given in values.items() for v in given if v is not None]
    return " ".join(map(shlex.join, pairs))
