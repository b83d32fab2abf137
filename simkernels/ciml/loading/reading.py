"""How a set of files is read, so that a model can read the next ones in the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from simkernels.files.columns import Choices
from simkernels.files.names import key


@dataclass(frozen=True)
class Reading(Choices):
    """The arguments of `load_views`."""

    views: Sequence[str] = ()
    labels: str | Literal[False] | None = None
    mask: str | Literal[False] | None = None
    samples_in: str | None = None
    #: Of each table or array whose columns have no names. In another width, "3" is another column.
    widths: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.samples_in not in (None, "rows", "columns"):
            raise ValueError(
                f"pass samples_in='rows' or samples_in='columns', not {self.samples_in!r}."
            )

    def with_columns_of(self, earlier: Choices, exists: Callable[[str], bool]) -> Self:
        """Adds what was said earlier of each column that exists, unless this says otherwise."""
        spoken = set(map(key, self.titles()))

        def inherited(*titles: str | None) -> list[str]:
            return [
                title for title in titles if title and key(title) not in spoken and exists(title)
            ]

        ids, labels = inherited(earlier.id_column), inherited(earlier.label_column)
        # A column that has lost its role to another is still no feature.
        displaced = (ids if self.id_column else []) + (labels if self.label_column else [])
        return replace(
            self,
            id_column=self.id_column or next(iter(ids), None),
            label_column=self.label_column or next(iter(labels), None),
            ignore_columns=[*self.ignore_columns, *inherited(*earlier.ignore_columns), *displaced],
            feature_columns=[*self.feature_columns, *inherited(*earlier.feature_columns)],
        )

    def with_variables_of(self, earlier: Self, exists: Callable[[str], bool]) -> Self:
        """As `with_columns_of`, for the variables of a file of arrays."""

        def choose(
            own: str | Literal[False] | None, former: str | Literal[False] | None
        ) -> str | Literal[False] | None:
            return former if own is None and (not former or exists(former)) else own

        return replace(
            self,
            views=self.views or earlier.views,
            labels=choose(self.labels, earlier.labels),
            mask=choose(self.mask, earlier.mask),
            samples_in=self.samples_in or earlier.samples_in,
        )
