"""Which columns of a table are its ids, its labels and its views."""

from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd

from simkernels.files import names
from simkernels.files.arrays import is_whole
from simkernels.files.cells import entries, typed_labels
from simkernels.files.formats import plain_name
from simkernels.files.samples import Choices, Purpose, Samples, View, array_view
from simkernels.files.source import Refusal
from simkernels.files.tables import Table

ALL_NUMBERS = "*"
_LONG_RUN = 8  # columns. A shorter one, such as q1 to q3, may be a few of a table's measurements


def free_columns(table: Table, choices: Choices) -> list[int]:
    """Those of which the user has said nothing."""
    return sorted(set(table.titles) - set(map(table.find, choices.titles())))


def is_id(table: Table, column: int) -> bool:
    if table.is_named(column, "id") or not table.is_named(column, names.ID):
        return table.is_named(column, "id")
    # A refractive index has fractions, and a name that many rows share is a label.
    cells = table.frame[column]
    return table.kinds[column] in ("whole", "text") and cells.nunique() > cells.count() / 2


def could_be_id(table: Table, column: int) -> bool:
    """Whether it tells the rows apart, and is no measurement."""
    is_code = table.kinds[column] == "text" or table.is_named(column, names.ANY_ID)
    has_other_role = table.is_named(column, f"{names.REMARK}|{names.LABEL}")
    return is_code and not has_other_role and table.is_key(column)


def possible_ids(table: Table, choices: Choices) -> dict[int, set[str]]:
    """The cells of each column that may be the id. The likeliest is first."""
    found = [c for c in free_columns(table, choices) if is_id(table, c) or could_be_id(table, c)]
    found.sort(key=lambda c: (table.is_named(c, "id"), is_id(table, c)), reverse=True)
    found.sort(key=lambda c: table.is_named(c, names.UNNAMED))
    if choices.id_column:  # Under another name, numbers could match those ids by chance.
        given = table.find(choices.id_column)
        found = table.of_kind(found, "text") if given is None else [given]
    return {column: set(table.text(column)) for column in found}


def number_keys(table: Table, choices: Choices) -> dict[frozenset[int], pd.Series]:
    """Each column that has another whole number in each row, under the set of them."""
    found = table.of_kind(free_columns(table, choices), "whole") if len(table.frame) > 2 else []
    found = [
        c for c in found if table.is_key(c) and not table.is_named(c, f"{names.UNNAMED}|[0-9]+")
    ]
    return {frozenset(table.frame[c]): table.frame[c].rename(table.titles[c]) for c in found}


def is_called(title: str, name: str) -> bool:
    """A numbered run goes by the name of its first column, with or without the number."""
    return names.key(name) in map(names.key, [title, names.stem(title).strip("_ .-")])


def table_samples(
    path: Path, table: Table, id_: int | None, choices: Choices, purpose: Purpose
) -> Samples:
    titles, kinds = table.titles, table.kinds
    free = [column for column in free_columns(table, choices) if column != id_]
    free = [c for c in free if not (kinds[c] == "whole" and table.is_named(c, names.UNNAMED))]
    # Among views, numbers under a name such as `index` may be a feature: doubted, not dropped.
    free = [c for c in free if not is_id(table, c) or (purpose == "views" and kinds[c] != "text")]
    found = _label_columns(path, table, free, choices, purpose)
    vouched = [c for c in map(table.find, choices.feature_columns) if c is not None]
    rest = sorted({*free, *vouched} - {*found})
    if purpose == "views" and not choices.views:
        groups = _all_groups(table, rest)
    else:
        groups = [] if purpose == "labels" else _embeddings(table, rest, choices.views)
    if purpose == "embeddings" and groups and kinds[groups[0][0]] != "vectors":
        groups[0] += sorted({*vouched} - {*groups[0]})
    file = Samples(path, table.frame.index.to_numpy(), table.span, [])
    for group in groups:
        own = [titles[column] for column in group]
        if kinds[group[0]] == "vectors":
            file.views.append(array_view(path, own[0], table.vectors(group[0]), choices))
        else:
            name = own[0] if len(groups) > 1 else plain_name(path).stem
            file.views.append(View(path, name, table.numbers(group), own, bool(table.header)))
    unused = set(titles).difference(*groups)
    # An empty column is for samples that are yet to be classified.
    if found and choices.labels is not False and (kinds[found[0]], purpose) != ("empty", "views"):
        typed = np.array([normalize("NFC", cell) for cell in table.text(found[0])], str)
        file.labels = typed_labels(typed, lambda row: table.cell(row, found[0]))
        file.label_title, unused = titles[found[0]], unused - {found[0]}
    if id_ is not None:
        file.ids, file.id_title = table.text(id_), titles[id_]
    file.unused = [titles[column] for column in sorted(unused)]
    others = sorted(unused - {id_, *found, *map(table.find, choices.ignore_columns)})
    texts = [c for c in others if kinds[c] == "text" or table.is_named(c, ".* id")]
    file.texts = {titles[column]: table.text(column) for column in texts}
    return file


