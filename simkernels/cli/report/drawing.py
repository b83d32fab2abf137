"""The report's picture: which classes are taken for which, each class's figures, and the pairs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from simkernels.analysis.report import COLLAPSED, LOOSE, RARE
from simkernels.analysis.report.result import (
    FEW_ROWS,
    OVERLAPS,
    ClassFigures,
    GeometryReport,
    PairFigures,
    crowding_limit,
)
from simkernels.batch import Floats, Integers
from simkernels.cli.report.tables import headline, shortened

NAMED_CLASSES, NAMED_PAIRS = 60, 12
_LONGEST_NAME = 32
_ROOMY = 20  # classes
_DEEP = 0.6  # of the darkest red
_PLAIN, _FOUND, _DARK = "#8fa9c4", "#d1495b", "#35506e"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A label may hold dollar signs.
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_BARS = {
    "crowding": ("Crowding, and the neighbour", {"crowded"}),
    "count": ("Rows", {"rare"}),
    "relative_spread": ("Relative spread", {"collapsed", "loose"}),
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
    size, pairs = len(report.classes), report.ranked_pairs(NAMED_CLASSES, by="confusion")
    chosen = _confused_together(report, _worth_naming(report, pairs))
    classes, pairs = [report.classes[index] for index in chosen], pairs[:NAMED_PAIRS]
    margin = 0.07 * max(len(_name(figures)) for figures in classes)
    side = max(0.18 * len(chosen), min(0.6 * len(chosen), 5), 2.5)
    heights = [
        side + margin * (1 + (len(chosen) > _ROOMY)) + 1.1,
        1 + 0.2 * len(pairs),
        *[2.2] * (size > len(chosen)),
    ]
    widths = [side, 2.6 + 1.5 * margin, 1.4, 1.4]
    figure = Figure((max(sum(widths) + margin + 1, 11), sum(heights) + 0.5), layout="constrained")
    figure.suptitle(headline(report), size=14, weight="bold")
    parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    key = f"Red: a finding. Dashed: its threshold. ~ and pale: under {FEW_ROWS} rows, so rough."
    parts[0].suptitle(f"The {len(chosen)} classes that most need a look. " * len(heights[2:]) + key)
    matrix, *panels = parts[0].subplots(1, 4, width_ratios=widths)
    _confusion(matrix, _shares(report, chosen), classes)
    _figures(panels, report, classes)
    _pairs(parts[1], pairs)
    if size > len(chosen):
        parts[2].suptitle(f"All {size:,} classes, sorted by each figure")
        _figures(parts[2].subplots(1, 3), report, report.classes)
    return figure


def _worth_naming(report: GeometryReport, pairs: Sequence[PairFigures]) -> Integers:
    """Half are from the pairs most confused. The rest most need a look, or are their neighbours."""
    labels = [label for pair in pairs for label in (pair.first, pair.second)]
    labels = list(dict.fromkeys(labels))[: NAMED_CLASSES // 2]
    labels += [label for c in report.ranked_classes() for label in (c.label, c.neighbour)]
    indices = {label: index for index, label in enumerate(report)}
    return np.array([indices[label] for label in dict.fromkeys(labels)][:NAMED_CLASSES])


def _shares(report: GeometryReport, chosen: Integers) -> Floats:
    rows = report.confusion[chosen]
    shares: Floats = rows[:, chosen] / rows.sum(axis=1, keepdims=True)
    return shares


def _confused_together(report: GeometryReport, chosen: Integers) -> Integers:
    shares = _shares(report, chosen)
    overlaps = np.nan_to_num(report.covariance[np.ix_(chosen, chosen)])
    distances = squareform(3 - np.sqrt(shares + shares.T) - overlaps / 2, checks=False)
    order: Integers = chosen[leaves_list(linkage(distances, "average", optimal_ordering=True))]
    return order


def _confusion(panel: Axes, shares: Floats, classes: Sequence[ClassFigures]) -> None:
    size, is_rough = len(classes), np.array([figures.few_rows for figures in classes])
    lost = shares * (1 - np.eye(size))
    # The few rows of a small class make large shares, which must not set the scale.
    darkest = np.clip(lost[~is_rough].max(initial=0), 0.1, 0.25)
    depths = (lost / darkest).clip(max=1) * np.where(is_rough, 0.3, 1)[:, None]
    colours = colormaps["Reds"](0.9 * depths)
    colours[lost == 0] = 1
    colours[np.diag_indices(size)] = 0.86, 0.89, 0.93, 1
    panel.imshow(colours, interpolation="nearest", aspect="auto")
    is_roomy = size <= _ROOMY
    is_written = (shares >= (0.005 if is_roomy else 0.05)) | np.eye(size, dtype=bool)
    for own, other in np.argwhere(is_written).tolist():
        ink = "0.45" if own == other else "white" if depths[own, other] > _DEEP else "black"
        text = f"{100 * shares[own, other]:.0f}"
        style: dict[str, Any] = {"color": ink, "size": 9 if is_roomy else 6.5, "in_layout": False}
        panel.text(other, own, text, ha="center", va="center_baseline", **style)
    panel.set_xticks(range(size), [_name(figures) for figures in classes], rotation=90)
    _name_rows(panel, classes)
    # The eye cannot follow a long column down to its name.
    panel.tick_params(top=not is_roomy, labeltop=not is_roomy)
    for tick, taken in zip(panel.xaxis.get_major_ticks(), depths.max(axis=0), strict=True):
        for name in (tick.label1, tick.label2):
            name.set(weight="bold" if taken > _DEEP else "normal")
    for lines in (panel.hlines, panel.vlines):
        lines(np.arange(size + 1) - 0.5, -0.5, size - 0.5, color="0.88", lw=0.4)
    panel.set(xlim=(-0.5, size - 0.5), ylim=(size - 0.5, -0.5))
    panel.set(title="Where a classifier puts each class's rows, in %", ylabel="labelled")
    panel.set_xlabel("taken for")


def _figures(
    panels: Sequence[Axes], report: GeometryReport, classes: Sequence[ClassFigures]
) -> None:
    named = len(classes) <= NAMED_CLASSES
    mean_count = report.rows / len(report.classes)
    limits = [crowding_limit(report.confusion)], [RARE * mean_count], [COLLAPSED, LOOSE]
    for panel, (field, (heading, findings)), lines in zip(
        panels, _BARS.items(), limits, strict=True
    ):
        values = np.array([getattr(figures, field) for figures in classes], float)
        found = np.array([bool(findings.intersection(figures.findings)) for figures in classes])
        for line in lines:
            (panel.axvline if named else panel.axhline)(
                line, color="0.4", ls="--", lw=0.7, zorder=0
            )
        if named:
            _named_bars(panel, report, classes, values, found, field)
        else:
            order = np.argsort(-values)
            panel.stairs(np.nan_to_num(values[order]), fill=True, color=_PLAIN)
            # One class in a thousand is too thin a bar to see.
            places = np.flatnonzero(found[order])
            panel.plot(places + 0.5, values[order][places], ".", color=_FOUND, ms=4)
            panel.margins(x=0.02)
        if field == "crowding":
            (panel.xaxis if named else panel.yaxis).set_major_formatter(PercentFormatter(1, 0))
        panel.set_title(heading if named else heading.partition(",")[0])


def _named_bars(
    panel: Axes,
    report: GeometryReport,
    classes: Sequence[ClassFigures],
    values: Floats,
    found: NDArray[np.bool_],
    field: str,
) -> None:
    colours = [
        (_FOUND if is_found else _PLAIN, 0.4 if figures.few_rows else 1)
        for is_found, figures in zip(found, classes, strict=True)
    ]
    bars = panel.barh(range(len(classes)), np.nan_to_num(values), color=colours)
    texts = []
    for figures, value in zip(classes, values, strict=True):
        taken = report.pair(figures.label, figures.neighbour).confused[0] / figures.count
        neighbour = f" ({taken:.0%} to {shortened(figures.neighbour, _LONGEST_NAME)})" * bool(taken)
        forms = {
            "count": f"{value:,.0f}",
            "relative_spread": f"{value:.2f}",
            "crowding": f"{value:.0%}{neighbour}",
        }
        texts.append("too few rows" if math.isnan(value) else forms[field])
    for text, is_found in zip(panel.bar_label(bars, texts, padding=3, size=8), found, strict=True):
        text.set_color(_FOUND if is_found else "black")  # The bar may be too short to see.
        text.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 0.5})
    panel.set(yticks=[], ylim=(len(classes) - 0.5, -0.5))
    panel.margins(x=0.25)
    if field == "crowding":
        panel.set(xticks=[0, 0.5, 1], xlim=(0, max(0.55, 1.5 * np.nan_to_num(values).max())))
        _name_rows(panel, classes)


def _name_rows(panel: Axes, classes: Sequence[ClassFigures]) -> None:
    panel.set_yticks(range(len(classes)), [_name(figures) for figures in classes])
    for text, figures in zip(panel.get_yticklabels(), classes, strict=True):
        if "crowded" in figures.findings:
            text.set(color=_FOUND, weight="bold")


def _pairs(part: SubFigure, pairs: Sequence[PairFigures]) -> None:
    if not pairs:
        return
    counts, overlaps = part.subplots(1, 2, sharey=True)
    places = range(len(pairs))
    forth, back = np.array([pair.confused for pair in pairs]).T
    counts.barh(places, forth, color=_DARK, label="first taken for second")
    bars = counts.barh(places, back, left=forth, color=_PLAIN, label="second taken for first")
    counts.bar_label(bars, ["{:,} + {:,}".format(*p.confused) for p in pairs], padding=3, size=8)
    names = [" ↔ ".join(shortened(c, _LONGEST_NAME) for c in (p.first, p.second)) for p in pairs]
    counts.set_yticks(places, names)
    counts.set(ylim=(len(pairs) - 0.4, -0.6), xlim=(0, 1 + 1.25 * max(forth + back)))
    counts.xaxis.set_major_locator(MaxNLocator(integer=True))
    counts.set_title("The pairs that exchange the most rows")
    for name, marker in zip(OVERLAPS, "os^", strict=True):
        values = [getattr(pair, name) for pair in pairs]
        overlaps.plot(values, places, marker, ms=5, label=name.replace("_", " "), clip_on=False)
    overlaps.set(title="Their overlaps: 1 is not told apart", xlim=(0, 1))
    overlaps.grid(axis="y", color="0.9")
    for panel in (counts, overlaps):
        panel.legend(
            loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=2, ncols=3, frameon=False
        )


def _name(figures: ClassFigures) -> str:
    return shortened(figures.label, _LONGEST_NAME) + " ~" * figures.few_rows
