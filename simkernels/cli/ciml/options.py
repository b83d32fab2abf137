"""The arguments that the `ciml` commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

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


_TABLES, _ANY, _ARRAYS, _MODEL = "Tables", "Any file", "Files of arrays", "Training"
_FILES = "One file that holds the views, or one file for each view."

Files = Annotated[list[Path], Argument(help=_FILES)]
FilesOrDigits = Annotated[
    list[Path] | None, Argument(help=f"{_FILES} Without any, scikit-learn's digits.")
]
Device = Annotated[str, Option(help="Such as cpu or cuda.")]


@dataclass(frozen=True)
class Training:
    epochs: Annotated[
        int | None, Option(min=1, help="Passes over the training rows.", rich_help_panel=_MODEL)
    ] = None
    seed: Annotated[
        int,
        Option(min=0, max=2**31, help="Fixes the weights and the splits.", rich_help_panel=_MODEL),
    ] = 0
    sim: Annotated[Sim | None, Option(help="Add this loss on Z.", rich_help_panel=_MODEL)] = None
    settings: Annotated[
        list[str] | None,
        Option("--set", help="Any other setting, such as beta4=0.01.", rich_help_panel=_MODEL),
    ] = None
    device: Device = "cpu"


@dataclass(frozen=True)
class Reader:
    id_column: Annotated[
        str | None, Option(help="The column to join on.", rich_help_panel=_TABLES)
    ] = None
    label_column: Annotated[
        str | None, Option(help="The column of classes.", rich_help_panel=_TABLES)
    ] = None
    ignore_column: Annotated[
        list[str] | None,
        Option(help="A column to leave out. Repeat for more.", rich_help_panel=_ANY),
    ] = None
    feature_column: Annotated[
        list[str] | None,
        Option(help="A feature that looks like an id or a label.", rich_help_panel=_ANY),
    ] = None
    views: Annotated[
        list[str] | None,
        Option(help="An array, column or run of views. Repeat for more.", rich_help_panel=_ANY),
    ] = None
    labels: Annotated[
        str | None, Option(help='The variable of classes; "" for none.', rich_help_panel=_ARRAYS)
    ] = None
    mask: Annotated[
        str | None, Option(help='The mask of views present; "" for none.', rich_help_panel=_ARRAYS)
    ] = None
    samples_in: Annotated[
        Orientation | None, Option(help="Which way the views lie.", rich_help_panel=_ARRAYS)
    ] = None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass among the command's parameters, as options."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in fields(group)})
        command(**values)

    flat = [p for name, p in own.items() if name not in groups]
    flat += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return run
