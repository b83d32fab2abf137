"""Embeddings from a user's file, with their labels and ids, for `report` and `select`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from simkernels.files import names
from simkernels.files.arrays import Array, dense
from simkernels.files.doubts import check_features, check_values
from simkernels.files.formats import Content, describe, read_files
from simkernels.files.join import has_row_numbers, join
from simkernels.files.roles import offers, settle
from simkernels.files.samples import Choices, Purpose, Samples
from simkernels.files.source import Refusal, check_size, listed, naming
from simkernels.files.tables import Table

_SAME = "Save the same features in both files."
_SHORT = 200  # characters in a usual cell


@dataclass(frozen=True)
class Embeddings:
    embeddings: Array  # [n, d] in the file's own type, and perhaps a map of the file
    labels: Array | None  # [n]
    ids: Array | None  # [n] text, as it went in
    id_title: str
    #: The short columns of text that are neither the ids nor the labels, each [n], by name.
    texts: Mapping[str, Array]
    origin: str  # which columns or variables were taken, for the user to check
    file: Samples


def read_embeddings(
    path: Path,
    labels_path: Path | None,
    variable: str | None,
    choices: Choices,
    needs_labels: bool = True,
) -> Embeddings:
    """Labels that are not needed may be absent or incomplete. They are still no feature."""
    choices = replace(choices, views=[variable] if variable else [], samples_in="rows")
    purposes: dict[Path, Purpose] = {path: "embeddings"}
    purposes.setdefault(labels_path or path, "labels")
    contents = read_files(purposes, choices.titles())
    files = settle(contents, purposes, choices, needs_labels)
    file, source = files[0], files[-1]
    if needs_labels and source.labels is None:
        cause = f"{source.path}: it is not clear what holds the labels."
        advice = "Name them with {label_column}, or pass {no_labels}."
        raise Refusal(cause, advice, describe(contents[source.path]))
    values, (view,) = _values(file, contents[path]), file.views
    data, origin = file, "none" if file.labels is None else repr(file.label_title)
    if source is not file:
        data, by_id = join(files, choices)
        origin = f"{source.path}, matched by {f'id ({data.id_title})' if by_id else 'position'}"
    check_features(view, data.labels, choices)
    taken = repr(view.name) if ":" in view.titles[0] else listed(view.titles, 4)
    unused = listed(title for title in file.unused if not names.means(names.UNNAMED, title))
    origin = f"Embeddings: {taken}. Labels: {origin}." + f" Not used: {unused}." * bool(unused)
    texts = {t: x for t, x in data.texts.items() if np.median(list(map(len, x[:1000]))) <= _SHORT}
    # An index from 0 adds nothing to the rows' own numbers.
    if data.ids is None or (has_row_numbers(data) and data.ids[0] == "0"):
        return Embeddings(values, data.labels, None, "", texts, origin, file)
    return Embeddings(values, data.labels, data.ids, data.id_title, texts, origin, file)


def read_more_rows(path: Path, like: Embeddings) -> Array:
    """[M, d], such as a query. Columns are matched by name if both files have names."""
    view, width = like.file.views[0], like.embeddings.shape[1]
    titles = view.titles if view.is_titled else []
    content = read_files([path], titles)[path]
    if not isinstance(content, Table) and all(array.ndim < 2 for array in content.values()):
        content = {name: a[None] for name, a in content.items() if a.size == width} or content

    def offered(*wanted: str) -> list[str]:
        has_names = not isinstance(content, Table) or content.has_header
        return [title for title in wanted if title and has_names and offers(content, title)]

    # The first file has settled which columns are features. These rows may be too few to judge by.
    unused = offered(*like.file.unused, like.file.label_title, like.file.id_title)
    features = offered(*titles) if len(set(titles)) == width else []
    views = [] if titles else offered(view.name)
    choices = Choices(None, None, unused, features, views, labels=False, samples_in="rows")
    (file,) = settle({path: content}, {path: "embeddings"}, choices)
    rows, own = _values(file, content), file.views[0]
    if titles and own.is_titled and own.titles != titles:
        places = {names.key(title): place for place, title in enumerate(own.titles)}
        if odd := listed(map(repr, sorted(places.keys() ^ set(map(names.key, titles)))), 4):
            raise Refusal(f"{path}: only one of it and {view.path} has {odd}. {_SAME}")
        rows = rows[:, [places[names.key(title)] for title in titles]]
    rows = np.delete(rows, view.dropped, 1) if rows.shape[1] == width + len(view.dropped) else rows
    if rows.shape[1:] != (width,):
        raise Refusal(f"{path}: its rows have {rows.shape[-1]} features, not {width}. {_SAME}")
    return rows


def _values(file: Samples, content: Content) -> Array:
    with naming(file.path):
        if len(file.views) != 1:
            cause = f"it holds {'several sets of' if file.views else 'no'} embeddings."
            raise Refusal(cause, "Name one array or column with {views}.", describe(content))
        values = file.views[0].values
        check_size(math.prod(values.shape) * values.dtype.itemsize)
    if isinstance(content, Table):
        check_values(file, file.views[0], may_be_absent=False)
    return dense(values)
