"""The steps of `fit`: a rehearsal that holds rows out, and then the training on all rows.

A network fits its own training rows almost perfectly, so they cannot show how sure it should be,
which views help, or on what the views agree. The rehearsal finds those few numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from scipy.sparse import csr_array, issparse

from simkernels.ciml import missing, training
from simkernels.ciml.linear import Linear
from simkernels.ciml.model import CIML
from simkernels.ciml.predictor import Intake, Predictor, Refinement
from simkernels.ciml.samples import Samples
from simkernels.ciml.scaling import is_mostly_zeros
from simkernels.ciml.separation import Separation, choose_ranks
from simkernels.ciml.training import Encoded, Recipe
from simkernels.ciml.votes import Exemplars, Votes, fit_blend, log_losses
from simkernels.ciml.weights import separated
from simkernels.files.arrays import Array, Matrix

# Fewer rows would settle nothing, and more would only cost memory.
FEWEST_HELD_OUT, MOST_HELD_OUT = 8, 10_000
MOST_EXEMPLARS = 10_000
# In standard errors: a view stays if it tells of the label alone, or if the others need it.
LEAST_SKILL, LEAST_HELP = 2.5, 2.0
# It also stays if it beats so many shuffles of the labels, on up to so many rows.
SHUFFLES, MOST_SHUFFLED_ROWS = 100, 1000
# Of the epochs: how long the rehearsal goes on once views are left out, to get used to that.
ADAPTING_SHARE = 0.25
# With more rows, the network and the exemplars are right more often without getting surer. The
# linear vote on sparse views gets surer than it should. Both go as this power of the rows.
SURENESS_POWER = 1 / 3


@dataclass(frozen=True)
class Labelled:
    views: list[Matrix]
    labels: Array  # [n], from 0
    weights: Array  # [n], positive

    def __getitem__(self, rows: Array) -> Labelled:
        return Labelled([view[rows] for view in self.views], self.labels[rows], self.weights[rows])


@dataclass(frozen=True)
class Trainer:
    build: Callable[[Intake], CIML]
    device: torch.device
    recipe: Recipe
    verbose: bool

    def new_network(self, intake: Intake) -> CIML:
        training.reserve(lambda: self.build(intake), self.device)
        return self.build(intake).to(self.device)

    def epochs(
        self, title: str, module: CIML, samples: Samples, data: Labelled, share: float = 1.0
    ) -> Iterator[dict[str, float]]:
        recipe = replace(self.recipe, epochs=math.ceil(share * self.recipe.epochs))
        records = training.train(module, samples, data.labels, data.weights, recipe)
        if self.verbose:
            return iter(track(records, title, recipe.epochs, console=Console(stderr=True)))
        return records


def fit(
    data: Labelled,
    classes: int,
    holdout: float,
    trainer: Trainer,
    watched: tuple[list[Matrix], Array] | None,
) -> tuple[Predictor, list[dict[str, float]]]:
    """Also returns each epoch's record, with the accuracy on the `watched` views and labels."""
    weights, offsets = separated(data.weights, data.labels, classes)
    data = replace(data, weights=weights)
    are_sparse = [is_mostly_zeros(view) for view in data.views]
    intake = Intake.fit(data.views, are_sparse)
    firsts, findings = _first_copies(data), None
    is_held, is_first = _hold_out(data, holdout, firsts), firsts == np.arange(len(firsts))
    if (is_held & is_first).sum() >= FEWEST_HELD_OUT:
        # Copies add weight, and no evidence.
        merged = replace(data, weights=np.bincount(firsts, data.weights, len(firsts)))
        is_telling = partial(_tells_classes_apart, intake, data, np.flatnonzero(is_first))
        findings = _rehearse(
            data[~is_held], merged[is_held & is_first], are_sparse, trainer, is_telling
        )
        intake = replace(intake, left_out=findings.left_out)

    samples, module, history = intake(data.views), trainer.new_network(intake), []
    shown = None if watched is None else (intake(watched[0]), watched[1])
    for record in trainer.epochs("Training", module, samples, data):
        if shown is not None:
            guesses = training.encode(module, shown[0]).logits.argmax(axis=1)
            record["validation_accuracy"] = float(np.mean(guesses == shown[1]))
        history.append(record)

    refinement = None
    if findings is not None:
        votes, (exemplars, _) = _fit_votes(module, samples, data)
        widths = module.common_dim, module.unique_dim
        separation = Separation.fit(exemplars, widths, findings.ranks)
        refinement = Refinement(votes, findings.blend, separation)
    return Predictor(intake, module.eval(), offsets, refinement), history


