"""DATA in any of its forms becomes lists of images and labels."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bicrcl.data.checks.labels import check_meaning, part_among, without_unlabelled
from bicrcl.data.checks.masks import without_masks
from bicrcl.data.checks.repeats import without_repeats
from bicrcl.data.folders import Finder, below_common_folder
from bicrcl.data.frames import every_frame, only_pictures
from bicrcl.data.grouping import Grouping
from bicrcl.data.imageset import Entry, ImageSet, as_parts, own_group
from bicrcl.data.options import Data, Frames, Reading, ReadingOptions, TableOptions
from bicrcl.data.sources.findings import with_findings
from bicrcl.data.sources.layout import NEEDS_A_TABLE, read_folder
from bicrcl.data.sources.npz import read_npz
from bicrcl.data.sources.objects import NAME, frame_table, read_objects
from bicrcl.data.sources.slides import holds_slides, read_slides
from bicrcl.data.sources.tables import TABLES, entries_of, read_table
from bicrcl.data.targets import ABSENT, PRESENT, UNKNOWN
from bicrcl.errors import BicrclError
from bicrcl.images import looks_like_an_image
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
            part, classes = self.parts[name], self.parts[name].classes
            shown = _counted(part, classes[:CLASSES_SHOWN])
            shown += [f"and {len(classes) - len(shown):,} more"] * (len(classes) > len(shown))
            first, joint = ("\n    ", "\n    ") if part.multi_label else (" ", ", ")
            lines.append(f"  {name}, {len(part):,} images:{first}{joint.join(shown)}")
        return "\n".join(lines + [f"  left out: {left_out}"] * bool(left_out))

    def check_undivided(self) -> None:
        """Before all of it is learnt. A table's paths may show parts that it has no column for."""
        if self.reading.split_column or "all" not in self.parts:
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
    skip_unreadable: bool = False,
    multi_label: bool = False,
    known_findings: Iterable[str] = (),
    **reading: Any,
) -> Dataset:
    """`reading` are the fields of `ReadingOptions`. `argument` is what messages call `data`.

    `group_by` is a table's column, a DICOM keyword, or a pattern to find in each image's path.
    With `multi_label`, a table of nothing but "No Finding" says that `known_findings` are absent.
    """
    if isinstance(data, ImageSet):  # it has been read and checked already
        how = Reading(literal_labels=True, split_column="none", multi_label=data.multi_label)
        return Dataset(NAME, {"all": data}, how)
    options = ReadingOptions(images=images, **reading)
    grouping = None if group_by is None else Grouping(group_by)
    purpose: dict[str, Any] = {"for_scoring": for_scoring, "skip_unreadable": skip_unreadable}
    purpose |= {"multi_label": multi_label, "known_findings": [*known_findings]}
    how, unnamed = Reading(**dict(options), group_by=group_by, **purpose), False
    _check_folder(images)
    if isinstance(data, str | os.PathLike):
        parts = _read_path(path := Path(data), how)
    elif hasattr(data, "columns"):
        path, parts = NAME, as_parts(_read_frame(data, how))
    elif how.names_columns or (grouping and grouping.is_word):
        raise BicrclError("only a table or a DataFrame has columns to name")
    else:
        found, unnamed = read_objects(data, argument, how)
        path, parts = NAME, {"all": found}
    if how.split_column == "folders" and (whole := parts.get("all")):
        sides = np.array(_sides(whole))
        parts = {str(name): whole.take(np.flatnonzero(sides == name)) for name in np.unique(sides)}
        how.note("parts from the folders in the paths")
    parts = only_pictures(parts, how, path)
    for name, part in parts.items():
        samples = [sample.at_frame(how.one_frame) for sample in part.samples]
        parts[name] = without_masks(replace(part, samples=samples), how, path)
    parts = (with_findings if multi_label else _with_classes)(parts, how, path)
    parts = {name: without_repeats(part, how, path) for name, part in parts.items()}
    ungrouped = {name: part for name, part in parts.items() if part.groups is None}
    if ungrouped:
        parts |= _grouped(ungrouped, grouping) if grouping else _by_slide(ungrouped)
    if how.frame == "all":
        parts = {name: every_frame(part) for name, part in parts.items()}
    return Dataset(path, parts, how, unnamed)


