"""How a set of files was read, so that a model can read the next ones in the same way."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from simkernels.files import parts, variables
from simkernels.files.formats import Content
from simkernels.files.names import key
from simkernels.files.roles import offers
from simkernels.files.samples import Choices
from simkernels.files.tables import Table


@dataclass(frozen=True)
class Reading(Choices):
    #: Of each table, array or vector whose columns have no names. "3" holds only for that width.
    widths: dict[str, int] = field(default_factory=dict)

    def following(self, earlier: Self, contents: Collection[Content]) -> Self:
        """Adds what was said earlier, if these files have the layout that it was said of."""

        def exists(title: str) -> bool:
            return any(offers(content, title) for content in contents)

        def inherited(*titles: str | None) -> list[str]:
            spoken = set(map(key, self.titles()))
            return [t for t in titles if t and key(t) not in spoken and exists(t)]

        def chosen(own: Any, former: Any) -> Any:
            return former if own is None and (not former or exists(former)) else own

        splitting = self if self.views else earlier
        files = [parts.split(c, splitting)[0] for c in contents if not isinstance(c, Table)]
        arrays = {name: array for file in files for name, array in file.items()}
        sides = {n: _sides(arrays[n].shape, w) for n, w in earlier.widths.items() if n in arrays}
        bare = [len(c.columns) for c in contents if isinstance(c, Table) and not c.has_header]
        vectors = set(filter(exists, earlier.widths)).difference(arrays)  # columns of a table
        others = [w for n, w in earlier.widths.items() if not sides.get(n) and n not in vectors]
        named = {name for wanted in self.views for name in variables.members(arrays, wanted)}
        has_id = self.id_column or not earlier.id_column or exists(earlier.id_column)
        if not has_id or sorted(bare) != sorted(others) or named not in (set(), set(sides)):
            return self
        ids, labels = inherited(earlier.id_column), inherited(earlier.label_column)
        # A column that has lost its role to another is still no feature.
        displaced = (ids if self.id_column else []) + (labels if self.label else [])
        # With the labels gone, it is the widths that show which way the views lie.
        side = set.intersection(*sides.values()) if sides else set()
        return replace(
            self,
            id_column=self.id_column or next(iter(ids), None),
            label_column=self.label_column or (None if self.labels else next(iter(labels), None)),
            ignore_columns=[*self.ignore_columns, *inherited(*earlier.ignore_columns), *displaced],
            feature_columns=[*self.feature_columns, *inherited(*earlier.feature_columns)],
            views=self.views or earlier.views,
            labels=self.labels if self.label_column else chosen(self.labels, earlier.labels),
            mask=chosen(self.mask, earlier.mask),
            samples_in=self.samples_in or (side.pop() if len(side) == 1 else earlier.samples_in),
        )

    def widen(self, table: Table) -> None:
        """A column of vectors that every sample lacks has no cell to show its width."""
        for name, width in self.widths.items():
            if (column := table.find(name)) and column.kind == "empty":
                column.kind, column.block = "vectors", np.full((len(column.cells), width), np.nan)


def _sides(shape: Sequence[int], width: int) -> set[str]:
    """Where the samples may be in an array of this shape, if its view is this wide."""
    widths = {"rows": math.prod(shape[1:]), "columns": math.prod(shape[:-1])}
    return {side for side in widths if widths[side] == width}
