"""Labels that are sound as text, but do not give each image one class."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import Reading
from bicrcl.errors import BicrclError, listing
from bicrcl.utils.names import words

PART_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
PART_NAMES |= {"val": "val", "valid": "val", "validation": "val"}
CONTAINERS = {"images", "imgs", "img", "data", "dataset", "set", "split", "part", "batch"}
# What programs write in a cell that has no value.
MISSING = {"", "na", "n/a", "nan", "<na>", "null", "?", "#n/a", "#name?", "#ref!", "#value!"}
NO_LABEL = "(no label)"  # stands where a format has its own way to say so
ODD_CLASHES = 0.02  # the share of images under two labels that may be slips
_FILLER = {*CONTAINERS, *PART_NAMES, "cases", "files", "yet"}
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


def check_meaning(labels: Collection[str], where: object, known: Collection[str] = ()) -> None:
    """Refuse lists of findings, and parts' names. `known` are classes already, and pass."""
    findings = {name.casefold() for name in (*labels, *known)}
    new = sorted(set(labels) - set(known))
    if lists := [label for label in new if _is_list(label.casefold(), findings)]:
        raise BicrclError(
            f"{where}: is multi-label, but each image must have one class; give each one finding, "
            f"or pass --literal-labels to make a class of each of these lists:{listing(lists, 5)}"
        )
    named = [parts_named(label) for label in new]
    if all(named) and len(set[str]().union(*named)) > 1:
        raise BicrclError(
            f"{where}: the labels {', '.join(new[:5])} name parts of the data, not classes; "
            "pass --literal-labels if they are classes"
        )


def _is_list(label: str, findings: set[str]) -> bool:
    """Names such as "carcinoma, nodular" and "3+4" have joints too, but do not join classes."""
    items = {item.strip() for item in _JOINT.split(label)} - {""}
    if _PLAINLY_A_LIST.search(label) or len(items & findings) > 1:
        return True
    if ";" in label and len(items) > 1 and items & findings:
        return True
    return len(spaced := set(label.split())) > 1 and spaced <= findings


def meaning_no_label(labels: Collection[str]) -> set[str]:
    """Those that say that nobody has labelled the image, or could. NA may stand for a disease."""
    found, folded = set(), {label.casefold() for label in labels}
    for label in labels:
        said = "".join(w for w in words(label) if not (w.isdecimal() or w in _FILLER))
        blank = label.casefold() in MISSING - {"na"} or set(label) == {"?"}
        if (blank or _UNLABELLED.fullmatch(said)) and not (said == "unclear" and "clear" in folded):
            found.add(label)
    return found


def without_unlabelled(
    parts: dict[str, ImageSet], reading: Reading, where: object
) -> dict[str, ImageSet]:
    labels = {label for part in parts.values() for label in part.labels}
    none = meaning_no_label(labels)
    # A column that the user chose, and that holds nothing else, is taken at its word.
    if reading.literal_labels or (none == labels and reading.label_column):
        none &= {NO_LABEL}
    if not none:
        return parts
    shown = ", ".join(map(repr, sorted(none)[:5]))
    advice = "; --literal-labels takes each name as a class" * (none != {NO_LABEL})
    if none == labels:
        raise BicrclError(f"{where}: no image has a label, only {shown}{advice}")
    lacking = [sample for part in parts.values() for sample in part.of(none).samples]
    reading.leave_out(where, lacking, f"with no label ({shown})", advice)
    return {name: rest for name, part in parts.items() if (rest := part.of(labels - none))}


def without_repeats(images: ImageSet, reading: Reading, where: object) -> ImageSet:
    """A table may have a row for each reader or finding. Each image is to count once."""
    names: list[Any] = [s.file if s.is_file else s for s in images.samples]
    if len(set(names)) == len(names):
        return images
    if reading.literal_labels:
        joined = {
            name: "|".join(sorted({*"|".join(found).split("|")}))
            for name, found in _labels_of(images, names).items()
        }
        images = replace(images, labels=[joined[name] for name in names])
    advice = "give each image one label, or pass --literal-labels to make a class of each set"
    clashing, first = _clashing(images, names, reading, where, advice), dict[Hashable, int]()
    again = [
        images.samples[row]
        for row, name in enumerate(names)
        if name not in clashing and first.setdefault(name, row) != row
    ]
    reading.leave_out(where, again, "listed a second time")
    return images.take(first.values())


def without_clashes(images: ImageSet, where: object) -> ImageSet:
    """For scanned images: the same pixels may lie under two labels, in files of any name."""
    keys = images.keys
    clashing = _clashing(images, keys, Reading(), where, "keep each image under one label only")
    return images.take(row for row, key in enumerate(keys) if key not in clashing)


def _labels_of(images: ImageSet, names: Sequence[Hashable]) -> dict[Hashable, set[str]]:
    found = defaultdict(set)
    for name, label in zip(names, images.labels, strict=True):
        found[name].add(label)
    return found


def _clashing(
    images: ImageSet, names: Sequence[Hashable], reading: Reading, where: object, advice: str
) -> Collection[Hashable]:
    """The `names` that have several labels. Many are refused, and the odd one is reported."""
    labels = _labels_of(images, names)
    places: dict[Hashable, dict[str, object]] = defaultdict(dict)
    for name, sample, label in zip(names, images.samples, images.labels, strict=True):
        if len(labels[name]) > 1:
            places[name].setdefault(label, sample)
    lines = [
        " = ".join(f"{s} ({label})" for label, s in found.items()) for found in places.values()
    ]
    remaining = {label for found in labels.values() if len(found) == 1 for label in found}
    if len(lines) > max(ODD_CLASHES * len(labels), 1) or remaining != set(images.labels):
        raise BicrclError(
            f"{where}: is multi-label: {len(lines):,} of its {len(labels):,} images are under "
            f"different labels, but each must have one class; {advice}:{listing(lines, 5)}"
        )
    reading.leave_out(where, lines, "under different labels")
    return places.keys()
