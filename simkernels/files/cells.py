"""What the text of a cell means: a number, a vector, a label or nothing."""

import re
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from simkernels.files import names
from simkernels.files.arrays import Array, is_whole
from simkernels.files.source import Refusal

type Kind = Literal["empty", "whole", "fractions", "text", "vectors", "objects"]

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "None")
_NO_LABEL = (*MISSING, "<NA>", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_ALSO_WORDS = ("NA", "None", "NULL", "null")  # North America, say, where the classes are words
is_number = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)", re.I).fullmatch
# Digits with at most a sign, a currency, grouping or a short unit: meant as a number, if not one.
_NUMBER_LIKE = re.compile(r"\W*\d[\d\W]*(e[-+]?\d+)?[^\W\d_]{0,3}\W*|true|false", re.I)
_DATE = re.compile(r"\d{4}([-/]\d\d?){2}|(\d\d?[-/.]){2}\d\d|\d\d?:\d\d")
# What NumPy, torch and Spark print around the numbers.
_CALLS = re.compile(r"(dtype|device|grad_fn)=.*|[a-zA-Z][\w.]*(?=\()", re.DOTALL)
_BRACKETS = str.maketrans("[](){},", 7 * " ")


def entries(cell: Any) -> Any:
    """Of a list, or of the text of one."""
    if not isinstance(cell, str):
        return np.ravel(cell.tolist() if isinstance(cell, np.ndarray) else cell)  # or of [[...]]
    return (_CALLS.sub("", cell) if "(" in cell else cell).translate(_BRACKETS).split()


def holds_vector(cell: Any) -> bool:
    """By its first entries. A bad one after them is found when it is read."""
    if isinstance(cell, list | np.ndarray):
        return len(cell) > 0 and (holds_vector(cell[0]) or _is_entry(str(cell[0])))
    # Without brackets, 1,234.5 is one number.
    if not isinstance(cell, str) or not (re.match(r"[\w.]*[\[({]", cell) or cell.count(".") > 1):
        return False
    parts = entries(cell)[:8]
    return len(parts) > 1 and all(map(_is_entry, parts))


def _is_entry(text: str) -> bool:
    return bool(is_number(text)) or text in ("nan", "...", "True", "False")


def kind_of(cell: Any) -> Kind:
    """Of a cell that was not parsed as a number. Any that looks like one counts as whole."""
    if isinstance(cell, bytes | list | dict | np.ndarray):  # Objects are images, or lists of words.
        return "vectors" if holds_vector(cell) else "objects" if len(cell) else "empty"
    if holds_vector(text := str(cell).strip()) or text == "[]":
        return "empty" if text == "[]" else "vectors"
    return "whole" if _NUMBER_LIKE.fullmatch(text) and not _DATE.match(text) else "text"


def check_no_missing_label(labels: Array, place: Callable[[int], str]) -> None:
    """`place` words a row, counted from 0."""
    real = set(labels.tolist()).difference(_NO_LABEL)
    marks = set(_NO_LABEL).difference(() if real and all(map(is_number, real)) else _ALSO_WORDS)
    for row in np.flatnonzero(np.isin(labels, list(marks))):
        found = f"has no label, but {str(labels[row])!r}" if labels[row] else "is empty"
        raise Refusal(f"{place(int(row))} {found}. Give each sample a class, or remove it.")


def typed_labels(labels: Array, place: Callable[[int], str]) -> Array:
    """Integers if every label is a whole number written plainly, and otherwise text as typed."""
    check_no_missing_label(labels, place)
    distinct, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    seen: dict[str, int] = {}
    for label, row in zip(distinct.tolist(), firsts.tolist(), strict=True):
        # Single letters are exempt: in character recognition, a and A are two classes.
        if (other := seen.setdefault(names.key(label) if len(label) > 1 else label, row)) != row:
            raise Refusal(
                f"the labels {str(labels[other])!r} ({place(other)}) and {label!r} ({place(row)}) "
                "differ only in letter case, width or spaces. Spell them alike, or rename one."
            )
    plain = r"(0|-?[1-9][0-9]{0,14})(\.0+)?|-?[0-9]\.[0-9]+e\+[01][0-9]"  # or as numpy.savetxt does
    if all(re.fullmatch(plain, label) for label in distinct) and is_whole(distinct.astype(float)):
        return distinct.astype(float).astype(np.int64)[codes]
    return labels
