"""Class names. Two spellings of one name must never become two classes."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from decimal import Decimal

from bicrcl.errors import BicrclError
from bicrcl.utils.progress import log

MAX_CLASSES = 10_000
MAX_LENGTH = 256
SEPARATOR = "|"  # between findings, so no finding's name may hold it
_NUMBER = re.compile(r"[+-]?(\d+\.?|\d*[.,]\d+)(e[+-]?\d{1,3})?")
_MARKS = re.compile(r"[-_ ](?=[^\W\d])|\.$")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")


def composed(name: str) -> str:
    """macOS writes é as two characters and others as one. Nobody can see which, so they merge."""
    return unicodedata.normalize("NFC", name)


def words(name: str) -> list[str]:
    """Of a file's or folder's name, in lower case: "ValData_2" has val, data and 2."""
    return [word.lower() for word in _WORD.findall(name)]


def check_names(names: Iterable[str], where: object, known: Collection[str] = ()) -> None:
    """Refuse names that look alike but differ: only the user knows if they mean one class.

    `known` are classes already. They may spell a number in two ways, but no name may add one.
    """
    distinct, settled = dict.fromkeys([*known, *names]), set(known)
    if len(distinct) > MAX_CLASSES:
        raise BicrclError(
            f"{where}: {len(distinct):,} classes is over the limit of {MAX_CLASSES:,}; "
            "are these really the labels?"
        )
    seen: dict[str, str] = {}
    numbers: dict[Decimal, str] = {}
    bare: dict[str, str] = {}
    for name in distinct:
        if len(name) > MAX_LENGTH or any(unicodedata.category(c) in ("Cc", "Cs") for c in name):
            raise BicrclError(
                f"{where}: the class name {name[:60]!r} must be one line of valid text, "
                f"of at most {MAX_LENGTH} characters"
            )
        visible = "".join(c for c in name if unicodedata.category(c) != "Cf")
        look = " ".join(unicodedata.normalize("NFKC", visible).casefold().split())
        if (other := seen.setdefault(look, name)) != name:
            raise BicrclError(
                f"{where}: the class names {other!r} and {name!r} differ only in case, spacing or "
                "Unicode form; spell them alike if they are one class, or else further apart"
            )
        if _NUMBER.fullmatch(look):
            other = numbers.setdefault(Decimal(look.replace(",", ".")), name)
            if other != name and name not in settled:
                _two_spellings(other, name, where, other in settled)
        elif (other := bare.setdefault(_MARKS.sub("", look), name)) != name and name not in settled:
            log.warning("%s: %r and %r are nearly alike, but are two classes", where, other, name)


def _two_spellings(first: str, second: str, where: object, across_sets: bool) -> None:
    """Codes such as 01 and 1 may differ within one set. Across sets, a spreadsheet cut the 0."""
    problem = f"{where}: the class names {first!r} and {second!r} differ only in how they spell a"
    if across_sets or not (first + second).isdecimal():
        raise BicrclError(
            f"{problem} number; spell them alike if they are one class, or else further apart"
        )
    log.warning("%s number, and are taken as two classes", problem)
