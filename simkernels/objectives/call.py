"""A loss's arguments as the user gave them, and how its sets of rows are compared."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from simkernels import checks
from simkernels.batch import (
    IGNORED_LABEL,
    Groups,
    Integers,
    Labels,
    is_text,
    refuse_capture,
    sample_labels,
)

#: The first set has the rows i. The columns j are all sets ("within"), the other sets ("across"),
#: or keys and then negatives ("paired"), where key i is the one positive of row i.
type Pairing = Literal["within", "across", "paired"]

_NAMES = (("embeddings", "labels"), ("ref_emb", "ref_labels"))


class Shard(NamedTuple):
    """One process's place in a call whose rows are divided. By default it is the only one."""

    place: int = 0
    size: int = 1
    add_up: Callable[[Tensor], object] = id  # sums over the shards, in place
    classes: Groups | None = None  # of the rows i of all shards
    has_peers: bool = False  # whether the second half of the sets is the other shards' rows


class Call(NamedTuple):
    sets: Sequence[Tensor]  # each [N, d] or [B, views, d]
    labels: Sequence[Labels | None]  # one for each set
    pairing: Pairing = "within"
    temperature: Tensor | None = None  # or tau, where that is a tensor
    shard: Shard | None = None

    @property
    def inputs(self) -> Sequence[Tensor]:
        """All that may need a gradient."""
        return self.sets if self.temperature is None else [*self.sets, self.temperature]

    def check(self) -> None:
        """Reads no tensor, so torch.compile can trace it."""
        if self.pairing == "paired":
            checks.pairs(*self.sets)
            return
        checks.embeddings(self.sets[0])
        if self.pairing == "across":
            checks.reference(self.sets[0], self.sets[1], *self.labels)

    def ids(self, sets: Sequence[Tensor], lasting: bool = False) -> list[Integers]:
        """Each set's checked class numbers, one for each sample, on the host."""
        refuse_capture(sets[0])
        if self.pairing == "paired":
            pairs = np.arange(sets[0].shape[0])
            return [pairs, pairs, *(np.full(z.shape[0], -1) for z in sets[2:])]
        ids = [
            sample_labels(z.shape, labels, lasting=lasting or len(sets) > 1, names=_NAMES[at > 0])
            for at, (z, labels) in enumerate(zip(sets, self.labels, strict=True))
        ]
        is_mixed = self.pairing == "across" and is_text(self.labels[0]) != is_text(self.labels[1])
        if is_mixed and all((side != IGNORED_LABEL).any() for side in ids[:2]):
            raise TypeError(
                "labels and ref_labels must both be numbers or both be names, or no class would "
                "be on both sides."
            )
        return ids
