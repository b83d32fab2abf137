"""The third stage: which rows of several files belong to one sample, by id or else by position."""

import re
from collections.abc import Sequence
from dataclasses import replace
from unicodedata import normalize

import numpy as np
import pandas as pd

from simkernels.files import names
from simkernels.files.arrays import Array, blanked, row_sums
from simkernels.files.samples import Choices, Samples, View
from simkernels.files.source import Refusal, listed

type Sources = dict[Samples, Array]  # each sample's row in each file, or -1

_BY_POSITION = "To match the rows by position, name the ids with {ignore_columns}."


def join(files: Sequence[Samples], choices: Choices) -> tuple[Samples, bool]:
    """The samples of the files that have views, in order, and whether they were matched by id."""
    files = sorted(files, key=lambda file: not file.views)
    keys = _id_keys(files, choices)
    by_id, keys = bool(keys), keys or _positions(files)
    samples = pd.unique(np.concatenate([k for k, f in zip(keys, files, strict=True) if f.views]))
    samples = samples if by_id else np.sort(samples)
    sources = {f: pd.Index(key).get_indexer(samples) for f, key in zip(files, keys, strict=True)}
    views = [_placed(view, rows) for file, rows in sources.items() for view in file.views]
    joined = replace(files[0], views=views, ids=None, id_title="", texts=_texts(sources, by_id))
    for sample in np.flatnonzero(np.all([np.isnan(row_sums(v.values)) for v in views], axis=0)):
        raise Refusal(f"{_first_row(sources, sample)} has no values in any view. Remove it.")
    if labelled := {file: file.labels for file in files if file.labels is not None}:
        joined.labels = _merged(labelled, sources, must_agree=len(labelled) > 1)
    named = {f: f.ids for f in sorted(files, key=has_row_numbers) if f.ids is not None}
    if named := {f: ids for f, ids in named.items() if by_id or sources[f].min() >= 0}:
        joined.ids, joined.id_title = _merged(named, sources), next(iter(named)).id_title
    return joined, by_id


def has_row_numbers(file: Samples) -> bool:
    """Whether its ids are only the count that pandas or R writes before a table."""
    if file.ids is None or not names.means(names.UNNAMED, file.id_title):
        return False
    numbers = np.arange(len(file.ids)) + (file.ids[0] == "1")
    return np.array_equal(file.ids, numbers.astype(str))


def check_ids(file: Samples) -> Array:
    """Returns the form in which they are compared."""
    ids = np.array([normalize("NFC", id_) for id_ in np.asarray(file.ids).tolist()], object)
    for row in np.flatnonzero((ids == "") | pd.Index(ids).duplicated()):
        first, place = file.rows[np.argmax(ids == ids[row])], f"column {file.id_title!r}"
        cause = f"rows {first} and {file.rows[row]} have the same id, {ids[row]!r}, in {place}."
        raise Refusal(
            f"{file.path}: {cause if ids[row] else f'row {first}, {place} is empty.'}",
            "If that is not the id, name it with {ignore_columns} or {feature_columns}.",
        )
    return ids


def _id_keys(files: Sequence[Samples], choices: Choices) -> list[Array]:
    """Each file's ids, or nothing if the rows are to be matched by position."""
    # A saved index with gaps or out of order shows that the indexes are the ids.
    indexed = [file for file in files if names.means(names.UNNAMED, file.id_title)]
    by_index = not all(map(has_row_numbers, indexed))
    by_index |= names.means(names.UNNAMED, choices.id_column or "")
    named = [f for f in files if f.ids is not None and (by_index or not has_row_numbers(f))]
    bare = [file for file in files if file not in named]
    if not named or len(files) == 1:
        return []
    if not bare:
        return _meeting(files, list(map(check_ids, files)))
    if len(files) > 2 or all(file.views for file in files):
        cause = f"{bare[0].path}: it has no id column, though {named[0].path} has."
        raise Refusal(cause, "Add one, or name it with {id_column}. " + _BY_POSITION)
    # The ids may be the other file's row numbers. Beside labels, so may the 7 of img7.jpg.
    pattern = r"(\d{1,15})" if named[0].views else r"\D*(\d{1,15})\D*"
    matches = (re.fullmatch(pattern, id_) for id_ in np.asarray(named[0].ids).tolist())
    numbers = [int(match[1]) if match else -1 for match in matches]
    first = min(numbers, default=-1)
    in_order = list(range(first, first + len(bare[0].rows)))
    if first not in (0, 1) or numbers == in_order or sorted(numbers) != in_order:
        return []
    if choices.id_column is None:
        raise Refusal(
            f"{named[0].path}: its ids in {named[0].id_title!r} are shuffled row numbers, and "
            f"{bare[0].path} has no ids.",
            "If they number its rows, name them with {id_column}. " + _BY_POSITION,
        )
    return [np.array(numbers if file in named else in_order) for file in files]