def _first_copies(data: Labelled) -> Array:
    """[n]: the first row with the same values and label as each, as oversampling makes them."""
    random, keys = np.random.default_rng(0), [data.labels]
    for view in data.views:
        direction = random.standard_normal(view.shape[1])
        # Unlike BLAS, einsum rounds every row alike.
        key = view @ direction if issparse(view) else np.einsum("ij,j", view, direction)
        keys.append(np.nan_to_num(key, nan=np.inf))
    _, firsts, groups = np.unique(np.transpose(keys), True, True, axis=0)
    return np.asarray(firsts[groups])


def _hold_out(data: Labelled, share: float, firsts: Array) -> Array:
    """[n] bool: that share of each class, where copies go together.

    Every class and every view keeps a row to train on.
    """
    rows = len(data.labels)
    order = torch.randperm(rows).numpy()
    order = order[data.labels[order].argsort(kind="stable")]
    passed = np.floor(np.arange(rows + 1) * min(share, MOST_HELD_OUT / rows))
    held = np.zeros(rows, bool)
    held[order] = np.diff(passed) > 0
    held = held[firsts]
    bare = np.bincount(data.labels, ~held)[data.labels] == 0
    held[np.flatnonzero(bare)[np.unique(data.labels[bare], return_index=True)[1]]] = False
    for has in missing.presence(data.views):
        held[has.argmax()] &= (has & ~held).any()
    return np.asarray(np.bincount(firsts, ~held)[firsts] == 0)


def _fit_votes(
    module: CIML, samples: Samples, data: Labelled
) -> tuple[Votes, tuple[Encoded, Array]]:
    """The votes, and their exemplars with the labels. A light row is less likely to be one."""
    chances = data.weights.clip(max=1)
    chances *= min(1, MOST_EXEMPLARS / chances.sum())
    margins = chances - torch.rand(len(chances), dtype=torch.float64).numpy()
    chosen = margins > 0
    likeliest_first = np.argsort(-margins)
    chosen[likeliest_first[np.unique(data.labels[likeliest_first], return_index=True)[1]]] = True
    exemplars = training.encode(module, samples[chosen]), data.labels[chosen]
    linear = Linear.fit(samples, data.labels, data.weights, module.n_classes)
    return Votes(Exemplars.fit(*exemplars, module.n_classes), linear), exemplars


@dataclass(frozen=True)
class _Findings:
    left_out: Array  # [V]
    blend: Array  # [3]
    ranks: list[int]  # of each part


def _rehearse(
    data: Labelled,
    held: Labelled,
    are_sparse: list[bool],
    trainer: Trainer,
    is_telling: Callable[[int], bool],
) -> _Findings:
    intake = Intake.fit(data.views, are_sparse)
    module = trainer.new_network(intake)

    def run(intake: Intake, title: str, share: float) -> _Trial:
        samples = intake(data.views)
        list(trainer.epochs(title, module, samples, data, share))
        sparse_share = float(np.mean(are_sparse, where=~intake.left_out))
        return _Trial(module, (samples, data), (intake(held.views), held), sparse_share)

    trial = run(intake, "Rehearsing", 1.0)
    skilled = _skills(trial.exemplars, trial.held_out) >= LEAST_SKILL
    useless = [
        skilled.any() and not (own or trial.needs(view) or is_telling(view))
        for view, own in enumerate(skilled)
    ]
    if any(useless):
        trial = run(replace(intake, left_out=np.array(useless)), "Adapting", ADAPTING_SHARE)
    widths = module.common_dim, module.unique_dim
    ranks = choose_ranks(trial.exemplars, trial.held_out, widths)
    growth = 1 + len(held.labels) / len(data.labels)
    powers = SURENESS_POWER * np.array([1, 1, -trial.sparse_share])
    return _Findings(np.array(useless), trial.blend * growth**powers, ranks)


