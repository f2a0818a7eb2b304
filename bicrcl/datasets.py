"""DATA in any of its forms becomes lists of images and labels. No pixel is read here."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bicrcl.errors import BicrclError, listing
from bicrcl.images import SUFFIXES
from bicrcl.npz import ArrayRow, read_npz
from bicrcl.progress import log
from bicrcl.storage import PathLike
from bicrcl.tables import read_table

Source = str | ArrayRow
PARTS = ("train", "val", "test")


@dataclass(frozen=True)
class ImageSet:
    sources: Sequence[Source]
    labels: Sequence[str]

    def __len__(self) -> int:
        return len(self.sources)

    def __add__(self, other: "ImageSet") -> "ImageSet":
        return ImageSet([*self.sources, *other.sources], [*self.labels, *other.labels])

    @property
    def classes(self) -> list[str]:
        """Sorted by name, or by value where the names are numbers."""
        names = sorted(set(self.labels))
        return sorted(names, key=int) if all(name.isdecimal() for name in names) else names

    def take(self, indices: Iterable[int]) -> "ImageSet":
        indices = list(indices)
        return ImageSet([self.sources[i] for i in indices], [self.labels[i] for i in indices])

    def of(self, classes: Collection[str]) -> "ImageSet":
        wanted = set(classes)
        return self.take(i for i, label in enumerate(self.labels) if label in wanted)

    def shuffled(self, random: np.random.RandomState) -> "ImageSet":
        return self.take(random.permutation(len(self)))

    def ranks(self) -> np.ndarray:
        """For each image, how many of its class come before it."""
        seen: Counter[str] = Counter()
        ranks = np.empty(len(self), np.int64)
        for index, label in enumerate(self.labels):
            ranks[index] = seen[label]
            seen[label] += 1
        return ranks

    def per_class(self, count: int) -> "ImageSet":
        """The first `count` images of each class."""
        return self.take(np.flatnonzero(self.ranks() < count))

    def evenly(self, count: int) -> "ImageSet":
        """`count` images, taken from the classes in turn, and at least one of each."""
        return self.take(
            np.argsort(self.ranks(), kind="stable")[: max(count, len(set(self.labels)))]
        )

    def targets(self, classes: Sequence[str]) -> np.ndarray:
        """Each label's index in `classes`."""
        index = {name: i for i, name in enumerate(classes)}
        return np.array([index[label] for label in self.labels], np.int64)


@dataclass(frozen=True)
class Dataset:
    """DATA's parts by name. Data that is not divided has the one part "all"."""

    path: Path
    parts: dict[str, ImageSet]

    def part(self, *preferred: str) -> ImageSet:
        """The first of these parts that exists, or all of undivided data."""
        for name in (*preferred, "all"):
            if name in self.parts:
                return self.parts[name]
        raise BicrclError(f"{self.path}: has no {preferred[0]} part, only {', '.join(self.parts)}")


def read_dataset(data: PathLike, images: PathLike | None = None) -> Dataset:
    path = Path(data)
    if images is not None and not Path(images).is_dir():
        raise BicrclError(f"{images}: no such folder of images")
    if path.is_dir():
        return Dataset(path, _read_folder(path))
    if not path.exists():
        raise BicrclError(f"{path}: no such file or folder")
    if path.suffix.lower() in SUFFIXES:
        raise BicrclError(f"{path}: is one image; expected class folders, a table or an .npz file")
    if path.suffix.lower() == ".npz":
        return Dataset(path, {name: ImageSet(*part) for name, part in read_npz(path).items()})
    return Dataset(path, {"all": ImageSet(*read_table(path, Path(images) if images else None))})


def find_images(folder: Path) -> list[str]:
    """Image files at any depth, sorted by path. Other visible files get a warning."""
    found: list[str] = []
    others: list[str] = []
    for file in _files(folder, frozenset()):
        (found if file.suffix.lower() in SUFFIXES else others).append(str(file))
    if others:
        log.warning("%s: passing over files with no image suffix:%s", folder, listing(others, 3))
    return sorted(found)


def _files(folder: Path, above: frozenset[Path]) -> Iterable[Path]:
    real = folder.resolve()
    if real in above:  # a link that leads back up
        return
    for entry in _entries(folder):
        yield from _files(Path(entry), above | {real}) if entry.is_dir() else [Path(entry)]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise BicrclError(f"{folder}: {error.strerror}") from error
    system = ("__MACOSX", "Thumbs.db", "desktop.ini")
    return [e for e in entries if not e.name.startswith(".") and e.name not in system]


def _read_folder(path: Path) -> dict[str, ImageSet]:
    folders = {entry.name: Path(entry) for entry in _entries(path) if entry.is_dir()}
    parts = {name.lower(): folder for name, folder in folders.items() if name.lower() in PARTS}
    if not parts:
        return {"all": _read_classes(path)}
    if others := [name for name in folders if name.lower() not in PARTS]:
        log.warning("%s: reading only %s, not %s", path, ", ".join(parts), ", ".join(others))
    return {name: _read_classes(folder) for name, folder in parts.items()}


def _read_classes(path: Path) -> ImageSet:
    sources: list[str] = []
    labels: list[str] = []
    loose = []
    for entry in _entries(path):
        if entry.is_dir():
            found = find_images(Path(entry))
            if not found:
                log.warning("%s: holds no images, so it is not a class", entry.path)
            sources += found
            labels += [entry.name] * len(found)
        elif Path(entry).suffix.lower() in SUFFIXES:
            loose.append(entry.name)
    if not sources:
        raise BicrclError(f"{path}: no class folders with images; expected {path}/CLASS/IMAGE")
    if loose:
        log.warning("%s: passing over images in no class folder:%s", path, listing(loose, 3))
    return ImageSet(sources, labels)
