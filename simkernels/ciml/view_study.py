"""What each view gives a fitted classifier, measured on rows that it was not fitted on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch

from simkernels.backends import on_backend
from simkernels.ciml import labels, training
from simkernels.ciml.classifier import CIMLClassifier
from simkernels.ciml.samples import Samples
from simkernels.ciml.separation import principal_axes
from simkernels.files.arrays import Array
from simkernels.functions import CovarianceLogDet
from simkernels.measures import total_information

HARM_IN_STANDARD_ERRORS = 2.0
# Two views are compared on their codes' leading directions, as many as the rows can support.
MOST_DIRECTIONS, ROWS_PER_DIRECTION = 16, 5
MOST_COMPARED_ROWS = 10_000
SHUFFLES = 8
# Of a direction's variance. It keeps the information of two equal views finite.
JITTER = 0.01


@dataclass(frozen=True, eq=False)
class ViewReport:
    """Accuracies are in %. A figure that no row could give is NaN."""

    names: list[str]
    accuracy: float  # with every view
    alone: Array  # [V]: the accuracy from that view alone, on the rows that have it
    loss: Array  # [V]: the points lost without it, on the rows that have it and another
    error: Array  # [V]: the standard error of `loss`
    left_out: Array  # [V]: 1 if `fit` left the view out; over several fits, the share that did
    shared: Array  # [V, V]: the bits that two views' codes share, and NaN on the diagonal

    @property
    def harmful(self) -> list[str]:
        """The views without which the accuracy is higher, beyond chance."""
        harms = self.loss < -HARM_IN_STANDARD_ERRORS * self.error
        return [name for name, harm in zip(self.names, harms, strict=True) if harm]

    def notes(self) -> list[str]:
        """A sentence on each view that does harm or is left out."""
        notes = []
        for name, loss, left_out in zip(self.names, self.loss, self.left_out, strict=True):
            if name in self.harmful:
                notes.append(
                    f"{name} does harm: without it, accuracy is {-loss:.1f} points higher."
                )
            if left_out:
                fits = "" if left_out == 1 else f" in {left_out:.0%} of the fits"
                notes.append(f"{name} showed no sign of the label, and was left out{fits}.")
        return notes

    def to_frame(self) -> pd.DataFrame:
        """A row for each view."""
        own = {name: getattr(self, name) for name in ("alone", "loss", "error", "left_out")}
        shared = pd.DataFrame(self.shared, self.names, self.names).add_prefix("bits shared with ")
        return pd.concat([pd.DataFrame(own, self.names), shared], axis=1)

    @classmethod
    def pooled(cls, reports: Sequence[ViewReport], overlap: float) -> ViewReport:
        """Their mean. `overlap` is the share of its rows that one report has of another's."""
        means = {
            name: np.ma.masked_invalid([getattr(report, name) for report in reports])
            .mean(axis=0)
            .filled(np.nan)
            for name in ("alone", "loss", "error", "left_out", "shared")
        }
        means["error"] *= (overlap + (1 - overlap) / len(reports)) ** 0.5
        return cls(reports[0].names, float(np.mean([r.accuracy for r in reports])), **means)


def view_report(classifier: CIMLClassifier, X: Any, y: Any) -> ViewReport:
    """Hides views from a fitted `classifier`, on samples X and labels y that `fit` did not see."""
    views = classifier.lined_up(X)
    predictor = classifier.predictor_
    left_out = predictor.intake.left_out
    samples = replace(predictor.intake, left_out=np.zeros_like(left_out))(views)
    truth = labels.places(y, len(samples), classifier.classes_, "y")

    def hits(shown: Samples) -> Array:
        guesses = predictor.logits(shown.without(left_out[:, None])).argmax(axis=1)
        return np.asarray(100.0 * (guesses == truth))

    with_all, figures = hits(samples), []
    for has, own in zip(samples.present, np.eye(len(views), dtype=bool)[..., None], strict=True):
        has_more = has & (samples.present.sum(axis=0) > 1)
        alone, _ = _mean_and_error(hits(samples.without(~own))[has])
        loss = _mean_and_error((with_all - hits(samples.without(own)))[has_more])
        figures.append([alone, *loss])
    encoded = training.encode(predictor.module, samples[:MOST_COMPARED_ROWS])
    shared = np.full((len(views), len(views)), np.nan)
    for a, b in combinations(range(len(views)), 2):
        both = encoded.present[a] & encoded.present[b]
        shared[a, b] = shared[b, a] = shared_bits(encoded.codes[a, both], encoded.codes[b, both])
    names = [view.name or f"view {number}" for number, view in enumerate(classifier.layouts_, 1)]
    accuracies, losses, errors = np.transpose(figures)
    return ViewReport(
        names, float(with_all.mean()), accuracies, losses, errors, left_out.astype(float), shared
    )


def shared_bits(a: Array, b: Array) -> float:
    """The Gaussian mutual information of paired rows, less what shuffled pairs show by chance."""
    width = min(MOST_DIRECTIONS, len(a) // ROWS_PER_DIRECTION)
    if not width:
        return np.nan
    first, second = (_leading_directions(rows, width) for rows in (a, b))
    rng = np.random.default_rng(0)
    orders = [np.arange(len(a)), *(rng.permutation(len(a)) for _ in range(SHUFFLES))]
    # I = H(a) + H(b) - H(a, b), and a shuffle changes only the last. Each order is one set.
    pairs = torch.from_numpy(np.vstack([np.hstack([first, second[order]]) for order in orders]))
    sets = np.arange(len(orders)).repeat(len(a))
    with on_backend(None):  # These rows are on the host, wherever the network is.
        logdets = total_information(CovarianceLogDet(JITTER), pairs, sets, per_class=True)
    return max(0.0, float(logdets[1:].mean() - logdets[0]) / (2 * np.log(2)))


def _leading_directions(rows: Array, width: int) -> Array:
    centred = rows - rows.mean(axis=0)
    variances, axes = principal_axes(centred)
    return np.asarray(centred @ axes[:, :width] / np.sqrt(variances[:width] + 1e-12))


def _mean_and_error(values: Array) -> tuple[float, float]:
    if not len(values):
        return np.nan, np.nan
    return float(values.mean()), float(values.std() / len(values) ** 0.5)
