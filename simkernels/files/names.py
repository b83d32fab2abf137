"""What the name of a column or of a variable says about its role."""

import re
import unicodedata

_LABEL = r"labels?|class(es)?|targets?|category|species|gt|gnd|(ground ?)?truth|true ?labels?"
_ID = (
    r"ids?|index|idx|uu?id|unnamed \d+|row( ?names?)?|(file ?)?(names?|paths?)|file"
    r"|(sample|row|item|image|record)( ?(ids?|no|number|index|names?))?"
)
_BOOKKEEPING = r"folds?|splits?|set|subset|batch|cluster|pred|prediction|predicted|outcome"


def key(name: str) -> str:
    """The form in which typed names are compared: without case, width or kinds of space."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def words(name: str) -> str:
    """`sampleID`, `Sample_Id` and `sample id` all give the last."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced)).casefold()


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts x2 before x10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name


def means_label(name: str) -> bool:
    return bool(re.fullmatch(rf"({_LABEL})( name)?", words(name)))


def means_y(variable: str) -> bool:
    """As `means_label`, for a variable. Among columns, y is as often a coordinate."""
    own_name = re.sub(r"\{\d+\}|\d+$", "", variable).rpartition(".")[2]
    return means_label(own_name) or words(own_name) in ("y", "y true")


def means_remark(name: str) -> bool:
    return bool(re.fullmatch(r"(note|remark|comment|description)s?", words(name)))


def means_bookkeeping(name: str) -> bool:
    pattern = rf"(.* )?({_BOOKKEEPING}|train|test|mask|ind|idx|index)( .*)?"
    return bool(re.fullmatch(pattern, words(name)))


def means_id(name: str) -> bool:
    return bool(re.fullmatch(_ID, words(name)))


def ends_in_id(name: str) -> bool:
    return means_id(name) or bool(re.fullmatch(r".* (id|uu?id)", words(name)))


def hints_at_no_feature(name: str) -> bool:
    """Whether whole numbers under this name are more likely a code than a measurement."""
    pattern = rf"(.* )?({_LABEL}|{_BOOKKEEPING}|ids?|idx)( (index|code|no|num|number))?|y( true)?"
    return means_id(name) or bool(re.fullmatch(pattern, words(name)))
