"""Is a typed name one of the classes, a slip for one, or a class of its own?"""

from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher

from bicrcl.data.checks.labels import check_meaning, meaning_no_label
from bicrcl.errors import BicrclError
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.names import MAX_LENGTH, check_names, composed, words

ALIKE = 0.8  # the share of two names' letters that match


def tidied(typed: str) -> str:
    return composed(" ".join(typed.split()))


def meant(typed: str, titles: Mapping[str, str]) -> str:
    """The class that has this name or full name, in any case; or else the name, tidied."""
    name = tidied(typed).casefold()
    found = [x for x, title in titles.items() if name and name in (x.casefold(), title.casefold())]
    return typed if typed in titles else found[0] if len(found) == 1 else tidied(typed)


def objection(name: str, classes: Collection[str]) -> str | None:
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
    if is_respelt(name, classes):
        return "That is another way to write a class that exists, so it cannot be a new one."
    if name.isdecimal() and not any(map(str.isdecimal, classes)):
        return "A number alone is the key of a class, and would make a confusing name."
    return None


def is_respelt(name: str, classes: Collection[str]) -> bool:
    """Whether training would refuse it beside another of these, as it does `vasc` beside `VASC`."""
    try:
        for other in classes:
            check_names([name], name, [other])
    except BicrclError:
        return True
    return False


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
