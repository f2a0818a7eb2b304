"""Names that are no classes: those of parts, of containers, of no label, and lists of findings."""

import re
import shlex
from collections.abc import Collection, Iterable

from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import Reading, as_names
from bicrcl.errors import BicrclError, listing
from bicrcl.utils.names import words

PART_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
PART_NAMES |= {"val": "val", "valid": "val", "validation": "val"}
CONTAINERS = {"images", "imgs", "img", "data", "dataset", "set", "split", "part", "batch"}
# What programs write in a cell that has no value.
MISSING = {"", "na", "n/a", "nan", "<na>", "null", "?", "#n/a", "#name?", "#ref!", "#value!"}
MISSING |= {EMPTY_LIST := "[]"}  # where an image may have several findings, it has none
NO_LABEL = "(no label)"  # stands where a format has its own way to say so
ONE_CLASS = (
    "each image must have one class, unless a model is trained with --multi-label from its start"
)
FLAGS_SHOWN = 12
_FILLER = {*CONTAINERS, *PART_NAMES, "cases", "files", "yet"}
_SAYS_NO_LABEL = re.compile(r"(un|no|not)(label|label+ed|annotated)")
_UNLABELLED = re.compile(
    r".*((un|not|non)(label+ed|annotated)|unsorted|unsure).*|"
    r"(un|no|non|not|without|missing|to|tobe|for|needs?|pending|awaiting)"
    r"(label+|class|classif[iy]|categor(y|i[sz])|annotat|tag+|sort|assign|review|check)"
    r"(e|ed|s|ing|ion|ions|cation)?"
    r"|(un|not)(sure|certain|known|clear|decided|determined|defined|identified|graded|rated)"
    r"|i?dont?know|donotknow|cann?o?ttell|todo|tbd|pending|skip(ped)?|ignored?|excluded?"
)
_PLAINLY_A_LIST = re.compile(r"[^|]\|+[^|]|^[\[({].+(,|' ').+[\])}]$")  # the second is Python's
_JOINT = re.compile(r"[;,/+&]|\s(?:and|with)\s")


def parts_named(name: str) -> set[str]:
    return {PART_NAMES[word] for word in words(name) if word in PART_NAMES}


def part_among(folders: Iterable[str]) -> str | None:
    """The part that the first such folder is named as."""
    return next(filter(None, (PART_NAMES.get(name.lower()) for name in folders)), None)


def is_container(name: str) -> bool:
    """Such as "images" or "Training Set 2"."""
    said = [word for word in words(name) if not word.isdecimal()]
    return bool(said) and all(word in CONTAINERS or word in PART_NAMES for word in said)


def check_meaning(
    labels: Collection[str], where: object, known: Collection[str] = (), way: str = ""
) -> None:
    """Refuse lists of findings, and parts' names. `known` are classes already, and pass."""
    findings = {name.casefold() for name in (*labels, *known)}
    new = sorted(set(labels) - set(known))
    if lists := [label for label in new if _is_list(label.casefold(), findings)]:
        raise BicrclError(
            f"{where}: looks multi-label, but {way or ONE_CLASS}; if each of these is one class, "
            f"pass:{_flags('--keep-class', lists)}"
            + "\n--literal-labels takes every label as it stands"
            * (len(lists) > FLAGS_SHOWN)
        )
    named = [parts_named(label) for label in new]
    if all(named) and len(set[str]().union(*named)) > 1:
        raise BicrclError(
            f"{where}: the labels {', '.join(new[:5])} name parts of the data, not classes; "
            f"if they are classes, pass:{_flags('--keep-class', new)}"
        )


def _flags(flag: str, labels: Iterable[str]) -> str:
    return listing([f"{flag} {shlex.quote(label)}" for label in labels], FLAGS_SHOWN)


def _is_list(label: str, findings: set[str]) -> bool:
    """Names such as "carcinoma, nodular" and "3+4" have joints too, but do not join classes."""
    items = {item.strip() for item in _JOINT.split(label)} - {""}
    if _PLAINLY_A_LIST.search(label) or len(items & findings) > 1:
        return True
    if ";" in label and len(items) > 1 and items & findings:
        return True
    return len(spaced := set(label.split())) > 1 and spaced <= findings


def meaning_no_label(labels: Collection[str]) -> set[str]:
    """Those that may say that nobody has labelled the image, or could."""
    found, folded = set(), {label.casefold() for label in labels}
    for label in labels:
        said = "".join(w for w in words(label) if not (w.isdecimal() or w in _FILLER))
        doubtful = _UNLABELLED.fullmatch(said) and not (said == "unclear" and "clear" in folded)
        if doubtful or _is_no_label(label):
            found.add(label)
    return found


def _is_no_label(label: str) -> bool:
    """An empty cell as programs write it, or "unlabelled" itself. NA may stand for a disease."""
    blank = label.casefold() in MISSING - {"na"} or set(label) == {"?"}
    return blank or bool(_SAYS_NO_LABEL.fullmatch("".join(words(label))))


def no_labels(labels: set[str], reading: Reading, where: object) -> set[str]:
    """Those that plainly are none, or that the user says are. "Unclassified" may be a diagnosis."""
    none = labels & {NO_LABEL, *as_names(reading.unlabelled)}
    if not reading.literal_labels:
        unsettled = meaning_no_label(labels) - none - {*reading.kept_classes}
        none |= set(filter(_is_no_label, unsettled))
        if doubtful := sorted(unsettled - none):
            raise BicrclError(
                f"{where}: some labels may be classes, or may mean that an image has no label; for "
                f"each that is a class, pass:{_flags('--keep-class', doubtful)}\n"
                f"and for each whose images are to be left out:{_flags('--unlabelled', doubtful)}"
            )
    return none


def without_unlabelled(
    parts: dict[str, ImageSet], reading: Reading, where: object
) -> dict[str, ImageSet]:
    labels = {label for part in parts.values() for label in part.labels}
    if not (none := no_labels(labels, reading, where)):
        return parts
    shown = ", ".join(map(repr, sorted(none)[:5]))
    unasked = none - {NO_LABEL, *as_names(reading.unlabelled)}
    advice = "; --keep-class NAME takes one as a class" * bool(unasked)
    if none == labels:
        raise BicrclError(f"{where}: no image has a label, only {shown}{advice}")
    lacking = [sample for part in parts.values() for sample in part.of(none).samples]
    reading.leave_out(where, lacking, f"with no label ({shown})", advice)
    return {name: rest for name, part in parts.items() if (rest := part.of(labels - none))}
