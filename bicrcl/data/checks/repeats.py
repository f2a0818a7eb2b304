"""Images that DATA has more than once, under one label or several."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from itertools import combinations, starmap
from typing import Any, cast

from bicrcl.data.checks.labels import ONE_CLASS
from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import Reading
from bicrcl.data.targets import Findings
from bicrcl.errors import BicrclError, listing
from bicrcl.utils.progress import log

ODD_CLASHES = 0.02  # the share of images under two labels that may be slips


def without_repeats(images: ImageSet, reading: Reading, where: object) -> ImageSet:
    """A table may have a row for each reader or finding. Each image is to count once."""
    names: list[Any] = [s.file if s.is_file else s for s in images.samples]
    if len(set(names)) == len(names):
        return images
    images = _completed(images, names)
    advice = "give each image one label, or pass --literal-labels to make a class of each set"
    if images.multi_label:
        advice = "give each image one row, with all its findings"
    elif reading.literal_labels:
        joined = {
            name: "|".join(sorted({*"|".join(found).split("|")}))
            for name, found in _labels_of(images, names).items()
        }
        images = replace(images, labels=[joined[name] for name in names])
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
    images = _completed(images, keys := images.keys)
    clashing = _clashing(images, keys, Reading(), where, "keep each image under one label only")
    return images.take(row for row, key in enumerate(keys) if key not in clashing)


def warn_of_copies(train: ImageSet, test: ImageSet) -> None:
    """After `without_clashes`. A copy of a training image is learnt once, and is never scored."""
    learnt, first = dict(zip(train.keys, range(len(train)), strict=True)), dict[bytes, int]()
    clashes, repeats = [], []
    for row, (sample, label) in enumerate(zip(test.samples, test.labels, strict=True)):
        if (other := learnt.get(sample.key)) is not None:
            if _differ(theirs := train.labels[other], label):
                clashes.append(f"{train.samples[other]} ({theirs}) = {sample} ({label})")
        elif (other := first.setdefault(sample.key, row)) != row:
            repeats.append(f"{test.samples[other]} = {sample} ({label})")
    for kind, lines in ("within the test images", repeats), ("under different labels", clashes):
        if lines:
            log.warning("identical images %s (pairs: %d):%s", kind, len(lines), listing(lines))


def _differ(first: str, second: str) -> bool:
    if isinstance(first, Findings) and isinstance(second, Findings):
        return bool(first.clashes(second))
    return first != second


def _completed(images: ImageSet, names: Sequence[Hashable]) -> ImageSet:
    """Where the findings of an image's copies agree, each copy gets them all."""
    if not images.multi_label:
        return images
    joined = {
        name: Findings.joined(cast(set[Findings], found))
        for name, found in _labels_of(images, names).items()
        if len(found) > 1 and not any(starmap(_differ, combinations(found, 2)))
    }
    return replace(images, labels=[*map(joined.get, names, images.labels)])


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
    rest = images.take(row for row, name in enumerate(names) if name not in places)
    if len(lines) > max(ODD_CLASHES * len(labels), 1) or rest.counts.keys() != images.counts.keys():
        count = f"{len(lines):,} of its {len(labels):,} images"
        cause = f"is multi-label: {count} are under different labels, but {ONE_CLASS}"
        if images.multi_label:
            cause = f"{count} are given more than once, with findings that disagree"
        raise BicrclError(f"{where}: {cause}; {advice}:{listing(lines, 5)}")
    reading.leave_out(where, lines, "under different labels")
    return places.keys()
