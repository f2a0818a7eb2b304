"""Several findings an image: from a list in a cell, or from a mark under each finding's title."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from bicrcl.data.checks.labels import (
    EMPTY_LIST,
    MISSING,
    NO_LABEL,
    check_meaning,
    meaning_no_label,
    no_labels,
)
from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import Reading, as_names
from bicrcl.data.sources import columns
from bicrcl.data.sources.columns import ONE, ZERO, Row, Table, find_column, plain
from bicrcl.data.targets import ABSENT, PRESENT, UNKNOWN, Findings
from bicrcl.errors import BicrclError
from bicrcl.utils.names import SEPARATOR, check_names, composed, words

BLANK = 2  # unknown too, unless its row says that there is no finding
NONE = "No Finding"
MARKS = "1 for present, 0 for absent, or -1 or a blank for unknown"
_MARKS = {f"{ONE.pattern}|yes|y": PRESENT, f"{ZERO.pattern}|no|n": ABSENT}
_MARKS[f"[-\N{MINUS SIGN}]({ONE.pattern})"] = UNKNOWN
_NONE = re.compile(
    r"no(ne|rmal|(significant|acute|apparent)?(finding|abnormalit(y|ie)|disease|pathology)s?"
    r"(detected|found|seen)?)|healthy|negative|unremarkable|nad|nil"
)
# A title of these words alone is about the patient or the picture, though it holds 0 and 1.
_FACTS = {"patient", "age", "sex", "gender", "male", "female", "is", "id", "index", "unnamed"}
_FACTS |= {"view", "position", "frontal", "lateral", "ap", "pa", "left", "right", "laterality"}
_FACTS |= {"follow", "up", "followup", "visit", "study", "number", "no", "fold", "site"}


def finding_reader(table: Table, reading: Reading, taken: set[int | None]) -> Callable[[Row], str]:
    """A row's `Findings`; or else its list as text, which `with_findings` reads among the rest."""
    header, (listed, marks) = table.header, _label_columns(table, reading, taken)
    if listed is not None:
        reading.note(f"findings from the lists in column {header[listed]!r}")
        return lambda row: row[1][listed] or NO_LABEL
    if not marks:
        raise BicrclError(
            f"no column lists findings, and none has {MARKS}; choose with --label-column NAME"
        )
    others = [
        repr(title) for at, title in enumerate(header) if title and at not in {*taken, *marks}
    ]
    reading.note("findings from its columns" + f" but {', '.join(others[:20])}" * bool(others))
    label = mark_reader([header[at] for at in marks], reading)
    return lambda row: label([row[1][at] for at in marks], f"line {row[0]}")


def _label_columns(
    table: Table, reading: Reading, taken: set[int | None]
) -> tuple[int | None, list[int]]:
    """The column of lists, or else those of marks."""
    header, flag = table.header, "--label-column"
    if (asked := reading.label_column) is not None:
        titles = [asked] if plain(asked) in map(plain, header) else asked.split(",")
        found = {find_column(header, title.strip(), (), flag) or 0 for title in titles}
        lone = len(found) == 1 and not _holds_marks(table, min(found))
        return min(found) if lone else None, sorted(found)
    free = [at for at, title in enumerate(header) if title and at not in taken]
    marks = [at for at in free if _holds_marks(table, at) and not _is_fact(header[at])]
    listed = columns.label_column(table, reading)
    if listed is None:
        listed = find_column(header, None, columns.RARER_LABEL_NAMES, flag)
    if listed is None:
        return columns.lone_column(table, free) if not (marks or table.titled) else None, marks
    lists = plain(" ".join(table.values(listed)))
    others = [header[at] for at in marks]
    if sum(plain(title) not in lists for title in others) > 1:
        raise BicrclError(
            f"the findings could be listed under {header[listed]!r}, or marked in other columns; "
            f"pass {flag} {header[listed]!r} or {flag} {','.join(others)!r}"
        )
    return listed, []


def _holds_marks(table: Table, column: int) -> bool:
    """Mostly: a slip in one cell is to be refused, and must not hide the whole finding."""
    title = plain(table.header[column])
    if title.isdecimal() and table.image is not None:  # a list with no header names no finding
        return False
    marks = [mark for _, cells in table.rows if (mark := _mark(cells[column])) != BLANK]
    lists = title in (*columns.LABEL_NAMES, *columns.RARER_LABEL_NAMES)
    return not lists and 2 * marks.count(None) < len(marks)


def _is_fact(title: str) -> bool:
    said = {word for word in words(title) if not word.isdecimal()}
    return bool(said) and said <= _FACTS


@lru_cache
def _mark(cell: str) -> int | None:
    if cell.casefold() in MISSING:
        return BLANK
    return next(
        (mark for pattern, mark in _MARKS.items() if re.fullmatch(pattern, cell, re.I)), None
    )


def _means_none(name: str, reading: Reading) -> bool:
    none = name == EMPTY_LIST or _NONE.fullmatch("".join(words(name)))
    return bool(none) and name not in reading.kept_classes


