"""DATA in any of its forms becomes lists of images and labels."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.data.columns import is_dicom_keyword
from bicrcl.data.folders import Finder, below_common_folder
from bicrcl.data.frames import every_frame, only_pictures
from bicrcl.data.imageset import ImageSet
from bicrcl.data.labels import PART_NAMES, check_meaning, without_repeats, without_unlabelled
from bicrcl.data.layout import read_folder
from bicrcl.data.masks import without_masks
from bicrcl.data.npz import read_npz
from bicrcl.data.objects import NAME, frame_table, read_objects
from bicrcl.data.options import Data, Reading, ReadingOptions
from bicrcl.data.slides import holds_slides, read_slides
from bicrcl.data.tables import as_parts, entries_of, read_table
from bicrcl.errors import BicrclError, listing
from bicrcl.images import dicom_tag, looks_like_an_image
from bicrcl.utils.names import check_names, composed
from bicrcl.utils.validation import PathLike

CLASSES_SHOWN = 30


@dataclass(frozen=True)
class Dataset:
    """DATA's parts by name. Data that is not divided has the one part "all"."""

    path: Path
    parts: dict[str, ImageSet]
    reading: Reading = field(default_factory=Reading, compare=False)
    unnamed: bool = False  # its labels are a PyTorch Dataset's own numbering

    def part(self, *preferred: str) -> ImageSet:
        """The first of these parts that exists, or all of undivided data."""
        for name in (*preferred, "all"):
            if name in self.parts:
                return self.parts[name]
        raise BicrclError(f"{self.path}: has no {preferred[0]} part, only {', '.join(self.parts)}")

    def describe(self) -> str:
        """A few lines on how it was read, for the user to check."""
        chosen, left_out = self.reading.account()
        lines = [f"Read {self.path}" + f": {chosen}" * bool(chosen)]
        for name in sorted(self.parts, key=["all", "train", "val", "test"].index):
            counts, classes = Counter(self.parts[name].labels), self.parts[name].classes
            shown = [f"{label} ({counts[label]:,})" for label in classes[:CLASSES_SHOWN]]
            shown += [f"and {len(classes) - len(shown):,} more"] * (len(classes) > len(shown))
            lines.append(f"  {name}, {counts.total():,} images: {', '.join(shown)}")
        return "\n".join(lines + [f"  left out: {left_out}"] * bool(left_out))

    def check_undivided(self) -> None:
        """Before all of it is learnt. A table's paths may show parts that it has no column for."""
        if self.reading.split_column or self.reading.literal_labels or "all" not in self.parts:
            return
        if len(sides := sorted(set(_sides(self.parts["all"])))) > 1:
            raise BicrclError(
                f"{self.path}: its images lie in folders for {' and '.join(sides)}; pass "
                "--split-column folders to keep those parts, or --split-column none to learn all"
            )

    def check_numbering(self, known: Collection[str]) -> None:
        """Each Dataset counts its classes from 0, so its 0 need not be the 0 that a run knows."""
        labels = self.part("train").classes if self.unnamed else []
        if (same := [x for x in labels if x in known]) and not self.reading.literal_labels:
            raise BicrclError(
                f"{self.path}: the Dataset has no class names, and the run already has classes "
                f"called {', '.join(same[:10])}; give the Dataset a list `classes` of its names, "
                "or pass literal_labels=True if its numbers mean the same classes"
            )


def read_dataset(
    data: Data,
    images: PathLike | None = None,
    *,
    group_by: str | None = None,
    argument: str = "DATA",
    for_scoring: bool = False,
    **reading: Any,
) -> Dataset:
    """`reading` are the fields of `ReadingOptions`. `argument` is what messages call `data`.

    `group_by` is a table's column, a DICOM keyword, or a pattern to find in each image's path.
    """
    options = ReadingOptions(images=images, **reading)
    how, unnamed = Reading(**dict(options), group_column=group_by, for_scoring=for_scoring), False
    # os.path's tests give False, where Path's raise, for a name that no file can have.
    if images and not os.path.isdir(images):  # noqa: PTH112
        raise BicrclError(f"{images}: no such folder of images")
    if isinstance(data, str | os.PathLike):
        # A plain word finds the same text in every path, so it can only mean a label file's column.
        if os.path.isdir(path := Path(data)) and not re.fullmatch(r"[\w -]+", group_by or ""):  # noqa: PTH112
            how = how.model_copy(update={"group_column": None})
        if os.path.exists(path) and holds_slides(path):  # noqa: PTH110
            parts = {n: _by_patient(p, group_by) for n, p in read_slides(path, how).items()}
        else:
            parts = _read_path(path, how)
    elif hasattr(data, "columns"):
        path, parts = NAME, _read_frame(data, how)
    elif how.names_columns or (group_by and not is_dicom_keyword(group_by)):
        raise BicrclError("only a table or a DataFrame has columns to name")
    else:
        found, unnamed = read_objects(data, argument)
        path, parts = NAME, {"all": found}
    if how.split_column == "folders" and (whole := parts.get("all")):
        sides = np.array(_sides(whole))
        parts = {str(name): whole.take(np.flatnonzero(sides == name)) for name in np.unique(sides)}
        how.note("parts from the folders in the paths")
    parts = only_pictures(parts, how, path)
    for name, part in parts.items():
        spelling = {label: composed(label) for label in set(part.labels)}
        samples = [sample.at_frame(how.one_frame) for sample in part.samples]
        part = replace(part, samples=samples, labels=[spelling[x] for x in part.labels])
        parts[name] = without_masks(part, how, path)
    parts = without_unlabelled(parts, how, path)
    labels = dict.fromkeys(label for part in parts.values() for label in part.labels)
    if not how.literal_labels:
        check_meaning(labels, path)
    check_names(labels, path, known=labels if how.literal_labels else ())
    parts = {
        name: _grouped(without_repeats(p, how, path), group_by, path) for name, p in parts.items()
    }
    if how.frame == "all":
        parts = {name: every_frame(part) for name, part in parts.items()}
    return Dataset(path, parts, how, unnamed)


