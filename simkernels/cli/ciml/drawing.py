"""The pictures of `simkernels ciml evaluate`: the paper's Figures 2 to 6, on the user's data."""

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


def save(study: Study, name: str, sweep_splits: int, path: Path) -> None:
    # A label may hold dollar signs, or characters that the font lacks and draws as boxes.
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if name in SWEEPS:
            figure = _sweep(name, study.sweep(name, sweep_splits), sweep_splits)
        else:
            figure = _curves(study.histories) if name == "curves" else _tsne(*study.embedded)
        with replacing(path) as draft:
            figure.savefig(draft, dpi=130)


def _curves(histories: list[list[dict[str, float]]]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    for panel, key, scale, label in [
        (loss, "loss", 1, "training"),
        (accuracy, "accuracy", 100, "training, with dropout"),
        (accuracy, "validation_accuracy", 100, "test"),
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
