"""A figure for each of the paper's experiments. Ours is in colour, and the paper's a black ring."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from simkernels.analysis.paper import Compared, Result, Sample, Table

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK = COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7")
RING: dict[str, Any] = {
    "ls": "",
    "marker": "o",
    "ms": 8,
    "mfc": "none",
    "mec": "black",
    "zorder": 3,
}


def draw(name: str, result: Result) -> Figure:
    figure = Figure(figsize=(11, 4.8))
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.08)
    DRAWINGS[name](figure, result)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(result.claim, weight="bold", size=14)
    tables = f"Table{'s' * (len(result.tables) > 1)} {' and '.join(map(str, result.tables))}"
    caveat = ", from a set-up of our own" if result.own_setup else ""
    figure.legend(
        [Line2D([], [], **RING)],
        [f"the paper's values ({tables}). Ours are in colour{caveat}."],
        loc="outside lower center",
        handletextpad=0.1,
        frameon=False,
    )
    return figure


def _curve(panel: Axes, x: Compared, y: Compared, **style: Any) -> None:
    panel.plot(x.ours, y.ours, **{"marker": "o", "ms": 4, **style})
    panel.plot(x.paper, y.paper, **RING)
    panel.grid(color="0.92")


def _sweep(panel: Axes, table: Table, styles: dict[str, dict[str, Any]]) -> None:
    """Columns against the setting that the table varies."""
    settings = np.array(table.settings, float)
    for name, style in styles.items():
        _curve(panel, Compared(settings, settings, ""), table[name], label=name, **style)
    panel.set_xlabel(table.varied)
    panel.legend(frameon=False)


def _tag(
    panel: Axes, text: str, point: tuple[float, float], offset: tuple[int, int], **style: Any
) -> None:
    panel.annotate(
        text, point, offset, textcoords="offset points", ha="center", va="center", **style
    )


def _bars(
    panel: Axes, table: Table, names: Sequence[str], spec: str, colours: Sequence[str]
) -> None:
    """A group of bars for each named column, with a bar for each of the table's rows."""
    count = len(table.settings)
    width = 0.8 / count
    for row, setting in enumerate(table.settings):
        places = np.arange(len(names)) + (row - (count - 1) / 2) * width
        ours, paper = np.array(
            [(table[name].ours[row], table[name].paper[row]) for name in names]
        ).T
        panel.bar(places, ours, 0.92 * width, color=colours[row], label=str(setting))
        panel.plot(places, paper, **RING, clip_on=False)
        for place, value, top in zip(places, ours, np.maximum(ours, paper), strict=True):
            _tag(panel, f"{value:{spec}}", (place, top), (0, 12), color=colours[row], weight="bold")
    panel.set_xticks(range(len(names)), names)
    panel.margins(y=0.12)


def _points(panel: Axes, title: str, sample: Sample, names: Sequence[str]) -> None:
    for label, name in enumerate(names):
        x, y = sample.rows[sample.labels == label].T
        size, alpha = (16, 1.0) if len(x) < 100 else (9, 0.35)  # so that a small class stands out
        panel.scatter(x, y, size, color=COLOURS[label], alpha=alpha, linewidths=0, label=name)
    panel.set_aspect("equal", adjustable="datalim")
    panel.set_title(title)


def _key(panel: Axes, **placement: Any) -> None:
    legend = panel.legend(frameon=False, handletextpad=0.1, **placement)
    for handle in filter(None, legend.legend_handles):
        handle.set(alpha=1, sizes=[36])


def _variance(figure: Figure, result: Result) -> None:
    exact, bounded = figure.subplots(1, 2)
    table = result.tables[2]
    forms: dict[str, dict[str, Any]] = {
        "variance": {"color": BLUE, "lw": 7, "alpha": 0.35, "marker": ""},
        "pairwise form": {"color": BLUE, "marker": ""},
        "shifted graph cut": {"color": ORANGE, "ls": "", "ms": 5},
    }
    _sweep(exact, table, forms)
    exact.set(title="Three forms, one curve", ylabel="sum over classes")
    _sweep(bounded, table, {"variance": {"color": BLUE}, "RBF graph cut": {"color": GREEN}})
    bounded.set(title="RBF follows variance, then saturates", xscale="log", yscale="log")
    ticks = [0.05, 0.1, 0.2, 0.4, 0.8, 2]
    bounded.set_xticks(ticks, map(str, ticks))


