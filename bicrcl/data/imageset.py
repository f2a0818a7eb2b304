"""Labelled images, by reference. No pixel is read here."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np

from bicrcl.data.sample import Sample, as_sample
from bicrcl.data.targets import Findings, Targets
from bicrcl.errors import BicrclError
from bicrcl.utils.names import check_names
from bicrcl.utils.progress import log


@dataclass(frozen=True)
class ImageSet:
    samples: Sequence[Sample]
    labels: Sequence[str]  # all plain names, or all `Findings`
    # The patient or lesion of each image, if that was asked for.
    groups: Sequence[str] | None = field(default=None, kw_only=True)

    @classmethod
    def of_files(
        cls, files: Iterable[str], labels: Sequence[str], groups: Sequence[str] | None = None
    ) -> "ImageSet":
        return cls([*map(Sample, files)], labels, groups=groups)

    def __len__(self) -> int:
        return len(self.samples)

    def __add__(self, other: "ImageSet") -> "ImageSet":
        samples, labels = [*self.samples, *other.samples], [*self.labels, *other.labels]
        if self.groups is None and other.groups is None:
            return ImageSet(samples, labels)
        groups = [g for part in (self, other) for g in part.groups or map(own_group, part.samples)]
        return ImageSet(samples, labels, groups=groups)

    @property
    def multi_label(self) -> bool:
        return bool(len(self.labels)) and isinstance(self.labels[0], Findings)

    @property
    def findings(self) -> Sequence[Findings]:
        """Its labels, if it is `multi_label`."""
        return cast(Sequence[Findings], self.labels)

    @property
    def counts(self) -> Counter[str]:
        """The images of each class, or those that have each finding."""
        if self.multi_label:
            return Counter(name for label in self.findings for name in sorted(label.present))
        return Counter(self.labels)

    @property
    def strata(self) -> Sequence[str]:
        """A name for each image, to sample evenly by: its class, or its rarest finding, or ""."""
        if not self.multi_label:
            return self.labels
        counts = self.counts
        return [min(sorted(x.present), key=counts.__getitem__, default="") for x in self.findings]

    @property
    def classes(self) -> list[str]:
        """Sorted by name, or by value where the names are numbers."""
        names = sorted(set(self.labels))
        if self.multi_label:
            names = sorted({name for label in set(self.findings) for name in label.known})
        return sorted(names, key=int) if all(name.isdecimal() for name in names) else names

    @property
    def keys(self) -> list[bytes]:
        """They are empty until the images have been scanned."""
        return [sample.key for sample in self.samples]

    def fingerprint(self) -> str:
        """Of these files together, in any order and under any names."""
        return hashlib.sha256(b"".join(sorted(s.file_hash for s in self.samples))).hexdigest()[:32]

    @property
    def typical_size(self) -> list[int]:
        """The median width and height."""
        return np.median([sample.size for sample in self.samples], 0).astype(int).tolist()

    def take(self, indices: Iterable[int]) -> "ImageSet":
        rows = np.fromiter(indices, np.int64).tolist()
        groups = None if self.groups is None else [self.groups[row] for row in rows]
        samples, labels = [self.samples[r] for r in rows], [self.labels[r] for r in rows]
        return ImageSet(samples, labels, groups=groups)

    def of(self, classes: Collection[str]) -> "ImageSet":
        """Those of these classes; or those labelled for these findings, and only for them."""
        wanted = set(classes)
        if self.multi_label:
            cut = {label: label.only(wanted) for label in set(self.findings)}
            labels = [cut[label] for label in self.findings]
            return replace(self, labels=labels).take(i for i, x in enumerate(labels) if x)
        return self.take(i for i, label in enumerate(self.labels) if label in wanted)

    def shuffled(self, random: np.random.RandomState) -> "ImageSet":
        return self.take(random.permutation(len(self)))

    def reshuffled(self, random: np.random.RandomState) -> "ImageSet":
        """In an order that does not depend on how the classes were interleaved.

        With findings, it does not depend on their names.
        """
        if self.multi_label:
            return self.shuffled(random)
        return self.take(np.argsort(self.labels, kind="stable")).shuffled(random)

    def group_numbers(self) -> list[int]:
        """Each image's group, counted in the order of first sight. With no groups, its own."""
        numbers: dict[object, int] = {}
        groups = self.groups or range(len(self))
        return [numbers.setdefault(group, len(numbers)) for group in groups]

    def ranks(self) -> np.ndarray:
        """For each image, how many of its class come before it."""
        seen: Counter[str] = Counter()
        ranks = np.empty(len(self), np.int64)
        for index, label in enumerate(self.strata):
            ranks[index] = seen[label]
            seen[label] += 1
        return ranks

    def per_class(self, count: int) -> "ImageSet":
        """The first `count` images of each class."""
        return self.take(np.flatnonzero(self.ranks() < count))

    def evenly(self, count: int) -> "ImageSet":
        """`count` images, taken from the classes in turn, and at least one of each."""
        return self.take(
            np.argsort(self.ranks(), kind="stable")[: max(count, len(set(self.strata)))]
        )

    def targets(self, classes: Sequence[str]) -> np.ndarray:
        """As `Targets.values`."""
        return Targets.of(self.labels, classes).values


class Entry(NamedTuple):
    """One image, as a source of DATA lists it."""

    image: str | Sample
    label: str
    part: str = "all"
    group: str | None = None


def as_parts(rows: Sequence[Entry]) -> dict[str, ImageSet]:
    parts = {}
    for name in dict.fromkeys(row.part for row in rows):
        own = [row for row in rows if row.part == name]
        grouped = any(row.group is not None for row in own)
        groups = [row.group or own_group(row.image) for row in own] if grouped else None
        samples = [as_sample(row.image) for row in own]
        parts[name] = ImageSet(samples, [row.label for row in own], groups=groups)
    return parts


def own_group(sample: object) -> str:
    """For an image of no known group."""
    return f"only {sample}"


def known_images(images: ImageSet, classes: list[str], name: object) -> ImageSet:
    """The images of these classes, with a warning about the rest."""
    check_names(images.classes, f"{name}, with the model's classes", known=classes)
    known = images.of(classes)
    unknown = ", ".join(label for label in images.classes if label not in classes)
    if not known:
        raise BicrclError(
            f"{name}: none of its classes ({unknown}) is one of the model's ({', '.join(classes)})"
        )
    if unknown and images.multi_label:
        log.warning("%s: leaving out findings that were not learnt: %s", name, unknown)
    elif unknown:
        left_out = len(images) - len(known)
        log.warning("%s: leaving out %d images of classes not learnt: %s", name, left_out, unknown)
    return known
