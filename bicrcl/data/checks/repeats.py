"""Images that DATA has more than once, under one label or several."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import Reading
from bicrcl.errors import BicrclError, listing
from bicrcl.utils.progress import log

ODD_CLASHES = 0.02  # the share of images under two labels that may be slips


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


def warn_of_copies(train: ImageSet, test: ImageSet) -> None:
    """After `without_clashes`. A copy of a training image is learnt once, and is never scored."""
    learnt, first = dict(zip(train.keys, range(len(train)), strict=True)), dict[bytes, int]()
    clashes, repeats = [], []
    for row, (sample, label) in enumerate(zip(test.samples, test.labels, strict=True)):
        if (other := learnt.get(sample.key)) is not None:
            if (theirs := train.labels[other]) != label:
                clashes.append(f"{train.samples[other]} ({theirs}) = {sample} ({label})")
        elif (other := first.setdefault(sample.key, row)) != row:
            repeats.append(f"{test.samples[other]} = {sample} ({label})")
    for kind, lines in ("within the test images", repeats), ("under different labels", clashes):
        if lines:
            log.warning("identical images %s (pairs: %d):%s", kind, len(lines), listing(lines))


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
