"""The second stage: what in each file is the ids, the labels and the views."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from simkernels.files import columns, names, parts, variables
from simkernels.files.columns import could_be_id, free_columns, is_id
from simkernels.files.formats import Content, describe
from simkernels.files.samples import Choices, Purpose, Samples
from simkernels.files.source import Refusal, listed, naming
from simkernels.files.tables import Column, Table, of_kind, titles

type Contents = Mapping[Path, Content]
type Purposes = Mapping[Path, Purpose]
type Tables = Mapping[Path, Table]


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
    every = [column for table in tables.values() for column in table.columns]
    views = [view for view in choices.views if not any(columns.is_called(c, view) for c in every)]
    with naming(listed(map(str, contents))):
        for title in filter(None, [*choices.titles(), *views, choices.mask or None]):
            if title != columns.ALL_NUMBERS and not any(
                offers(c, title) for c in contents.values()
            ):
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
    ids = _id_columns(tables, purposes, known, choices)
    if len(tables) > 1 and any(not id_ or id_.is_named(names.UNNAMED) for id_ in ids.values()):
        _check_no_shared_numbers(tables, choices)
    for path, table in tables.items():
        with naming(path, describe(table)):
            files[path] = columns.table_samples(path, table, ids[path], asked[path], purposes[path])
    return [files[path] for path in contents]


def _possible_ids(table: Table, choices: Choices) -> list[Column]:
    """The likeliest is first."""
    if choices.id_column and (given := table.find(choices.id_column)):
        return [given]
    found = [c for c in free_columns(table, choices) if is_id(c) or could_be_id(c)]
    found.sort(key=lambda c: (c.is_named(names.UNNAMED), not c.is_named("id"), not is_id(c)))
    # Under another name than the given one, numbers could match its ids by chance.
    return of_kind(found, "text") if choices.id_column else found


def _id_columns(
    tables: Tables, purposes: Purposes, known: set[str], choices: Choices
) -> dict[Path, Column | None]:
    """What each table shares with the other files, or else what is named like an id."""
    keys = {path: _possible_ids(table, choices) for path, table in tables.items()}
    ids: dict[Path, Column | None] = {}
    for path, table in tables.items():
        theirs = known.union(*(c.text for other in tables if other != path for c in keys[other]))
        titled = [column for column in keys[path] if not column.is_named(names.UNNAMED)]
        found = [column for column in titled if not theirs.isdisjoint(column.text)]
        found.sort(key=lambda column: not all(t.find(column.title) for t in tables.values()))
        for role in (names.ID if len(tables) > 1 else "id", names.ANY_ID):
            found += [column for column in keys[path] if column.is_named(role)]
        # Ids that match none of the embeddings' are refused later, not matched by position.
        must_match = (known or any(ids.values())) and purposes[path] == "labels"
        if (must_match and len(table.columns) > 1) or table.find(choices.id_column or ""):
            found += keys[path]
        ids[path] = found[0] if found else None
        best = [c for c in titled if c.is_named(names.ID) and not c.is_named("id")]
        if purposes[path] == "views" and ids[path] in best and len(best) > 1:
            raise Refusal(f"{path}: the id could be any of {titles(best)}.", "Pass {id_column}.")
    return ids


def _check_no_shared_numbers(tables: Tables, choices: Choices) -> None:
    """The same whole numbers in each table may be ids, or a rank that each view measures anew."""
    keys = []
    for table in tables.values():
        found = of_kind(free_columns(table, choices), "whole")
        found = [c for c in found if c.distinct == len(c.cells) > 2]
        keys.append(
            {frozenset(c.cells): c for c in found if not c.is_named(f"{names.UNNAMED}|[0-9]+")}
        )
    for cells in set.intersection(*map(set, keys)):
        shared = dict.fromkeys(repr(own[cells].title) for own in keys)
        if len(shared) == 1 or len({tuple(own[cells].cells) for own in keys}) > 1:
            raise Refusal(
                f"{listed(map(str, tables))}: the rows might be matched on {' and '.join(shared)}.",
                "If so, give it one name in all, and pass {id_column}. If not, name it with "
                "{ignore_columns} or {feature_columns}.",
            )