class _Trial:
    """The rehearsal's network with its votes, on the held-out rows."""

    def __init__(
        self,
        module: CIML,
        known: tuple[Samples, Labelled],
        held: tuple[Samples, Labelled],
        sparse_share: float,
    ) -> None:
        self.module, (self.samples, self.held), self.sparse_share = module, held, sparse_share
        self.votes, self.exemplars = _fit_votes(module, *known)
        encoded = training.encode(module, self.samples)
        self.held_out = encoded, self.held.labels
        votes = self.votes(self.samples, encoded)
        self.blend = fit_blend(votes, self.held.labels, self.held.weights, sparse_share)

    def needs(self, view: int) -> bool:
        """Whether the loss rises, beyond chance, when the rows swap that view among themselves."""
        views, order = list(self.samples.views), np.arange(len(self.samples))
        owners = np.flatnonzero(self.samples.present[view])
        order[owners] = owners[torch.randperm(len(owners)).numpy()]
        views[view] = views[view][order]
        rises = self._losses(replace(self.samples, views=views)) - self._losses(self.samples)
        return bool(rises.sum() > LEAST_HELP * rises.std() * len(rises) ** 0.5)

    def _losses(self, samples: Samples) -> Array:
        votes = self.votes(samples, training.encode(self.module, samples))
        return log_losses(np.tensordot(self.blend, votes, 1), self.held.labels)


def _tells_classes_apart(intake: Intake, data: Labelled, rows: Array, view: int) -> bool:
    """Whether the view's class means lie further apart than under every shuffle of the labels.

    It takes all rows, where the held-out ones of a small set are too few to show a modest skill.
    """
    random = np.random.default_rng(0)
    rows = random.permutation(rows[missing.presence(data.views)[view, rows]])[:MOST_SHUFFLED_ROWS]
    values, labels = intake.scalings[view](data.views[view][rows]), data.labels[rows]
    shares, starts = np.bincount(labels) ** 0.5, np.arange(len(rows) + 1)

    def scatter(classes: Array) -> float:
        sums = csr_array((1 / shares[classes], classes, starts)).T @ values
        return float((sums * sums).sum())

    found = scatter(labels)
    return all(found > scatter(random.permutation(labels)) for _ in range(SHUFFLES))


def _skills(known: tuple[Encoded, Array], held_out: tuple[Encoded, Array]) -> Array:
    """[V]: how much nearer held-out codes lie to their own class's mean than to a random row's.

    It is in standard errors, and infinite for a view that too few held-out rows have.
    """
    (old, old_labels), (new, new_labels) = known, held_out
    skills = np.full(len(new.present), np.inf)
    for view in np.flatnonzero(new.present.sum(axis=1) >= FEWEST_HELD_OUT):
        means = np.zeros((max(old_labels.max(), new_labels.max()) + 1, old.codes.shape[2]))
        for label in np.unique(old_labels[old.present[view]]):
            means[label] = old.codes[view, old.present[view] & (old_labels == label)].mean(axis=0)
        a, b = new.codes[view, new.present[view]], means[new_labels[new.present[view]]]
        a, b = a - a.mean(axis=0), b - b.mean(axis=0)
        # The exact variance of the sum over all orders of the labels.
        variance = np.vdot(a.T @ a, b.T @ b) / (len(a) - 1)
        skills[view] = np.vdot(a, b) / np.sqrt(variance) if variance > 1e-12 else 0
    return skills
