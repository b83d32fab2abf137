"""All that `fit` learns, and the way from checked views to logits and to Z."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from simkernels.ciml import missing, training
from simkernels.ciml.model import CIML
from simkernels.ciml.samples import Samples
from simkernels.ciml.scaling import Scaling, SparseScaling, fit_scaling
from simkernels.ciml.separation import Separation
from simkernels.ciml.training import Encoded
from simkernels.ciml.votes import Votes
from simkernels.files.arrays import Array, Matrix


@dataclass(frozen=True)
class Intake:
    """Scales the views, and decides which of them count."""

    scalings: Sequence[Scaling | SparseScaling]
    never_zero: Array  # [V]: the views in which a row of zeros can only mean that it is missing
    left_out: Array  # [V]: the views that showed no sign of the label

    @classmethod
    def fit(cls, views: Sequence[Matrix], are_sparse: Sequence[bool]) -> Intake:
        scalings = [fit_scaling(*pair) for pair in zip(views, are_sparse, strict=True)]
        # In a single column, 0 is a value like any other.
        never_zero = [view.shape[1] > 1 and not missing.zero_rows(view).any() for view in views]
        return cls(scalings, np.array(never_zero), np.zeros(len(views), bool))

    def __call__(self, views: Sequence[Matrix]) -> Samples:
        pairs = zip(views, self.never_zero, strict=True)
        blank = np.array([missing.zero_rows(view) & never for view, never in pairs])
        present = missing.presence(views)
        scaled = [scaling(view) for scaling, view in zip(self.scalings, views, strict=True)]
        return Samples(scaled, present).without(blank).without(self.left_out[:, None])


@dataclass(frozen=True)
class Refinement:
    """What held-out rows made it possible to add to the network."""

    votes: Votes
    blend: Array  # [3]: the factor of each vote
    separation: Separation


@dataclass(frozen=True)
class Predictor:
    intake: Intake
    module: CIML
    offsets: Array  # [K]: added to the logits, for the classes' weights
    refinement: Refinement | None

    def logits(self, samples: Samples) -> Array:
        def of_piece(piece: Samples, encoded: Encoded) -> Array:
            if self.refinement is None:
                return encoded.logits
            votes = self.refinement.votes
            logits = np.tensordot(self.refinement.blend, votes(piece, encoded), 1)
            # With only views that were left out, a row can go by nothing but the classes' sizes.
            blind = ~piece.present[~self.intake.left_out].any(axis=0)
            logits[blind] = np.log(votes.exemplars.counts.clip(min=1))
            return logits

        return np.asarray(np.concatenate(list(self._each(samples, of_piece))) + self.offsets)

    def z(self, samples: Samples) -> Array:
        def of_piece(piece: Samples, encoded: Encoded) -> Array:
            return encoded.z if self.refinement is None else self.refinement.separation(encoded)

        return np.concatenate(list(self._each(samples, of_piece)), dtype=np.float32)

    def _each(self, samples: Samples, use: Callable[[Samples, Encoded], Array]) -> Iterator[Array]:
        return (use(*piece) for piece in training.encode_in_pieces(self.module, samples))
