"""What the name of a column or of a variable says about its role."""

import re
import unicodedata

LABEL = (
    r"(labels?|class(es)?|targets?|category|species|gt|gnd|(ground ?)?truth|true ?labels?)( name)?"
)
_PART = r"train(ing)?|val(id(ation)?)?|dev|tune|test(ing)?"
#: As LABEL, for a variable or a field of one. Among columns, y is as often a coordinate.
Y = rf"(.*\. ?)?(({_PART}) )?({LABEL}|y( true)?)( ({_PART}))?[ \d]*"
UNNAMED = r"unnamed \d[\d. ]*|index level \d+"  # as pandas and Arrow call an index
ID = (
    rf"ids?|index|idx|uu?id|{UNNAMED}|row( ?names?)?|(file ?)?(names?|paths?)|file"
    r"|(sample|row|item|image|record)( ?(ids?|no|number|index|names?))?"
)
ANY_ID = rf"{ID}|.* (uu?)?id"
EMBEDDING = r"(.* )?emb(ed(ding)?)?s?( .*)?"
REMARK = r"(note|remark|comment|description)s?"
_GROUP = r"folds?|splits?|set|subset|batch|cluster|pred|prediction|predicted|outcome"
BOOKKEEPING = rf"(.* )?({_GROUP}|train|test|mask|ind|idx|index)( .*)?"
#: Whole numbers under such a name are more likely a code than a measurement.
CODE = rf"{ID}|(.* )?({LABEL}|{_GROUP}|ids?|idx)( (index|code|no|num|number))?|y( true)?"


def means(role: str, name: str) -> bool:
    """`sampleID`, `Sample_Id` and `sample id` are all matched as the last."""
    words = re.findall(r"[^\W_]+|\.(?=\w)", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    text = " ".join(words).casefold()
    return any(re.fullmatch(role, form) for form in (text, text.replace(" .", "")))


def key(name: str) -> str:
    """The form in which typed names are compared: without case, width or kinds of space."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts x2 before x10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name


def stem(name: str) -> str:
    """What the names of a numbered run have in common."""
    return re.sub(r"\d[\d.]*", "", key(name)).strip("_ .-")


def numbers(name: str) -> list[float]:
    """Those in it, such as the 3 of emb_3 or the wavelength 400.25."""
    return [float(number) for number in re.findall(r"(?:^-)?\d+(?:\.\d+)?", name)]
