"""The second stage: what in each file is the ids, the labels and the views."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from simkernels.files import columns, names, parts, variables
from simkernels.files.formats import Content, describe
from simkernels.files.samples import Choices, Purpose, Samples
from simkernels.files.source import Refusal, listed, naming
from simkernels.files.tables import Table

type Contents = Mapping[Path, Content]
type Purposes = Mapping[Path, Purpose]


def offers(content: Content, title: str) -> bool:
    """Whether it has a column or a variable of this name, or the array that `X:3` is a part of."""
    whole, _, number = title.rpartition(":")
    if number.isdecimal() and offers(content, whole):
        return True
    if isinstance(content, Table):
        return content.find(title) is not None
    return any(variables.members(a, title) for a in [content, *parts.split(content, Choices())])


def settle(
    contents: Contents, purposes: Purposes, choices: Choices, needs_labels: bool = True
) -> list[Samples]:
    """Labels that are not needed are passed over if they are faulty. They are still no feature."""
    if not needs_labels:
        with suppress(Refusal):
            return settle(contents, purposes, choices)
        choices = replace(choices, label_column=choices.label, labels=False)
    tables = {path: content for path, content in contents.items() if isinstance(content, Table)}
    titles = [columns.ALL_NUMBERS, *(t for table in tables.values() for t in table.titles.values())]
    views = [view for view in choices.views if not any(columns.is_called(t, view) for t in titles)]
    with naming(listed(map(str, contents))):
        for title in [*choices.titles(), *views, *([choices.mask] if choices.mask else [])]:
            if not any(offers(content, title) for content in contents.values()):
                cause = f"there is no {'column' if tables else 'variable'} {title!r}."
                raise Refusal(cause, "", " ".join(map(describe, contents.values())))
    own = replace(choices, labels=False) if "labels" in purposes.values() else choices
    asked = {p: replace(choices, views=()) if purposes[p] == "labels" else own for p in contents}
    files = {}
    for path, content in contents.items():
        if not isinstance(content, Table):
            with naming(path, describe(content)):
                files[path] = parts.array_samples(path, content, asked[path], purposes[path])
    known = {id_ for file in files.values() if file.ids is not None for id_ in file.ids.tolist()}
    for path, id_ in _id_columns(tables, purposes, known, choices).items():
        with naming(path, describe(tables[path])):
            files[path] = columns.table_samples(
                path, tables[path], id_, asked[path], purposes[path]
            )
    return [files[path] for path in contents]


def _id_columns(
    tables: Mapping[Path, Table], purposes: Purposes, known: set[str], choices: Choices
) -> dict[Path, int | None]:
    """What each table shares with the other files, or else what is named like an id."""
    keys = {path: columns.possible_ids(table, choices) for path, table in tables.items()}
    ids: dict[Path, int | None] = {}
    for path, table in tables.items():
        theirs = known.union(*(own for p in tables if p != path for own in keys[p].values()))
        titled = [column for column in keys[path] if not table.is_named(column, names.UNNAMED)]
        found = [column for column in titled if not keys[path][column].isdisjoint(theirs)]
        found.sort(key=lambda c: any(t.find(table.titles[c]) is None for t in tables.values()))
        for role in (names.ID if len(tables) > 1 else "id", names.ANY_ID):
            found += [column for column in keys[path] if table.is_named(column, role)]
        # Ids that match none of the embeddings' are refused later, not matched by position.
        has_ids = known or any(id_ is not None for id_ in ids.values())
        is_given = choices.id_column and table.find(choices.id_column) is not None
        if is_given or (has_ids and purposes[path] == "labels" and len(table.titles) > 1):
            found += keys[path]
        ids[path] = found[0] if found else None
        best = [c for c in titled if table.is_named(c, names.ID) and not table.is_named(c, "id")]
        if purposes[path] == "views" and ids[path] in best and len(best) > 1:
            cause = f"{path}: the id could be any of {table.listed(best)}."
            raise Refusal(cause, "Name it with {id_column}.")
    bare = [path for path, c in ids.items() if c is None or tables[path].is_named(c, names.UNNAMED)]
    # The same whole numbers in each file may be ids, or a rank that each view measures anew.
    numbers = [columns.number_keys(t, choices) for t in tables.values() if bare and len(tables) > 1]
    for cells in set.intersection(*map(set, numbers)) if numbers else ():
        titles = dict.fromkeys(repr(own[cells].name) for own in numbers)
        if len(titles) == 1 or len({tuple(own[cells]) for own in numbers}) > 1:
            raise Refusal(
                f"{listed(map(str, tables))}: the rows might be matched on {' and '.join(titles)}.",
                "If so, give it one name in all, and pass {id_column}. If not, name it with "
                "{ignore_columns} or {feature_columns}.",
            )
    return ids
