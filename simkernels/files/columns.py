"""Which columns of a table are its labels and its views."""

from collections.abc import Sequence
from itertools import chain, groupby
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd

from simkernels.files import names
from simkernels.files.cells import Kind, entries, typed_labels
from simkernels.files.formats import plain_name
from simkernels.files.samples import Choices, Purpose, Samples, View, array_view
from simkernels.files.source import Refusal
from simkernels.files.tables import Column, Table, of_kind, titles

type Groups = list[list[Column]]

ALL_NUMBERS = "*"
_NUMBERS: tuple[Kind, ...] = "whole", "fractions"
_LONG_RUN = 8  # columns. A shorter one, such as q1 to q3, may be a few of a table's measurements


def free_columns(table: Table, choices: Choices) -> list[Column]:
    """Those of which the user has said nothing."""
    spoken = set(map(table.find, choices.titles()))
    return [column for column in table.columns if column not in spoken]


def is_id(column: Column) -> bool:
    # A refractive index has fractions, and a name that many rows share is a label.
    is_likely = column.is_named(names.ID) and column.distinct > column.cells.count() / 2
    return is_likely or column.is_named("id")


def could_be_id(column: Column) -> bool:
    """Whether it tells the rows apart, and is no measurement."""
    is_code = column.kind == "text" or column.is_named(names.ANY_ID)
    has_other_role = column.is_named(f"{names.REMARK}|{names.LABEL}")
    return is_code and not has_other_role and column.distinct == len(column.cells)


def is_called(column: Column, name: str) -> bool:
    """A numbered run goes by the name of its first column, with or without the number."""
    return names.key(name) in (names.key(column.title), names.stem(column.title))


def table_samples(
    path: Path, table: Table, id_: Column | None, choices: Choices, purpose: Purpose
) -> Samples:
    free = [column for column in free_columns(table, choices) if column is not id_]
    free = [c for c in free if not (c.kind == "whole" and c.is_named(names.UNNAMED))]
    # Among views, numbers under a name such as `index` may be a feature: doubted, not dropped.
    free = [c for c in free if not is_id(c) or (purpose == "views" and c.kind != "text")]
    found = [table.find(choices.label)] if choices.label else _labels(path, free, choices, purpose)
    label = found[0] if found else None
    vouched = set(filter(None, map(table.find, choices.feature_columns)))
    features = {*free, *vouched} - {*found}
    rest = [column for column in table.columns if column in features]
    if purpose == "views" and not choices.views:
        groups = _all_groups(rest)
    else:
        groups = [] if purpose == "labels" else _embeddings(table, rest, choices.views)
    file = Samples(path, table.columns[0].cells.index.to_numpy(), table.span, [])
    for group in groups:
        if group[0].kind == "vectors":
            file.views.append(array_view(path, group[0].title, group[0].vectors(), choices))
            continue
        if purpose == "embeddings":
            group += sorted(vouched.intersection(rest).difference(group), key=rest.index)
        name = group[0].title if len(groups) > 1 else plain_name(path).stem
        own = [column.title for column in group]
        file.views.append(View(path, name, table.numbers(group), own, table.has_header))
    used = {id_, *chain(*groups)}
    # An empty column is for samples that are yet to be classified.
    if label and choices.labels is not False and (label.kind, purpose) != ("empty", "views"):
        typed = np.array([normalize("NFC", cell) for cell in label.text], str)
        file.labels, file.label_title = typed_labels(typed, label.place), label.title
        used.add(label)
    if id_:
        file.ids, file.id_title = id_.text, id_.title
    unused = [column for column in table.columns if column not in used]
    file.unused = [column.title for column in unused]
    hidden = {*found, *map(table.find, choices.ignore_columns)}
    texts = (c for c in unused if c not in hidden and (c.kind == "text" or c.is_named(".* id")))
    file.texts = {column.title: column.text for column in texts}
    return file


