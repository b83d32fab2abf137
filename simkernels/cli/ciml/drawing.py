"""The pictures of `simkernels ciml evaluate`: the views, and the paper's Figures 2 to 6."""

from __future__ import annotations

import math
import warnings
from itertools import cycle, product
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

from simkernels.ciml import ViewReport
from simkernels.ciml.evaluation import SWEEPS
from simkernels.cli.ciml.study import Study
from simkernels.cli.output import printable
from simkernels.files.arrays import Array
from simkernels.files.atomic import replacing

MOST_POINTS = 3000
MOST_IN_LEGEND = 50
LONGEST_NAME = 40
# In points of accuracy. On a narrower scale of colours, noise would look like an effect.
LEAST_RANGE = 5.0
PLAIN, HARMFUL = "#8fa9c4", "#d1495b"


def save(study: Study, name: str, sweep_splits: int, path: Path) -> None:
    # A label may hold dollar signs, or characters that the font lacks and draws as boxes.
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if name in SWEEPS:
            figure = _sweep(name, study.sweep(name, sweep_splits), sweep_splits)
        elif name == "views":
            figure = _views(study.report)
        else:
            figure = _curves(study.histories) if name == "curves" else _tsne(*study.embedded)
        with replacing(path) as draft:
            figure.savefig(draft, dpi=130)


def _views(report: ViewReport) -> Figure:
    count, places = len(report.names), np.arange(len(report.names))
    names = [f"{n} {printable(name)[:LONGEST_NAME]}" for n, name in enumerate(report.names, 1)]
    side = 0.45 * max(count, 4)
    size = 6.4 + side + 0.08 * max(map(len, names)), 1.3 + side
    figure = Figure(figsize=size, layout="constrained")
    alone, loss, shared = figure.subplots(1, 3, sharey=True, width_ratios=[3, 3, side])
    alone.barh(places, report.alone, 0.6, color=PLAIN)
    for place in np.flatnonzero(~np.isnan(report.alone)):
        alone.text(1.5, place, f"{report.alone[place]:.1f}", va="center")
    alone.axvline(report.accuracy, color="black", linestyle="--", linewidth=1)
    alone.set(title="Accuracy alone", xlabel=f"%; all views, dashed: {report.accuracy:.1f}")
    alone.set(xlim=(0, 102), yticks=places, yticklabels=names)
    colours = [HARMFUL if name in report.harmful else PLAIN for name in report.names]
    loss.barh(places, report.loss, 0.6, xerr=report.error, color=colours)
    loss.axvline(0, color="black", linewidth=0.8)
    loss.set(title="Lost without it", xlabel="points ± standard error")
    loss.use_sticky_edges = False
    for place, name, left_out in zip(places, report.names, report.left_out, strict=True):
        note = "does harm" if name in report.harmful else "left out" if left_out >= 0.5 else ""
        loss.text(0.98, place, note, ha="right", va="center", transform=loss.get_yaxis_transform())
    most = max(1.0, float(np.nan_to_num(report.shared).max()))
    shared.imshow(report.shared, "Blues", vmin=0, vmax=most, aspect="auto")
    for row, column in np.argwhere(~np.isnan(report.shared)):
        bits = report.shared[row, column]
        colour = "white" if bits > 0.6 * most else "black"
        shared.text(column, row, f"{bits:.1f}", ha="center", va="center", color=colour)
    shared.set(title="Bits shared", xlabel="with view", xticks=places, xticklabels=places + 1)
    for panel in (alone, loss):
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("What each view gives, on the test rows", weight="bold")
    return figure


def _curves(histories: list[list[dict[str, float]]]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    for panel, key, scale, label in [
        (loss, "loss", 1, "training"),
        (accuracy, "accuracy", 100, "training, with dropout and mixing"),
        (accuracy, "validation_accuracy", 100, "test, the network alone"),
    ]:
        values = scale * np.array([[record[key] for record in run] for run in histories])
        epochs = np.arange(1, values.shape[1] + 1)
        panel.plot(epochs, values.mean(axis=0), ".-", markersize=3, label=label)
        panel.fill_between(epochs, values.min(axis=0), values.max(axis=0), alpha=0.2)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    loss.set(xlabel="epoch", ylabel="training loss")
    accuracy.set(xlabel="epoch", ylabel="accuracy, %")
    accuracy.legend(frameon=False, loc="lower right")
    figure.suptitle(f"Mean and range over the splits ({len(histories)})", weight="bold")
    return figure


def _sweep(name: str, accuracies: Array, splits: int) -> Figure:
    (down, rows), (across, columns) = SWEEPS[name].items()
    figure = Figure(figsize=(5.6, 4.4), layout="constrained")
    panel = figure.subplots()
    high = accuracies.max()
    low = min(accuracies.min(), high - LEAST_RANGE)
    image = panel.imshow(accuracies, "viridis", vmin=low, vmax=high, origin="lower", aspect="auto")
    for (row, column), value in np.ndenumerate(accuracies):
        colour = "black" if value > (low + high) / 2 else "white"
        panel.text(column, row, f"{value:.1f}", ha="center", va="center", color=colour)
    panel.set_xticks(range(len(columns)), [f"{value:g}" for value in columns])
    panel.set_yticks(range(len(rows)), [f"{value:g}" for value in rows])
    panel.set(xlabel=across, ylabel=down)
    figure.colorbar(image, label="accuracy, %")
    figure.suptitle(f"Test accuracy, mean over the splits ({splits})", weight="bold")
    return figure


def _tsne(z: Array, labels: Array) -> Figure:
    z, labels = z[:MOST_POINTS], labels[:MOST_POINTS]  # A split's rows come shuffled.
    x, y = TSNE(perplexity=min(30, len(z) / 3), random_state=0).fit_transform(z).T
    classes = np.unique(labels)
    columns = math.ceil(len(classes) / 25) if len(classes) <= MOST_IN_LEGEND else 0
    names = [printable(label)[:LONGEST_NAME] for label in classes]
    legend_width = columns * (0.6 + 0.09 * max(map(len, names)))
    figure = Figure(figsize=(6 + legend_width, 6.2), layout="constrained")
    panel = figure.subplots()
    styles = cycle(product("o^sDv", map(colormaps["tab10"], range(10))))
    marks = [
        panel.scatter(
            x[labels == label], y[labels == label], s=14, marker=marker, color=colour, linewidths=0
        )
        for label, (marker, colour) in zip(classes, styles, strict=False)
    ]
    panel.set_axis_off()
    if columns:
        figure.legend(marks, names, loc="outside right center", ncols=columns, frameon=False)
    figure.suptitle(f"t-SNE of Z: {len(z):,} test samples of the first split", weight="bold")
    return figure
