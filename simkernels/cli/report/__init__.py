"""`simkernels report`."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from simkernels.cli import reading
from simkernels.cli.output import (
    STDOUT,
    check_outputs,
    naming_options,
    picture_format,
    plain_console,
    say,
)
from simkernels.cli.spreadsheet import writing_csv


def run(
    file: reading.File,
    labels: reading.Labels = None,
    id_column: reading.IdColumn = None,
    label_column: reading.LabelColumn = None,
    variable: reading.Variable = None,
    ignore_column: reading.IgnoreColumns = None,
    feature_column: reading.FeatureColumns = None,
    normalize: Annotated[bool, Option(help="Scale each row to unit length first.")] = False,
    tau: Annotated[float | None, Option(help="By default, the typical class's spread.")] = None,
    top: Annotated[int, Option(min=1, help="How many classes and pairs to list.")] = 20,
    json: Annotated[
        Path | None, Option(help="Save every figure here; - prints them in place of the tables.")
    ] = None,
    rows: Annotated[
        Path | None, Option(help="Save all suspects, duplicates and outliers as CSV; - prints it.")
    ] = None,
    output: Annotated[
        Path | None, Option(help="Where to save the picture.", show_default="NAME.report.png")
    ] = None,
    picture: Annotated[bool, Option(help="Whether to save the picture.")] = True,
) -> None:
    """Find the classes that are confused, and the mislabelled, repeated and outlying rows."""
    from simkernels import checks
    from simkernels.analysis import geometry_report
    from simkernels.cli.report import drawing, tables
    from simkernels.cli.report.named_rows import NamedRows
    from simkernels.files.atomic import replacing
    from simkernels.files.embeddings import read_embeddings
    from simkernels.files.samples import Choices
    from simkernels.files.source import naming

    if json == rows == STDOUT:
        raise ValueError("--json and --rows cannot both be printed. Give one of them a name.")
    if rows and rows.suffix.lower() not in ("", ".csv", ".txt"):
        raise ValueError(f"{rows}: --rows writes CSV, so end its name in .csv.")
    json_to_terminal, rows_to_terminal = json == STDOUT, rows == STDOUT
    json = None if json_to_terminal else json
    output = (output or Path(f"{file.stem}.report.png")) if picture else None
    check_outputs([file, labels], [json, output, None if rows_to_terminal else rows])
    suffix = picture_format(output) if output else ""
    tau = None if tau is None else checks.positive("--tau", tau)
    choices = Choices(id_column, label_column, ignore_column or (), feature_column or ())
    # Opened first, so that a bad path fails before the work, and none is replaced alone.
    with ExitStack() as stack:
        json_draft = json and stack.enter_context(replacing(json))
        picture_draft = output and stack.enter_context(replacing(output))
        write_row = rows and stack.enter_context(writing_csv(rows))
        with naming_options():
            data = read_embeddings(file, labels, variable, choices)
        assert data.labels is not None
        with naming(file):
            report = geometry_report(data.embeddings, data.labels, tau=tau, normalize=normalize)
        named = NamedRows(report, data)
        notes = [data.origin]
        if json_draft:
            json_draft.write_text(report.to_json() + "\n", encoding="utf-8")
            notes.append(f"Saved every figure to {json}")
        if picture_draft:
            caveats = drawing.save(report, picture_draft, suffix)
            notes += [f"Saved the picture to {output}", *caveats]
        if write_row:
            for line in named.lines():
                write_row(line)
            notes += [f"Saved the suspects, duplicates and outliers to {rows}"] * (rows != STDOUT)
    if json_to_terminal:
        typer.echo(report.to_json())
    elif not rows_to_terminal:
        tables.show(report, named, top, plain_console())
    for note in notes:
        say(note, stderr=json_to_terminal or rows_to_terminal)