def _volume(figure: Figure, result: Result) -> None:
    table, r = result.tables[3], result.tables[4]["r"]
    panels = figure.subplots(1, 2, sharey=True)
    for row, (panel, name) in enumerate(
        zip(panels, ["generalised variance", "variance"], strict=True)
    ):
        x, y = table[name], table["LogDet TI"]
        _curve(panel, x, y, color=COLOURS[row], ls="", ms=5, label="one value of sigma")
        fit = np.polyval(np.polyfit(x.ours, y.ours, 1), x.ours)
        panel.plot(x.ours, fit, color=COLOURS[row], lw=1, label="least-squares line")
        panel.set(xlabel=name, title=f"r = {r.ours[row]:.3f} (paper: {r.paper[row]:.3f})")
        panel.legend(frameon=False, loc="lower right")
    panels[0].set_ylabel("LogDet TI")


def _imbalance(figure: Figure, result: Result) -> None:
    data, shares = figure.subplots(1, 2, width_ratios=[2, 3])
    table = result.tables[5]
    ((title, sample),) = result.samples.items()
    _points(data, title, sample, [str(name) for name in table.settings])
    _key(data, loc="upper left")
    _bars(shares, table, list(table.columns), ".1%", COLOURS)
    shares.set_title("Each class's share of total information")
    shares.yaxis.set_major_formatter(PercentFormatter(1))


def _separation(figure: Figure, result: Result) -> None:
    terms, errors = figure.subplots(1, 2, width_ratios=[3, 2])
    styles: dict[str, dict[str, Any]] = {
        "GCMI": {"color": GREEN},
        "-mean separation": {"color": BLUE, "marker": ""},
        "TI + GCMI": {"color": ORANGE, "ls": "", "ms": 5},
        "weighted TI": {"color": PINK},
    }
    _sweep(terms, result.tables[6], styles)
    terms.set_title("The two terms add up to the blue line")
    terms.yaxis.set_major_formatter(EngFormatter())
    _sweep(errors, result.tables[7], {"error": {"color": ORANGE, "ls": "", "ms": 5}})
    errors.set(title="What is left is float64 rounding", ylabel="|TI + GCMI + mean separation|")
    errors.legend().remove()


def _mahalanobis(figure: Figure, result: Result) -> None:
    figure.set_figheight(6.6)
    panels = figure.subplots(2, 2, width_ratios=[2, 3])
    rows = zip(panels, result.samples.items(), result.tables.values(), ["", "°"], strict=True)
    for (data, curve), (title, sample), table, unit in rows:
        _points(data, title, sample, ["fixed", "moved"])
        _key(data, loc="upper left")
        mi, distance = table.columns.values()
        _curve(curve, distance, mi, color=GREEN)
        for setting, x, y in zip(table.settings, distance.ours, mi.ours, strict=True):
            # The first two points are close.
            offset = (-4, 11) if setting == table.settings[0] else (11, 8)
            _tag(curve, f"{setting}{unit}", (x, y), offset, size=9)
        curve.set(title=f"By {table.varied}", xlabel="Mahalanobis separation", ylabel="LogDetMI")
        curve.margins(0.06, 0.12)


def _overlap(figure: Figure, result: Result) -> None:
    figure.set_size_inches(12, 4.5)
    panels = figure.subplots(1, 4, width_ratios=[3, 3, 2, 2])
    for panel, (title, sample) in zip(panels, result.samples.items(), strict=False):
        _points(panel, title.capitalize(), sample, ["A", "B"])
        _key(panel, loc="center", title="class")
        panel.set(adjustable="box", xlim=(-6.5, 6.5), ylim=(-6.5, 6.5))
    table = result.tables[10]
    for panel, name, ratio in zip(
        panels[2:], table.columns, result.findings.values(), strict=False
    ):
        _bars(panel, table, [name], ".0f", [GREEN, PINK])
        panel.set_xticks([-0.2, 0.2], table.settings, size=9)
        panel.set_title(f"{name}: {ratio.ours:.2f}×\n(paper: {ratio.paper:.2f}×)")


DRAWINGS: dict[str, Callable[[Figure, Result], None]] = {
    "variance": _variance,
    "volume": _volume,
    "imbalance": _imbalance,
    "separation": _separation,
    "mahalanobis": _mahalanobis,
    "overlap": _overlap,
}