def is_table(data: Data) -> bool:
    """A DataFrame, or a file that is named as a table."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data).lower().endswith(TABLES) and not os.path.isdir(data)  # noqa: PTH112
    return hasattr(data, "columns")


def read_rows(
    data: Data, asked: TableOptions, frame: Frames | None, group_by: str | None
) -> tuple[Any, Sequence[str] | None]:
    """The images of a table that is to be predicted, in its order. Other data stands for itself.

    Also their groups, if `group_by` is one of its columns.
    """
    given = asked.given(TableOptions)
    if not is_table(data):
        if given:
            raise BicrclError(f"--{min(given).replace('_', '-')} is for one table, given alone")
        return data, None
    _check_folder(asked.images)
    how = Reading(**given, frame=frame, group_by=group_by, to_predict=True)
    rows = _read_frame(data, how) if hasattr(data, "columns") else read_table(Path(data), how)
    images = as_parts(rows)["all"]
    return images.samples, images.groups if group_by else None


def _check_folder(images: PathLike | None) -> None:
    # os.path's tests give False, where Path's raise, for a name that no file can have.
    if images and not os.path.isdir(images):  # noqa: PTH112
        raise BicrclError(f"{images}: no such folder of images")


def _with_classes(
    parts: dict[str, ImageSet], reading: Reading, where: object
) -> dict[str, ImageSet]:
    parts = {name: replace(p, labels=[*map(composed, p.labels)]) for name, p in parts.items()}
    parts = without_unlabelled(parts, reading, where)
    labels = dict.fromkeys(label for part in parts.values() for label in part.labels)
    if not reading.literal_labels:
        check_meaning(labels, where, reading.kept_classes)
    check_names(labels, where, known=labels if reading.literal_labels else ())
    return parts


def _counted(images: ImageSet, classes: list[str]) -> list[str]:
    if not images.multi_label:
        counts = images.counts
        return [f"{name} ({counts[name]:,})" for name in classes]
    marks = {PRESENT: "present", ABSENT: "absent", UNKNOWN: "unknown"}
    return [
        f"{name}: {', '.join(f'{(own == mark).sum():,} {word}' for mark, word in marks.items())}"
        for name, own in zip(classes, images.targets(classes).T, strict=True)
    ]


def _read_path(path: Path, reading: Reading) -> dict[str, ImageSet]:
    if not os.path.exists(path):  # noqa: PTH110
        raise BicrclError(f"{path}: no such file or folder")
    if holds_slides(path):
        if reading.multi_label:
            raise BicrclError(f"{path}: {NEEDS_A_TABLE}")
        return as_parts(read_slides(path, reading))
    if path.is_dir():
        return as_parts(read_folder(path, reading))
    if path.is_file() and looks_like_an_image(str(path)):
        raise BicrclError(f"{path}: is one image; expected class folders, a table or an .npz file")
    if path.suffix.lower() != ".npz":
        return as_parts(read_table(path, reading))
    if reading.names_columns or reading.group_by:
        raise BicrclError(f"{path}: is not a table, so it has no columns to name")
    return read_npz(path, bool(reading.multi_label))


def _read_frame(frame: Any, reading: Reading) -> list[Entry]:
    finder = Finder(Path(reading.images or ""))
    try:
        return entries_of(frame_table(frame), reading, finder, "the DataFrame")
    except BicrclError as error:  # in Python, a flag is a keyword
        text = re.sub(r"(?<= )--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise BicrclError(text) from None


def _sides(images: ImageSet) -> list[str]:
    """For each image, the part that the nearest of its folders is named as, or else "train"."""
    paths = below_common_folder(images.samples)[1]
    return [part_among(path.split("/")[-2::-1]) or "train" for path in paths]


def _grouped(parts: dict[str, ImageSet], grouping: Grouping) -> dict[str, ImageSet]:
    files = [grouping.file_of(sample) for part in parts.values() for sample in part.samples]
    mixed = len({label for part in parts.values() for label in part.labels}) > 1
    names = iter(grouping.of_all(files, mixed=mixed))
    return {name: replace(p, groups=[*islice(names, len(p))]) for name, p in parts.items()}


def _by_slide(parts: dict[str, ImageSet]) -> dict[str, ImageSet]:
    """A table may name tiles. Those of one slide are much alike, so they stay together."""
    return {
        name: replace(part, groups=[str(s.slide or own_group(s)) for s in part.samples])
        for name, part in parts.items()
        if any(sample.slide for sample in part.samples)
    }
