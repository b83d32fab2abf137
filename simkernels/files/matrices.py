"""The columns of an array. They have no names, so a user calls the third of `X` `X:3`."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from simkernels.files.arrays import Array
from simkernels.files.columns import Choices
from simkernels.files.doubts import doubtful_column


def places(titles: Sequence[str], name: str, width: int) -> set[int]:
    """The columns of this array that the titles name, from 0."""
    found = (re.fullmatch(rf"{re.escape(name)}:(\d+)", title) for title in titles)
    return {int(match[1]) - 1 for match in found if match} & set(range(width))


def names_columns(title: str, widths: Mapping[str, int], choices: Choices) -> bool:
    """Whether it names a column of these arrays, or vouches for all the columns of one."""
    whole_array = title in widths and title in choices.feature_columns
    return whole_array or any(places([title], name, width) for name, width in widths.items())


def features(
    name: str, matrix: Array, labels: Array | None, choices: Choices, lacks_label: bool = False
) -> Array:
    """[n, d] less the ignored columns, refused if one of the rest looks like an id or a label."""
    width = matrix.shape[1]
    ignored = places(choices.ignore_columns, name, width)
    kept = [place for place in range(width) if place not in ignored]
    if not kept:
        raise ValueError(f"ignore_columns leaves no column of {name}.")
    matrix = np.take(matrix, kept, axis=1) if ignored else matrix
    if name in choices.feature_columns:
        return matrix
    named = places(choices.feature_columns, name, width)
    vouched = {place for place, column in enumerate(kept) if column in named}
    titles = [f"{name}:{place + 1}" for place in kept]
    if doubt := doubtful_column(matrix, labels, vouched, titles, lacks_label=lacks_label):
        raise ValueError(
            f"column {titles[doubt[0]]!r} may not be a feature: {doubt[1]}. Name it with "
            f"ignore_columns, or if it is a feature, with feature_columns."
        )
    return matrix
