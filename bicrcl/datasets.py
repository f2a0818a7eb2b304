"""DATA in any of its forms becomes lists of images and labels. No pixel is read here."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from bicrcl.columns import Columns
from bicrcl.errors import BicrclError, listing
from bicrcl.folders import entries, find_images, is_folder, is_image
from bicrcl.images import Frame
from bicrcl.names import check_names, composed
from bicrcl.npz import ArrayRow, read_npz
from bicrcl.progress import log
from bicrcl.storage import PathLike
from bicrcl.tables import PART_NAMES, read_table

Source = str | ArrayRow
T = TypeVar("T")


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

    def take(self, indices: Iterable[int]) -> Self:
        rows = np.fromiter(indices, np.int64)
        return replace(self, **{name: _rows(column, rows) for name, column in vars(self).items()})

    def of(self, classes: Collection[str]) -> Self:
        wanted = set(classes)
        return self.take(i for i, label in enumerate(self.labels) if label in wanted)

    def shuffled(self, random: np.random.RandomState) -> Self:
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


def _rows(column: Sequence[T] | np.ndarray, rows: np.ndarray) -> Any:
    return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]


@dataclass(frozen=True)
class Dataset:
    """DATA's parts by name. Data that is not divided has the one part "all"."""

    path: Path
    parts: dict[str, ImageSet]
    groups: dict[Source, str]  # the patient or lesion of each image, if that was asked for

    def part(self, *preferred: str) -> ImageSet:
        """The first of these parts that exists, or all of undivided data."""
        for name in (*preferred, "all"):
            if name in self.parts:
                return self.parts[name]
        raise BicrclError(f"{self.path}: has no {preferred[0]} part, only {', '.join(self.parts)}")


def read_dataset(
    data: PathLike,
    images: PathLike | None = None,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    group_by: str | None = None,
    frame: int | None = None,
) -> Dataset:
    """`group_by` is a table's column; for folders, a pattern to find in each image's path."""
    path, columns = Path(data), Columns(image_column, label_column, group_by)
    if images is not None and not Path(images).is_dir():
        raise BicrclError(f"{images}: no such folder of images")
    if not path.exists():
        raise BicrclError(f"{path}: no such file or folder")
    if path.is_file() and is_image(str(path)):
        raise BicrclError(f"{path}: is one image; expected class folders, a table or an .npz file")
    if not path.is_dir() and path.suffix.lower() != ".npz":
        parts, groups = _read_table(path, Path(images) if images else None, columns)
    elif image_column or label_column or (group_by and not path.is_dir()):
        raise BicrclError(f"{path}: is not a table, so it has no columns to name")
    elif path.is_dir():
        parts = _read_folder(path)
        groups = {} if group_by is None else _groups_in_paths(path, parts.values(), group_by)
    else:
        parts, groups = {name: ImageSet(*part) for name, part in read_npz(path).items()}, {}
    for name, part in parts.items():
        spelling = {label: composed(label) for label in set(part.labels)}
        sources = [at_frame(source, frame) for source in part.sources]
        parts[name] = ImageSet(sources, [spelling[x] for x in part.labels])
    check_names((label for part in parts.values() for label in part.labels), path)
    return Dataset(path, parts, groups)


def at_frame(source: T, frame: int | None) -> T | Frame:
    """The same file, with the frame to take if it holds several."""
    is_path = isinstance(source, str | Path)
    return Frame(str(source), frame) if is_path and frame is not None else source


def _read_table(
    path: Path, images: Path | None, columns: Columns
) -> tuple[dict[str, ImageSet], dict[Source, str]]:
    rows, parts = read_table(path, images, columns), {}
    for name in dict.fromkeys(row.part for row in rows):
        own = [row for row in rows if row.part == name]
        parts[name] = ImageSet([row.image for row in own], [row.label for row in own])
    if columns.group is None:
        return parts, {}
    if empty := [row.line for row in rows if not row.group]:
        raise BicrclError(f"{path}: line {empty[0]} has nothing under {columns.group!r}")
    return parts, {row.image: row.group for row in rows}


def _groups_in_paths(root: Path, parts: Iterable[ImageSet], pattern: str) -> dict[Source, str]:
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise BicrclError(f"--group-by {pattern!r}: not a regular expression: {error}") from error
    groups = {}
    for source in (source for part in parts for source in part.sources):
        if not (found := search(Path(str(source)).relative_to(root).as_posix())):
            raise BicrclError(
                f"{source}: does not match --group-by {pattern!r}; for folders, give a regular "
                "expression that finds the patient in an image's path"
            )
        groups[source] = found[found.lastindex or 0]
    return groups


def _read_folder(path: Path) -> dict[str, ImageSet]:
    parts: dict[str, Path] = {}
    others = []
    for entry in filter(is_folder, entries(path)):
        if (name := PART_NAMES.get(entry.name.lower())) is None:
            others.append(entry.name)
        elif parts.setdefault(name, Path(entry)) != Path(entry):
            raise BicrclError(f"{path}: has both {parts[name].name}/ and {entry.name}/; keep one")
    if not parts:
        return {"all": _read_classes(path)}
    if others:
        log.warning("%s: reading only %s, not %s", path, ", ".join(parts), ", ".join(others))
    return {name: _read_classes(folder) for name, folder in parts.items()}


def _read_classes(path: Path) -> ImageSet:
    sources: list[str] = []
    labels: list[str] = []
    loose = []
    for entry in entries(path):
        if is_folder(entry):
            found = find_images(Path(entry))
            if not found:
                log.warning("%s: holds no images, so it is not a class", entry.path)
            sources += found
            labels += [entry.name] * len(found)
        elif entry.is_symlink() and not Path(entry).exists():
            raise BicrclError(f"{entry.path}: is a link that leads nowhere")
        elif is_image(entry.path):
            loose.append(entry.name)
    if not sources:
        raise BicrclError(f"{path}: no class folders with images; expected {path}/CLASS/IMAGE")
    if loose:
        log.warning("%s: passing over images in no class folder:%s", path, listing(loose, 3))
    return ImageSet(sources, labels)
