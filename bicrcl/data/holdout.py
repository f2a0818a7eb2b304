"""Set test images aside where the data has none, keeping related images on one side."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bicrcl.data.imageset import ImageSet, own_group
from bicrcl.data.targets import Findings
from bicrcl.errors import BicrclError
from bicrcl.utils.names import SEPARATOR
from bicrcl.utils.progress import log


def hold_out(
    images: ImageSet, share: float, seed: int, *ties: Sequence[Hashable]
) -> tuple[ImageSet, ImageSet]:
    """The rest, and about `share` of each class. Every class keeps a training image.

    Each of `ties` has a value per image, and images that share a value stay together.
    """
    groups = _connected(len(images), ties)
    kinds = {label: _kinds(label) for label in set(images.labels)}
    totals, held = Counter(k for label in images.labels for k in kinds[label]), Counter[str]()
    test = np.zeros(len(images), bool)
    # Findings pull against each other, so the worst miss weighs most, and a group may go back.
    power, passes = (2, 3) if images.multi_label else (1, 1)

    def miss(label: str, extra: int) -> float:
        """As a share of the class, so that a rare one counts as much as a common one."""
        return abs((held[label] + extra) / totals[label] - share) ** power

    for index in np.tile(np.random.RandomState(seed).permutation(len(groups)), passes):
        counts = Counter(k for row in groups[index] for k in kinds[images.labels[row]])
        if back := test[groups[index][0]]:
            counts = Counter({label: -n for label, n in counts.items()})
        closer = sum(miss(label, n) - miss(label, 0) for label, n in counts.items()) < 0
        if closer and all(held[label] + n < totals[label] for label, n in counts.items()):
            held.update(counts)
            test[groups[index]] = not back
    return _divided(images, test)


def _kinds(label: str) -> list[str]:
    """What an image counts towards: its class, or each finding's `NAME=1` or `NAME=0`."""
    return label.split(SEPARATOR) if isinstance(label, Findings) else [label]


def by_patient(parts: Sequence[ImageSet]) -> list[ImageSet]:
    """Scanned images, grouped by DICOM's PatientID if that tells any of them apart."""
    ids = {sample.patient for part in parts for sample in part.samples}
    if (patients := len(ids - {None, ""})) < 2:
        if ids - {None}:
            log.info("PatientID is blank or the same in all DICOM files, so each counts by itself")
        return list(parts)
    log.info("Grouping by PatientID: the images of each of %d patients stay together", patients)
    return [*map(_with_patients, parts)]


def _with_patients(images: ImageSet) -> ImageSet:
    """A group that it has already, such as a row's folder, goes whole to its patient."""
    groups = images.groups or [*map(own_group, images.samples)]
    patients = {g: s.patient for g, s in zip(groups, images.samples, strict=True) if s.patient}
    return replace(images, groups=[patients.get(group, group) for group in groups])


def split_by_name(images: ImageSet, share: float) -> tuple[ImageSet, ImageSet]:
    """The rest, and the first `share` of each class in the order of its file names' SHA-256.

    It needs no seed, so a published split can be made again from the files alone.
    """
    hashes = [
        hashlib.sha256(Path(str(s)).name.encode(errors="replace")).hexdigest()
        for s in images.samples
    ]
    images, counts = images.take(np.argsort(hashes, kind="stable")), Counter(images.labels)
    held = images.ranks() < [min(round(share * counts[c]), counts[c] - 1) for c in images.labels]
    return _divided(images, held)


def _divided(images: ImageSet, held: np.ndarray) -> tuple[ImageSet, ImageSet]:
    if not held.any():
        raise BicrclError(
            "there are too few images, or groups of them, to hold any out"
            + "; --group-by SOPInstanceUID counts each DICOM file by itself"
            * any(sample.patient for sample in images.samples)
        )
    return images.take(np.flatnonzero(~held)), images.take(np.flatnonzero(held))


def _connected(count: int, ties: Sequence[Sequence[Hashable]]) -> list[list[int]]:
    parent = list(range(count))

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = row = parent[parent[row]]
        return row

    for values in ties:
        first: dict[Hashable, int] = {}
        for row, value in enumerate(values):
            parent[root(row)] = root(first.setdefault(value, row))
    groups = defaultdict(list)
    for row in range(count):
        groups[root(row)].append(row)
    return list(groups.values())