def mark_reader(titles: Sequence[str], reading: Reading) -> Callable[[Sequence[str], str], str]:
    """It gives the label for a cell under each title. The row's place is for a refusal."""
    names, unwanted = [composed(title.strip()) for title in titles], as_names(reading.unlabelled)
    used = [at for at, name in enumerate(names) if name not in unwanted]
    none = [at for at in used if _means_none(names[at], reading)]
    findings = [at for at in used if at not in none]
    if odd := [name for name in names if names.count(name) > 1 or SEPARATOR in name]:
        raise BicrclError(f"rename {odd[0]!r}: each finding needs a title of its own, with no |")

    @cache  # a large table has few different rows
    def label(cells: tuple[str, ...]) -> str:
        clear = PRESENT in (_mark(cells[at]) for at in none)
        if clear and not findings:
            return NONE
        marks = {names[at]: _mark(cells[at]) for at in findings}
        absent = (n for n, mark in marks.items() if mark == ABSENT or (clear and mark == BLANK))
        return Findings((name for name in marks if marks[name] == PRESENT), absent) or NO_LABEL

    def checked(cells: Sequence[str], place: str) -> str:
        if len(cells) != len(names):
            raise BicrclError(f"{place} has {len(cells)} marks, for {len(names)} findings")
        if odd := [at for at in used if _mark(cells[at]) is None]:
            raise BicrclError(
                f"{place} has {cells[odd[0]][:60]!r} under {names[odd[0]]!r}, where a finding has "
                f"{MARKS}; mend it, or leave that one out with --unlabelled {names[odd[0]]!r}"
            )
        return label(tuple(cells))

    return checked


def with_findings(
    parts: dict[str, ImageSet], reading: Reading, where: object
) -> dict[str, ImageSet]:
    """Each label becomes `Findings`. An image of which nothing is known is left out."""
    texts = {label for part in parts.values() for label in part.labels}
    labels: dict[str, str] = {text: text for text in texts if isinstance(text, Findings)}
    labels.update(_from_lists(texts - {*labels, NO_LABEL}, reading, where))
    found, lacking = {}, list[object]()
    for name, part in parts.items():
        part = replace(part, labels=[labels.get(text, "") for text in part.labels])
        lacking += (s for s, label in zip(part.samples, part.labels, strict=True) if not label)
        if rest := part.take(row for row, label in enumerate(part.labels) if label):
            found[name] = rest
    if not found:
        raise BicrclError(
            f"{where}: says of no finding whether an image has it; {NONE!r} alone is enough only "
            "for a model that has learnt some findings"
        )
    advice = f"; a blank is unknown, so write {NONE!r} or 0 where a finding is absent"
    reading.leave_out(where, lacking, "with no label", advice)
    names = sorted({name for part in found.values() for name in part.classes})
    check_names(names, where, known=names if reading.literal_labels else ())
    return found


def _from_lists(texts: Collection[str], reading: Reading, where: object) -> dict[str, Findings]:
    """What one list leaves out and another names is absent."""
    lists = _split(texts, reading)
    items = {item for listed in lists.values() for item in listed}
    widths = {len(listed) for listed in lists.values()}
    aligned = len(widths) == 1 and any(len(listed) > 1 and listed[-1] for listed in lists.values())
    if aligned and None not in map(_mark, items):  # such as [0, 1, 0]
        label = mark_reader([*map(str, range(*widths))], reading)
        marked = {text: label(listed, "") for text, listed in lists.items()}
        return {text: found for text, found in marked.items() if isinstance(found, Findings)}
    items -= {""}
    none = {item for item in items if _means_none(item, reading)}
    unwanted = no_labels(items - {EMPTY_LIST}, reading, where)
    # "to review" says nothing of the other findings, where a finding that is left out does.
    unread = unwanted & (meaning_no_label(unwanted) | none)
    named = items - none - unwanted
    if not reading.literal_labels:
        check_meaning(named, where, reading.kept_classes, "only | ; or , separates findings")
    everything = named or {*reading.known_findings} - {*as_names(reading.unlabelled)}
    return {
        text: Findings(named.intersection(listed), everything if unread.isdisjoint(listed) else ())
        for text, listed in lists.items()
        if any(listed)
    }


def _split(texts: Collection[str], reading: Reading) -> dict[str, list[str]]:
    """By one separator for them all, so that beside `|` a name may hold a comma."""
    whole = {*reading.kept_classes, EMPTY_LIST}
    joints = SEPARATOR if reading.literal_labels else f"{SEPARATOR};,"
    joint = next((j for j in joints if any(j in text for text in {*texts} - whole)), SEPARATOR)

    def items(text: str) -> list[str]:
        if text not in whole and re.fullmatch(r"\[.*\]|\(.*\)|\{.*\}", text):  # as Python writes
            quoted = [found[2] for found in re.finditer(r"""(['"])(.*?)\1""", text)]
            return quoted or re.split(r"\s*,\s*|\s+", text[1:-1].strip())
        return text.split(SEPARATOR if text in whole else joint)

    return {text: [composed(item.strip()) for item in items(text)] for text in texts}
