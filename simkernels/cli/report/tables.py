"""The report in the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from simkernels.analysis.report import COLLAPSED, CROWDED, ENGULFED, LOOSE, RARE
from simkernels.analysis.report.neighbours import SHOWN
from simkernels.analysis.report.result import FEW_ROWS, OVERLAPS, GeometryReport
from simkernels.cli.output import printable

_KEY = f"""\
spread    radius over the typical class's; collapsed under {COLLAPSED}, loose over {LOOSE}
dims      how many directions it varies in
crowding  share of its rows that lie nearer to another class, when each class
          shows {SHOWN} rows; crowded over {CROWDED:.0%}, or if all its overlaps
          with the neighbour pass {ENGULFED}
rare      under {RARE:.0%} of the mean number of rows
overlap   from 0, far apart, to 1, not told apart
~ and -   under {FEW_ROWS} rows: the figure is rough (~), or cannot be had (-)"""


def headline(report: GeometryReport) -> str:
    return (
        f"{report.rows:,} rows of width {report.width} in {len(report.classes):,} classes; "
        f"tau = {report.tau:.4g}"
    )


def show(report: GeometryReport, top: int, console: Console) -> None:
    size = len(report.classes)
    console.print(headline(report), style="bold")
    if report.ignored_rows:
        console.print(f"Left out: {report.ignored_rows:,} rows labelled -100")
    ranked = report.ranked_classes()
    for finding in ("collapsed", "loose", "rare", "crowded"):
        labels = [printable(c.label, console.encoding) for c in ranked if finding in c.findings]
        worst = ": " * bool(labels) + ", ".join(labels[:4]) + ", ..." * (len(labels) > 4)
        console.print(f"{len(labels):,} {finding}{worst}")
    console.print()

    classes = [
        (
            c.label,
            f"{c.count:,}",
            _figure(c.relative_spread, "{:.2f}x", c.few_rows),
            _figure(c.dimensions, "{:.1f}", c.few_rows),
            _figure(c.crowding, "{:.0%}", c.few_rows),
            c.neighbour,
            ", ".join(c.findings),
        )
        for c in ranked[:top]
    ]
    titles = ["class", "rows", "spread", "dims", "crowding", "neighbour", "findings"]
    _table(console, "Classes that most need a look", size, titles, range(1, 5), classes)

    pairs = [
        (
            pair.first,
            pair.second,
            "{:,} + {:,}".format(*pair.counts),
            *(_figure(getattr(pair, name), "{:.2f}", pair.few_rows) for name in OVERLAPS),
        )
        for pair in report.ranked_pairs(top)
    ]
    titles = ["class", "and class", "rows", *(name.replace("_", " ") for name in OVERLAPS)]
    _table(console, "Pairs that overlap most", size * (size - 1) // 2, titles, range(2, 6), pairs)
    console.print(_KEY, "", sep="\n", style="dim", soft_wrap=True)


def _figure(value: float | None, form: str, rough: bool) -> str:
    return "-" if value is None else "~" * rough + form.format(value)


def _table(
    console: Console,
    heading: str,
    total: int,
    titles: Sequence[str],
    numeric: range,
    rows: Sequence[Iterable[object]],
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, title in enumerate(titles):
        is_number = place in numeric
        table.add_column(
            title, justify="right" if is_number else "left", no_wrap=is_number, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell, console.encoding)) for cell in row))
    console.print(f"{heading} ({len(rows)} of {total:,})", style="bold")
    console.print(table, "")
