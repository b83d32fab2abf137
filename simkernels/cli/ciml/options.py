"""The arguments that the `ciml` commands share."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Orientation(StrEnum):
    rows = "rows"
    columns = "columns"


class Sim(StrEnum):
    graph_cut = "graph-cut"
    facility_location = "facility-location"
    logdet = "logdet"


class Sweep(StrEnum):
    compression = "compression"
    weights = "weights"
    dimensions = "dimensions"


_CSV, _ARRAYS, _MODEL = "CSV files", ".mat and .npz files", "Training"
_FILES = "One .mat or .npz file, or one CSV file for each view."

Files = Annotated[list[Path], Argument(help=_FILES)]
FilesOrDigits = Annotated[
    list[Path] | None, Argument(help=f"{_FILES} Without any, scikit-learn's digits.")
]
IdColumn = Annotated[str | None, Option(help="The column to join on.", rich_help_panel=_CSV)]
LabelColumn = Annotated[str | None, Option(help="The column of classes.", rich_help_panel=_CSV)]
IgnoreColumns = Annotated[
    list[str] | None,
    Option(help="A column to leave out. Repeat for more.", rich_help_panel="Any file"),
]
FeatureColumns = Annotated[
    list[str] | None,
    Option(help="A feature that looks like an id or a label.", rich_help_panel="Any file"),
]
ViewVariables = Annotated[
    list[str] | None,
    Option(help="A variable that holds views. Repeat for more.", rich_help_panel=_ARRAYS),
]
LabelVariable = Annotated[
    str | None, Option(help='The variable of classes; "" for none.', rich_help_panel=_ARRAYS)
]
MaskVariable = Annotated[
    str | None, Option(help='The mask of views present; "" for none.', rich_help_panel=_ARRAYS)
]
SamplesIn = Annotated[
    Orientation | None, Option(help="Which way the views lie.", rich_help_panel=_ARRAYS)
]
Epochs = Annotated[
    int | None, Option(min=1, help="Passes over the training rows.", rich_help_panel=_MODEL)
]
Seed = Annotated[
    int, Option(min=0, max=2**31, help="Fixes the weights and the splits.", rich_help_panel=_MODEL)
]
SimTerm = Annotated[Sim | None, Option(help="Add this loss on Z.", rich_help_panel=_MODEL)]
Settings = Annotated[
    list[str] | None,
    Option("--set", help="Any other setting, such as beta4=0.01.", rich_help_panel=_MODEL),
]
Device = Annotated[str, Option(help="Such as cpu or cuda.")]
