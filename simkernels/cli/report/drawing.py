"""The report's picture. It names a few classes, and with many it adds an overview of all."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import PercentFormatter
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from simkernels.analysis.report import COLLAPSED, CROWDED, LOOSE, RARE
from simkernels.analysis.report.result import FEW_ROWS, OVERLAPS, ClassFigures, GeometryReport
from simkernels.batch import Floats, Integers
from simkernels.cli.output import printable
from simkernels.cli.report.tables import headline

NAMED_CLASSES = 30
_MOST_CELLS = 200  # along a heat map's side, so that each is at least two pixels wide
_LONGEST_NAME = 32
_PLAIN, _FOUND = "#8fa9c4", "#d1495b"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A label may hold dollar signs.
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_BARS = {
    "count": ("Rows", {"rare"}),
    "relative_spread": ("Spread, as a multiple of the typical class's", {"collapsed", "loose"}),
    "crowding": ("Crowding, and the neighbour", {"crowded"}),
}


def save(report: GeometryReport, path: Path, format: str) -> list[str]:
    """Returns what the user should know about the saved picture."""
    with rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _draw(report).savefig(path, format=format, dpi=110)
    if format != "svg" and any("missing from" in str(warning.message) for warning in caught):
        return ["Its font lacks some of the labels' characters. An .svg picture shows them."]
    return []


def _draw(report: GeometryReport) -> Figure:
    size = len(report.classes)
    named = min(size, NAMED_CLASSES)
    longest = max(len(_name(figures)) for figures in report.classes)
    heights = [1.3 + 0.16 * named, 4.6 + 0.06 * longest, *([2.4, 5.0] if size > named else [])]
    figure = Figure(figsize=(15 + 0.06 * longest, sum(heights) + 0.5), layout="constrained")
    figure.suptitle(headline(report), size=14, weight="bold")
    parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    ranked, order = report.ranked_classes(), _similar_together(report)
    if size == named:
        _bars(parts[0], report, ranked, "Classes")
        _heat_maps(parts[1], report, order, "Overlap of each pair")
        return figure
    _bars(parts[0], report, ranked[:named], f"The {named} classes that most need a look")
    pairs = report.ranked_pairs(named**2)
    leaders = list(dict.fromkeys(label for p in pairs for label in (p.first, p.second)))[:named]
    chosen = np.array([index for index in order if report.classes[index].label in leaders], int)
    title = f"The {len(chosen)} classes in the pairs that overlap most"
    _heat_maps(parts[1], report, chosen if len(chosen) else order[:named], title)
    _bars(parts[2], report, ranked, f"All {size:,} classes, sorted by each figure")
    _heat_maps(parts[3], report, order, f"All {size:,} classes, similar ones together")
    return figure


def _bars(
    part: SubFigure, report: GeometryReport, classes: Sequence[ClassFigures], title: str
) -> None:
    named = len(classes) <= NAMED_CLASSES
    key = f"red: a finding; dashed: its threshold; hatched or ~: under {FEW_ROWS} rows, so rough"
    part.suptitle(f"{title}  ({key})" if named else title, size=11)
    limits = [RARE * report.rows / len(report.classes)], [COLLAPSED, LOOSE], [CROWDED]
    panels = part.subplots(1, 3, sharey=named)
    for panel, (field, (heading, findings)), lines in zip(
        panels, _BARS.items(), limits, strict=True
    ):
        values = np.array([getattr(figures, field) for figures in classes], float)
        found = np.array([bool(findings.intersection(figures.findings)) for figures in classes])
        if named:
            _named_bars(panel, classes, values, found, field)
        else:
            order = np.argsort(-values)
            panel.stairs(np.nan_to_num(values[order]), fill=True, color=_PLAIN)
            # One class in a thousand is too thin a bar to see.
            places = np.flatnonzero(found[order])
            panel.plot(places + 0.5, values[order][places], ".", color=_FOUND, ms=4)
            panel.margins(x=0.02)
        for line in lines:
            (panel.axvline if named else panel.axhline)(
                line, color="0.4", ls="--", lw=0.7, zorder=0
            )
        if field == "crowding":
            (panel.xaxis if named else panel.yaxis).set_major_formatter(PercentFormatter(1, 0))
        panel.set_title(heading)


def _named_bars(
    panel: Axes, classes: Sequence[ClassFigures], values: Floats, found: Floats, field: str
) -> None:
    places = range(len(classes))
    colours = [_FOUND if is_found else _PLAIN for is_found in found]
    bars = panel.barh(places, np.nan_to_num(values), color=colours, edgecolor="white", lw=0)
    texts = []
    for bar, figures, value in zip(bars, classes, values, strict=True):
        if figures.few_rows and field != "count":
            bar.set_hatch("////")
        forms = {
            "count": f"{value:,.0f}",
            "relative_spread": f"{value:.2f}",
            "crowding": f"{value:.0%}, {_shortened(figures.neighbour)}",
        }
        texts.append("too few rows" if math.isnan(value) else forms[field])
    for text in panel.bar_label(bars, texts, padding=3, size=8):
        text.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 0.5})
    panel.set_yticks(places, [_name(figures) for figures in classes])
    panel.set_ylim(len(classes) - 0.4, -0.6)
    panel.margins(x=0.12)
    panel.set_xlim(0, 1 if field == "crowding" else None)


def _heat_maps(part: SubFigure, report: GeometryReport, chosen: Integers, title: str) -> None:
    block = math.ceil(len(chosen) / _MOST_CELLS)
    pooling = f"  (each cell is the largest of {block} × {block} pairs)" if block > 1 else ""
    part.suptitle(title + pooling, size=11)
    panels = part.subplots(1, 3, sharey=True)
    scale = PowerNorm(0.6, 0, 1)  # Most overlaps are small, and should still differ in colour.
    colours = colormaps["YlOrRd"].with_extremes(bad="0.85")
    for panel, name in zip(panels, OVERLAPS, strict=True):
        overlaps = getattr(report, name)[np.ix_(chosen, chosen)]
        np.fill_diagonal(overlaps, np.nan)
        starts = np.arange(0, len(chosen), block)
        cells = np.fmax.reduceat(np.fmax.reduceat(overlaps, starts, 0), starts, 1)
        image = panel.imshow(cells, colours, scale, interpolation="nearest", aspect="auto")
        panel.set(title=f"By {name.replace('_', ' ')}", xticks=[], yticks=[])
    if len(chosen) <= NAMED_CLASSES:
        names = [_name(report.classes[index]) for index in chosen]
        for panel in panels:
            panel.set_xticks(range(len(chosen)), names, rotation=90, size=8)
        panels[0].set_yticks(range(len(chosen)), names, size=8)
    part.colorbar(image, ax=panels, label="overlap: 1 is not told apart", aspect=30, pad=0.01)


def _similar_together(report: GeometryReport) -> Integers:
    overlaps = np.nan_to_num(np.mean([getattr(report, name) for name in OVERLAPS], axis=0))
    order: Integers = leaves_list(linkage(squareform(1 - overlaps, checks=False), "average"))
    return order


def _name(figures: ClassFigures) -> str:
    return _shortened(figures.label) + " ~" * figures.few_rows


def _shortened(label: object) -> str:
    """Without its middle if it is long, since labels often differ only at one end."""
    text, half = printable(label), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[:half]}…{text[1 - half :]}"