def _label_columns(
    path: Path, table: Table, free: list[int], choices: Choices, purpose: Purpose
) -> list[int]:
    """Where no name marks the labels, they are the only column, or the only words that repeat."""
    if choices.label:
        return [column for column in [table.find(choices.label)] if column is not None]
    named = [column for column in free if table.is_named(column, names.LABEL)]
    if len(named) > 1 and choices.labels is not False:
        raise Refusal(f"the labels could be any of {table.listed(named)}.", "Pass {label_column}.")
    if named or choices.labels is False:
        return named
    found = [c for c in table.of_kind(free, "text") if table.frame[c].dropna().duplicated().any()]
    if purpose == "views":
        return free if len(free) == 1 and (found or names.means(names.Y, path.stem)) else []
    if purpose == "labels":
        others = [column for column in free if len(free) == 1 or not could_be_id(table, column)]
        found = others if len(others) == 1 else found
    return found if len(found) == 1 and not table.is_named(found[0], names.BOOKKEEPING) else []


def _all_groups(table: Table, rest: list[int]) -> list[list[int]]:
    """Each column of vectors is a view, and so are the other columns together."""
    numbers = table.of_kind(rest, "whole", "fractions")
    words = table.of_kind(rest, "text", "objects", "empty")
    words = [column for column in words if not table.is_named(column, names.REMARK)]
    # With no value at all, the view is missing for every sample.
    if words and (numbers or table.of_kind(words, "text", "objects")):
        advice = "Name it with {id_column}, {label_column} or {ignore_columns}."
        raise Refusal(f"column {table.listed(words)} holds no numbers.", advice)
    return list(filter(None, [*([c] for c in table.of_kind(rest, "vectors")), numbers or words]))


def _embeddings(table: Table, rest: list[int], wanted: Sequence[str]) -> list[list[int]]:
    """The columns of vectors and the numbered runs that are wanted, or else the only one."""
    numbers, runs = table.of_kind(rest, "whole", "fractions"), dict[str, list[int]]()
    for column in sorted(rest, key=lambda c: names.natural(table.titles[c])):
        if (stem := names.stem(table.titles[column])) != table.titles[column] and table.header:
            runs.setdefault(stem, []).append(column)
    shortest = 1 if wanted else max(3, min(_LONG_RUN, len(numbers) // 2 + 1))
    found = [[column] for column in table.of_kind(rest, "vectors")]
    found += [r for r in runs.values() if len(table.of_kind(r, "whole", "fractions")) >= shortest]
    if ALL_NUMBERS in wanted or not found:
        return [numbers] if numbers else []
    if wanted:
        return [run for name in wanted for run in found if is_called(table.titles[run[0]], name)]
    # Beside an embedding, lists of whole numbers are its tokens.
    found = [group for group in found if _has_fractions(table, group)] or found
    if len(found) > 1:
        cause = f"the embeddings could be any of {table.listed(group[0] for group in found)}."
        raise Refusal(cause, "Name one with {views}, or pass it '*' for all the numbers.")
    return found


def _has_fractions(table: Table, group: list[int]) -> bool:
    if table.kinds[group[0]] != "vectors":
        return bool(table.of_kind(group, "fractions"))
    return not is_whole(np.array(entries(table.frame[group[0]].dropna().iloc[0])[:3], float))