def _read_path(path: Path, reading: Reading) -> dict[str, ImageSet]:
    if not os.path.exists(path):  # noqa: PTH110
        raise BicrclError(f"{path}: no such file or folder")
    if path.is_dir():
        return read_folder(path, reading)
    if path.is_file() and looks_like_an_image(str(path)):
        raise BicrclError(f"{path}: is one image; expected class folders, a table or an .npz file")
    if path.suffix.lower() != ".npz":
        return as_parts(read_table(path, reading))
    if reading.names_columns or reading.group_column:
        raise BicrclError(f"{path}: is not a table, so it has no columns to name")
    return {name: ImageSet(*part) for name, part in read_npz(path).items()}


def _read_frame(frame: Any, reading: Reading) -> dict[str, ImageSet]:
    finder = Finder(Path(reading.images or ""))
    try:
        return as_parts(entries_of(frame_table(frame), reading, finder, "the DataFrame"))
    except BicrclError as error:  # in Python, a flag is a keyword
        text = re.sub(r"(?<= )--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise BicrclError(text) from None


def _sides(images: ImageSet) -> list[str]:
    """For each image, the part that the nearest of its folders is named as, or else "train"."""
    paths = below_common_folder(images.samples)[1]
    folders = (path.lower().split("/")[-2::-1] for path in paths)
    return [next(filter(None, map(PART_NAMES.get, names)), "train") for names in folders]


def _grouped(images: ImageSet, group_by: str | None, path: Path) -> ImageSet:
    if group_by is None or images.groups is not None:
        return images
    if is_dicom_keyword(group_by):
        return replace(images, groups=groups_in_tags(map(str, images.samples), group_by))
    within = (os.path.relpath(str(sample), path) for sample in images.samples)
    return replace(images, groups=groups_in_paths(within, group_by))


def _by_patient(tiles: ImageSet, group_by: str | None) -> ImageSet:
    """Tiles come grouped by slide. A pattern or a DICOM keyword joins a patient's slides."""
    if group_by is None or group_by.lower() == "slide":
        return tiles
    slides = {
        name: str(tile.slide) for name, tile in zip(tiles.groups or [], tiles.samples, strict=True)
    }
    if is_dicom_keyword(group_by):
        found = groups_in_tags(slides.values(), group_by)
    else:
        found = groups_in_paths(slides, group_by)
    patients = dict(zip(slides, found, strict=True))
    return replace(tiles, groups=[patients[name] for name in tiles.groups or []])


def groups_in_tags(paths: Iterable[str], keyword: str) -> list[str]:
    """Each file's value of a DICOM attribute. No message may quote one."""
    found = [(path, dicom_tag(path, keyword)) for path in paths]
    if lacking := [path for path, value in found if value is None]:
        raise BicrclError(
            f"--group-by {keyword}: {len(lacking)} images have no such DICOM attribute; remove "
            f"them, or group by a table's column or a pattern in the path:{listing(lacking, 5)}"
        )
    return [str(value) for _, value in found]


def groups_in_paths(paths: Iterable[str], pattern: str) -> list[str]:
    """What the pattern's last bracket finds in each, or else the whole pattern."""
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise BicrclError(f"--group-by {pattern!r}: not a regular expression: {error}") from error
    groups = []
    for sample in paths:
        if not (found := search(Path(sample).as_posix())):
            raise BicrclError(
                f"{sample}: does not match --group-by {pattern!r}; for folders, give a regular "
                "expression that finds the patient in an image's path"
            )
        groups.append(found[found.lastindex or 0])
    return groups
