"""From the options to data and a classifier."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import simkernels as sk
from simkernels.ciml import CIMLClassifier, Views, checks, loading
from simkernels.ciml.loading.reading import Reading
from simkernels.cli.ciml.options import Reader, Sim, Training
from simkernels.cli.output import naming_options
from simkernels.files.source import listed

_LOSSES = {
    Sim.graph_cut: sk.GraphCutLoss,
    Sim.facility_location: sk.FacilityLocationLoss,
    Sim.logdet: sk.LogDetLoss,
}
_WITH_OWN_OPTION = {"view_sizes", "epochs", "random_state", "sim_loss", "device", "verbose"}


def read(files: Sequence[Path], options: Reader, earlier: Reading) -> Views:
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
    with naming_options():
        return loading.read(files, given, earlier)


def read_labelled(files: Sequence[Path], options: Reader) -> Views:
    data = read(files, options, Reading())
    if data.labels is None:
        raise ValueError(
            f"{listed(map(str, files))}: no labels were found. Name them with --label-column for "
            "CSV files, or with --labels."
        )
    return data


def describe(data: Views) -> str:
    """What was read, so that the user can see a wrong reading at once."""
    views = []
    for name, view in zip(data.view_names, data.views, strict=True):
        absent = int(np.isnan(view[:, 0]).sum())
        views.append(f"{name} ({view.shape[1]} wide{f', {absent:,} missing' if absent else ''})")
    classes = "" if data.labels is None else f" in {len(np.unique(data.labels)):,} classes"
    return f"{len(data.views[0]):,} samples{classes}; views {listed(views)}."


def classifier(options: Training) -> CIMLClassifier:
    checks.device(options.device)
    sim_loss = _LOSSES[options.sim]() if options.sim else None
    model = CIMLClassifier(device=options.device, sim_loss=sim_loss)
    model.set_params(epochs=options.epochs or model.epochs)
    known = sorted(model.get_params().keys() - _WITH_OWN_OPTION)
    for setting in options.settings or ():
        name, _, text = setting.partition("=")
        if name not in known:
            raise ValueError(f"--set {setting}: the settings are {', '.join(known)}.")
        try:
            model.set_params(**{name: ast.literal_eval(text)})
        except (ValueError, SyntaxError) as error:
            raise ValueError(f"--set {setting}: write a number, or a list as [64,32].") from error
    return model
