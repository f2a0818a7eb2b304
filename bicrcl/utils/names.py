"""Class names. Two spellings of one name must never become two classes."""

import unicodedata
from collections.abc import Iterable

from bicrcl.errors import BicrclError

MAX_CLASSES = 10_000
MAX_LENGTH = 256


def composed(name: str) -> str:
    """macOS writes é as two characters and others as one. Nobody can see which, so they merge."""
    return unicodedata.normalize("NFC", name)


def check_names(names: Iterable[str], where: object) -> None:
    """Refuse names that look alike but differ: only the user knows if they mean one class."""
    distinct = dict.fromkeys(names)
    if len(distinct) > MAX_CLASSES:
        raise BicrclError(
            f"{where}: {len(distinct):,} classes is over the limit of {MAX_CLASSES:,}; "
            "are these really the labels?"
        )
    seen: dict[str, str] = {}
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