def _meeting(files: Sequence[Samples], keys: list[Array]) -> list[Array]:
    """Ids that a spreadsheet has respelt would otherwise pass for samples that lack a view."""
    sets = list(map(set, keys))
    spellings: dict[str, tuple[str, int]] = {}
    for number, (file, own) in enumerate(zip(files, sets, strict=True)):
        others = [other for other in sets if other is not own]
        for id_ in sorted(own - set.intersection(*sets)):
            loose = re.sub(r"^0+(?=\d)|[.,]0+$", "", names.key(id_))
            other, its_file = spellings.setdefault(loose, (id_, number))
            if other not in own and id_ not in sets[its_file]:
                row = file.row(int(np.argmax(keys[number] == id_)))
                cause = f"the id in {row} is spelt {other!r} in {files[its_file].path}."
                raise Refusal(f"{cause} Ids are text: spell them alike.")
        if number and all(map(own.isdisjoint, others)):
            cause = f"none of its ids, such as {keys[number][0]!r}, is in another file."
            advice = "Name the column that they share with {id_column}. " + _BY_POSITION
            raise Refusal(f"{file.path}: {cause}", advice)
    return keys


def _positions(files: Sequence[Samples]) -> list[Array]:
    """An empty row is a sample that lacks the view if the files then agree, or else a gap."""
    # Indexes from 0 and from 1 may be two parts of a table, or come from pandas and from R.
    indexes = {file: np.asarray(file.ids) for file in files if has_row_numbers(file)}
    runs = {file: f"{ids[0]} to {ids[-1]}" for file, ids in indexes.items()}
    if len(set(runs.values())) > 1:
        numbers = listed(f"{file.id_title!r} of {file.path} is {run}" for file, run in runs.items())
        cause = f"the files number their rows differently: {numbers}."
        raise Refusal(cause, "To join on it, name it with {id_column}. " + _BY_POSITION)
    places = [file.rows - file.span.start for file in files]
    if len({len(f.span) for f in files}) == 1 or len({p.max(initial=-1) for p in places}) == 1:
        return places
    advice = "To join them, give each an id column, named by {id_column}."
    if len({len(file.rows) for file in files}) > 1:
        counts = listed(f"{file.path} has {len(file.rows)} rows" for file in files)
        hint = "Each sample must be a row, and a header must be words: 0 is read as a sample."
        raise Refusal(f"{counts}. {hint}", advice)
    if len({rows.tobytes() for rows in places if rows[-1] >= len(rows)}) > 1:
        cause = "their empty rows lie in different places, and may be gaps or missing views."
        raise Refusal(f"{listed(str(file.path) for file in files)}: {cause}", advice)
    return [np.arange(len(file.rows)) for file in files]


def _placed(view: View, rows: Array) -> View:
    if np.array_equal(rows, np.arange(view.values.shape[0])):
        return view
    return view._replace(values=blanked(view.values[rows], rows < 0))


def _first_row(sources: Sources, sample: int | np.intp) -> str:
    return next(file.row(rows[sample]) for file, rows in sources.items() if rows[sample] >= 0)


def _merged(entries: dict[Samples, Array], sources: Sources, must_agree: bool = False) -> Array:
    """For each sample, the entry of the first file that has it."""
    files, values = list(entries), np.stack([own[sources[file]] for file, own in entries.items()])
    present = np.stack([sources[file] >= 0 for file in files])
    firsts = present.argmax(axis=0)
    merged: Array = values[firsts, np.arange(len(firsts))]
    for sample in np.flatnonzero(~present.any(axis=0)):
        paths = listed(str(file.path) for file in files)
        raise Refusal(f"{_first_row(sources, sample)} has no label in {paths}.")
    for other, sample in np.argwhere(present & (values != merged)) if must_agree else ():
        rows = {f: files[f].row(sources[files[f]][sample]) for f in (other, firsts[sample])}
        both = ", but ".join(f"{str(values[f, sample])!r} in {row}" for f, row in rows.items())
        raise Refusal(f"conflicting labels for one sample: {both}.")
    return merged


def _texts(sources: Sources, by_id: bool) -> dict[str, Array]:
    """A column that several tables have cannot join them if it repeats, but it shows a shuffle."""
    texts: dict[str, tuple[str, Array]] = {}
    for file, rows in sources.items():
        for title, text in file.texts.items() if rows.min() >= 0 else ():
            differ = texts.setdefault(names.key(title), (title, text[rows]))[1] != text[rows]
            for row in () if by_id or names.means(names.REMARK, title) else np.flatnonzero(differ):
                cause = f"{_first_row(sources, row)} and {file.row(rows[row])} differ in {title!r}."
                advice = "Name the ids with {id_column}, or that column with {ignore_columns}."
                raise Refusal(f"{cause} The rows may be in another order.", advice)
    return dict(texts.values())