def _labels(path: Path, free: list[Column], choices: Choices, purpose: Purpose) -> list[Column]:
    """Where no name marks them, they are the only column, or the only words that repeat."""
    named = [column for column in free if column.is_named(names.LABEL)]
    if len(named) > 1 and choices.labels is not False:
        raise Refusal(f"the labels could be any of {titles(named)}.", "Pass {label_column}.")
    if named or choices.labels is False:
        return named
    found = [column for column in of_kind(free, "text") if column.distinct < column.cells.count()]
    if purpose == "views":
        is_list = len(free) == 1 and not free[0].is_named(names.REMARK)
        return free if is_list and (found or names.means(names.Y, path.stem)) else []
    others = [column for column in free if len(free) == 1 or not could_be_id(column)]
    if purpose == "labels" and len(others) == 1:
        found = others
    else:  # Texts have a few duplicates too, and whole numbers named y may well be the labels.
        has_y = any(column.is_named("y( true)?") for column in of_kind(free, "whole"))
        found = [] if has_y or any(c.distinct > 0.8 * c.cells.count() for c in found) else found
    return found if len(found) == 1 and not found[0].is_named(names.BOOKKEEPING) else []


def _all_groups(rest: list[Column]) -> Groups:
    """Each column of vectors is a view, and so are the other columns together."""
    numbers = of_kind(rest, *_NUMBERS)
    words = [c for c in of_kind(rest, "text", "objects", "empty") if not c.is_named(names.REMARK)]
    # With no value at all, the view is missing for every sample.
    if words and (numbers or of_kind(words, "text", "objects")):
        advice = "Name it with {id_column}, {label_column} or {ignore_columns}."
        raise Refusal(f"column {titles(words)} holds no numbers.", advice)
    return list(filter(None, [*([c] for c in of_kind(rest, "vectors")), numbers or words]))


def _embeddings(table: Table, rest: list[Column], wanted: Sequence[str]) -> Groups:
    """The columns of vectors and the numbered runs that are wanted, or else the only one."""
    numbers, runs = of_kind(rest, *_NUMBERS), _runs(table, rest)
    vectors = [[column] for column in of_kind(rest, "vectors")]
    if ALL_NUMBERS in wanted:
        return [numbers] if numbers else []
    if wanted:
        return [group for name in wanted for group in vectors + runs if is_called(group[0], name)]
    shortest = max(3, min(_LONG_RUN, len(numbers) // 2 + 1))
    runs = [run for run in runs if len(of_kind(run, *_NUMBERS)) >= shortest]
    if not vectors and _are_measurements(numbers, runs):
        for c in of_kind(rest, "text", "objects", "empty"):
            if c.kind == "objects" or c.is_named(names.EMBEDDING):
                advice = "Save embeddings in that form, or leave it out with {ignore_columns}."
                raise Refusal(f"column {c.title!r} holds no lists of numbers.", advice)
        return [numbers] if numbers else []
    # Beside an embedding, lists of whole numbers are its tokens.
    found = list(filter(_has_fractions, vectors + runs)) or vectors + runs
    if len(found) > 1:
        advice = "Name one with {views}" + ("." if vectors else ", or pass it '*' for them all.")
        raise Refusal(f"the embeddings could be any of {titles(g[0] for g in found)}.", advice)
    return found


def _runs(table: Table, rest: list[Column]) -> Groups:
    """The columns whose names differ only in their numbers, in the order of those."""
    runs: dict[str, list[Column]] = {}
    for column in sorted(rest, key=lambda c: names.numbers(c.title)) if table.has_header else ():
        # pandas makes e, e.1, e.2 of a name that repeats.
        is_numbered = names.numbers(column.title) or table.find(f"{column.title}.1")
        if is_numbered and column.kind != "vectors":
            runs.setdefault(names.stem(column.title), []).append(column)
    return [run for run in runs.values() if of_kind(run, *_NUMBERS)]


def _are_measurements(numbers: list[Column], runs: Groups) -> bool:
    """Whether the runs are the lesser part, as a family of genes is, or take turns: x0, y0, x1."""
    run_of = {column: place for place, run in enumerate(runs) for column in run}
    turns = list(groupby(run_of[column] for column in numbers if column in run_of))
    is_named = any(names.means(names.EMBEDDING, names.stem(run[0].title)) for run in runs)
    return len(turns) > 2 * len(runs) or (2 * len(run_of) <= len(numbers) and not is_named)


def _has_fractions(group: list[Column]) -> bool:
    if group[0].kind != "vectors":
        return bool(of_kind(group, "fractions"))
    first = list(chain(*map(entries, group[0].cells.dropna().iloc[:8])))
    return bool((pd.to_numeric(first, errors="coerce") % 1 > 0).any())
