"""The report in the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from simkernels.analysis.report import COLLAPSED, ENGULFED, LOOSE, RARE
from simkernels.analysis.report.result import FEW_ROWS, OVERLAPS, GeometryReport, crowding_limit
from simkernels.cli.output import printable
from simkernels.cli.report.named_rows import NamedRows

_LISTED_ROWS, _LISTED_GROUPS, _ROWS_OF_A_GROUP = 10, 4, 3
_TEXT_COLUMNS, _LONGEST_TEXT = 3, 80
_KEY = f"""\
spread    radius over the typical class's; collapsed under {COLLAPSED}, loose over {LOOSE}
dims      how many directions it varies in
crowding  share of its rows that a classifier gives to other classes, of which
          the neighbour takes most; crowded over {{limit:.0%}}, or if it takes most of
          the neighbour's rows and all their overlaps pass {ENGULFED}
rare      under {RARE:.0%} of the mean number of rows
confused  the rows of each class that go to the other
overlap   from 0, far apart, to 1, not told apart
~ and -   under {FEW_ROWS} rows: the figure is rough (~), or cannot be had (-)
row       counts from 0; --rows FILE saves all suspects, duplicates and outliers"""


def headline(report: GeometryReport) -> str:
    return (
        f"{report.rows:,} rows of width {report.width} in {len(report.classes):,} classes; "
        f"tau = {report.tau:.4g}"
    )


def show(report: GeometryReport, named: NamedRows, top: int, console: Console) -> None:
    size = len(report.classes)
    console.print(headline(report), style="bold")
    if report.ignored_rows:
        console.print(f"Left out: {report.ignored_rows:,} rows labelled -100")
    ranked = report.ranked_classes()
    for finding in ("collapsed", "loose", "rare", "crowded"):
        labels = [printable(c.label, console.encoding) for c in ranked if finding in c.findings]
        worst = ": " * bool(labels) + ", ".join(labels[:4]) + ", ..." * (len(labels) > 4)
        console.print(f"{len(labels):,} {finding}{worst}")
    differing = sum(map(named.labels_differ, named.duplicates))
    console.print(_counted(named.suspects, "suspect label"))
    console.print(
        f"{_counted(named.duplicates, 'group')} of duplicates, {differing:,} with mixed labels"
    )
    console.print(_counted(named.outliers, "outlier"))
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
    _table(
        console,
        f"Classes that most need a look{_part(classes, size)}",
        titles,
        range(1, 5),
        classes,
    )

    pairs = [
        (
            pair.first,
            pair.second,
            "{:,} + {:,}".format(*pair.confused),
            *(_figure(getattr(pair, name), "{:.2f}", pair.few_rows) for name in OVERLAPS),
        )
        for pair in report.ranked_pairs(top, by="confusion")
    ]
    titles = ["class", "and class", "confused", *(name.replace("_", " ") for name in OVERLAPS)]
    heading = f"Pairs most confused{_part(pairs, size * (size - 1) // 2)}"
    _table(console, heading, titles, range(2, 6), pairs)
    _show_rows(named, top, console)
    key = _KEY.format(limit=crowding_limit(report.confusion))
    console.print(key, "", sep="\n", style="dim", soft_wrap=True)


def _show_rows(named: NamedRows, top: int, console: Console) -> None:
    count, shown = min(top, _LISTED_ROWS), len(named.id_titles) + _TEXT_COLUMNS
    names = [*named.id_titles, *named.texts][:shown]

    def about(row: int) -> list[str]:
        return [_cut(cell) for cell in named.about(row)[:shown]]

    lines: list[tuple[object, ...]]
    if suspects := named.suspects[:count]:
        lines = [(s.row, f"{s.score:.2f}", s.label, s.suggested, *about(s.row)) for s in suspects]
        heading = f"Rows most likely mislabelled{_part(suspects, len(named.suspects))}"
        _table(console, heading, ["row", "score", "label", "suggested", *names], range(2), lines)
    if groups := named.duplicates[: min(top, _LISTED_GROUPS)]:
        lines = []
        for group in groups:
            title = f"{len(group):,} rows" + ", labels differ" * named.labels_differ(group)
            for place, row in enumerate(named.examples(group, _ROWS_OF_A_GROUP)):
                lines.append(("" if place else title, row, named.label(row), *about(row)))
        heading = (
            f"Groups of rows that are equal or nearly so{_part(groups, len(named.duplicates))}"
        )
        _table(console, heading, ["group", "row", "label", *names], range(1, 2), lines)
    if outliers := named.outliers[:count]:
        lines = [(o.row, f"{o.score:.2f}x", o.label, *about(o.row)) for o in outliers]
        heading = f"Rows far from every other{_part(outliers, len(named.outliers))}"
        _table(console, heading, ["row", "distance", "label", *names], range(2), lines)


def shortened(text: object, longest: int) -> str:
    """Without its middle if it is long, since names often differ only at one end."""
    text, half = printable(text), longest // 2
    return text if len(text) <= longest else f"{text[:half]}…{text[1 - half :]}"


def _cut(cell: object) -> str:
    """A sentence loses its end, and a path or an id its middle."""
    text = printable(cell)
    is_long_sentence = len(text) > _LONGEST_TEXT and " " in text
    return f"{text[: _LONGEST_TEXT - 1]}…" if is_long_sentence else shortened(text, _LONGEST_TEXT)


def _part(listed: Sized, total: int) -> str:
    return f" ({len(listed)} of {total:,})"


def _counted(things: Sized, noun: str) -> str:
    return f"{len(things):,} {noun}" + "s" * (len(things) != 1)


def _figure(value: float | None, form: str, rough: bool) -> str:
    return "-" if value is None else "~" * rough + form.format(value)


def _table(
    console: Console,
    heading: str,
    titles: Sequence[str],
    numeric: range,
    rows: Sequence[Iterable[object]],
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, title in enumerate(titles):
        is_number = place in numeric
        table.add_column(
            Text(printable(title, console.encoding)),
            justify="right" if is_number else "left",
            no_wrap=is_number,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(printable(cell, console.encoding)) for cell in row))
    console.print(heading, style="bold")
    console.print(table, "")
