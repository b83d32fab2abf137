"""The demo's picture: the test embeddings of each encoder, side by side."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from sklearn.manifold import TSNE

from simkernels.cli.demo.training import CLASSES, FIRST_RARE, Digits, Outcome
from simkernels.files.atomic import replacing


def save(data: Digits, outcomes: dict[str, Outcome], path: Path) -> None:
    figure = Figure(figsize=(3.6 * len(outcomes), 4.9), layout="constrained")
    labels, sizes = data.test_y.numpy(), data.train_y.bincount().tolist()
    halo = [withStroke(linewidth=3, foreground="white")]
    panels = figure.subplots(1, len(outcomes))
    for panel, (name, outcome) in zip(panels, outcomes.items(), strict=True):
        points = TSNE(max_iter=400, random_state=0).fit_transform(outcome.embeddings.numpy())
        for digit in range(CLASSES):
            own, rare = points[labels == digit], digit >= FIRST_RARE
            panel.scatter(
                *own.T,
                s=24 if rare else 14,
                marker="^" if rare else "o",
                color=colormaps["tab10"](digit),
                edgecolors="black" if rare else "none",
                linewidths=0.3,
                alpha=0.85,
                label=f"{digit} ({sizes[digit]})",
            )
            panel.annotate(
                str(digit),
                tuple(np.median(own, axis=0)),
                xytext=(10, 10),
                textcoords="offset points",
                size=12,
                weight="bold",
                path_effects=halo,
            )
        panel.set_title(
            f"{name}\n{outcome.accuracy:.1%} of all, {outcome.rare_accuracy:.1%} of rare"
        )
        panel.margins(0.1)
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_color("0.8")
    figure.suptitle("Test embeddings after training on long-tailed digits (t-SNE)", weight="bold")
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        title="digit (training images); triangles are the rare classes",
        loc="outside lower center",
        ncols=CLASSES,
        markerscale=1.6,
        handletextpad=0.1,
        frameon=False,
    )
    with replacing(path) as draft:
        figure.savefig(draft, dpi=130)
