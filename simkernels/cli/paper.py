"""`simkernels paper`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from simkernels.cli.output import make_folder, plain_console, say
from simkernels.files.atomic import replacing

if TYPE_CHECKING:
    from simkernels.analysis import paper


def run(
    experiment: Annotated[
        str | None,
        typer.Argument(
            help="One of variance, volume, imbalance, separation, mahalanobis, overlap. All six if "
            "left out."
        ),
    ] = None,
    output: Annotated[Path, typer.Option(help="The directory for the figures.")] = Path(),
    seed: Annotated[int, typer.Option(min=0, help="Fixes the synthetic data.")] = 0,
) -> None:
    """Run the paper's experiments, print our numbers beside its own, and save a figure of each."""
    from simkernels.analysis import paper
    from simkernels.cli import paper_figures

    names = paper.EXPERIMENTS if experiment is None else [paper.check_experiment(experiment)]
    make_folder(output)
    console = plain_console()
    console.print(f'The experiments of "{paper.TITLE}".')
    console.print("Each of our numbers is followed by the paper's, in parentheses.")
    for name in names:
        result = paper.run_experiment(name, seed)
        console.line()
        console.rule(Text(f"{paper.EXPERIMENTS.index(name) + 1}. {name}", "bold"), align="left")
        show(result, console)
        path = output / f"paper-{name}.png"
        with replacing(path) as temporary:
            paper_figures.draw(name, result).savefig(temporary, dpi=130)
        say(f"Saved {path}")


def show(result: paper.Result, console: Console) -> None:
    console.print(f"{result.claim}.", style="bold")
    origin = "our own" if result.own_setup else "recovered from the paper's numbers"
    console.print(f"Set-up ({origin}): {result.setup}")
    for number, table in result.tables.items():
        grid = _grid(number, table, stacked=False)
        unlimited = console.options.update_width(1000)
        if console.measure(grid, options=unlimited).maximum > console.width:
            grid = _grid(number, table, stacked=True)
        console.print("", grid)
    for label, (ours, theirs, spec) in result.findings.items():
        console.print(Text.assemble(f"{label}: {ours:{spec}} ", (f"({theirs:{spec}})", "dim")))
    if result.note:
        console.print(result.note)


def _grid(number: int, table: paper.Table, stacked: bool) -> Table:
    grid = Table(table.varied, title=f"Table {number}", title_justify="left", box=box.ROUNDED)
    for heading in table.columns:
        grid.add_column(heading, justify="right", overflow="fold")
    columns = [_cells(column, stacked) for column in table.columns.values()]
    for setting, *cells in zip(table.settings, *columns, strict=True):
        grid.add_row(str(setting), *cells)
    return grid


def _cells(column: paper.Compared, stacked: bool) -> list[Text]:
    """The paper's number goes beside ours, or below it where the terminal is too narrow."""
    theirs = [f"({value:{column.spec}})" for value in column.paper]
    width = max(map(len, theirs))
    return [
        Text.assemble(f"{ours:{column.spec}}", "\n" if stacked else " ", (text.rjust(width), "dim"))
        for ours, text in zip(column.ours, theirs, strict=True)
    ]
