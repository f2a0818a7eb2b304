"""Is a typed name one of the classes, a slip for one, or a class of its own?"""

from collections.abc import Sequence
from difflib import SequenceMatcher

from bicrcl.data.checks.labels import check_meaning, meaning_no_label
from bicrcl.errors import BicrclError
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.names import MAX_LENGTH, check_names, composed, words

ALIKE = 0.8  # the share of two names' letters that match


def tidied(typed: str) -> str:
    return composed(" ".join(typed.split()))


def objection(name: str, classes: Sequence[str]) -> str | None:
    """Why it cannot be a new class: training would refuse it, or leave its images out."""
    if not name:
        return "Type the name of a class."
    if len(name) > MAX_LENGTH or for_terminal(name) != name:
        return f"A name must be plain text, of at most {MAX_LENGTH} characters."
    if name in meaning_no_label([name, *classes]):
        return "That name says that the image has no diagnosis. Skip the image instead."
    try:
        check_meaning([name], name, classes)
    except BicrclError:
        return "That name lists several findings, but each image takes one class."
    try:
        check_names([name], name, classes)
    except BicrclError:
        return "That is another way to write a class that exists, so it cannot be a new one."
    return None


def close_to(name: str, classes: Sequence[str]) -> list[str]:
    """The classes that it may mean, the closest first."""
    likeness = {other: _likeness(name, other) for other in classes}
    return sorted((c for c in classes if likeness[c] >= ALIKE), key=lambda c: -likeness[c])


def _likeness(first: str, second: str) -> float:
    """Beside a slip of the hand, one name may be the other's start, initials or words."""
    short, long = sorted((words(first) or [first], words(second) or [second]), key=_letters)
    a, b = "".join(short), "".join(long)
    initials = "".join(word[0] for word in long)
    shortened = (len(a) > 2 and b.startswith(a)) or (len(a) > 1 and a == initials)
    return max(SequenceMatcher(None, a, b).ratio(), ALIKE * (shortened or {*short} <= {*long}))


def _letters(parts: list[str]) -> int:
    return sum(map(len, parts))
