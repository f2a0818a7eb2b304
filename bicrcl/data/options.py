"""The options with which every command, and Python, reads DATA, and the account of one reading."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from bicrcl.errors import listing
from bicrcl.slides.scale import MicronsPerPixel, TileMicrons, tile_side
from bicrcl.utils.names import composed
from bicrcl.utils.progress import log
from bicrcl.utils.validation import (
    Anything,
    Flag,
    Names,
    Options,
    Ordinal,
    PathLike,
    Text,
    expected,
    option,
)

Masks = Literal["skip", "keep"]
Frames = Annotated[Ordinal | Literal["all"], expected('a whole number from 0, or "all"')]
Count = Annotated[int, Field(ge=1), expected("a whole number from 1")]
Data = Anything  # a path, or images and labels in memory
FrameOption = Annotated[
    Frames | None, option("Where a file has several: one frame, from 0, or all.", "N|all")
]
GROUP_BY = "The patient of each image: a table's column, a DICOM keyword, or a pattern in the path."
GroupByOption = Annotated[Text | None, option(GROUP_BY, "COLUMN|PATTERN")]
TileMicronsOption = Annotated[
    TileMicrons | None, option("A tile's side in microns. A run keeps it.", "112")
]
MppOption = Annotated[
    MicronsPerPixel | None, option("The slides' microns a pixel, in place of their own.", "0.25")
]


class TableOptions(Options):
    """All that it takes to find a table's images."""

    images: PathLike | None = option("Where a table's images lie, if not beside it.", "FOLDER")
    image_column: Text | None = option("A table's column of images, if unclear.", "NAME")
    encoding: Text | None = option("A table's encoding, such as cp1250.", "NAME")


class ReadingOptions(TableOptions):
    label_column: Text | None = option(
        "A table's column of labels, if unclear; or its columns of findings.", "NAME|A,B"
    )
    split_column: Text | None = option(
        "What divides a table into train and test, if unclear.", "NAME|folders|none"
    )
    class_level: Count | None = option("Which level of folders is the classes, from 1.", "N")
    frame: FrameOption = None
    masks: Masks | None = option("What to do with segmentation masks.")
    keep_class: Names | None = option("A doubtful label is one class.", "NAME", repeated=True)
    unlabelled: Names | None = option(
        "Leave out the images of this label, or this finding.", "NAME", repeated=True
    )
    literal_labels: Flag = option("Take each label as a class, even a list of findings.")
    tile_microns: TileMicronsOption = None
    mpp: MppOption = None
    outline_tiles: Count | None = option("The most tiles from one outline.", "N")

    def reading(self) -> dict[str, Any]:
        """Keywords for `read_dataset`, without the fields of a subclass."""
        return {name: getattr(self, name) for name in ReadingOptions.model_fields}


class LessonOptions(ReadingOptions):
    """For DATA that is to be learnt."""

    group_by: GroupByOption = None
    skip_unreadable: Flag = option("Go on without the images that cannot be read.")
    receipts: PathLike | None = option(
        "Write a row for each image, to --forget it by later.", "FILE.csv"
    )


class Reading(ReadingOptions):
    """One reading of DATA. It notes what it chose and what it left out, for the user to check."""

    group_by: str | None = None
    for_scoring: bool = False  # then an outline gives all its tiles, however large it is
    skip_unreadable: Flag = False
    to_predict: bool = False  # then a table needs no labels, and each of its rows stays
    multi_label: Flag = False
    known_findings: list[str] = Field(default_factory=list)  # those that "No Finding" alone denies
    choices: list[str] = Field(default_factory=list)
    left_out: Counter[str] = Field(default_factory=Counter)  # images, with a warning
    passed_over: Counter[str] = Field(default_factory=Counter)  # other things, by their names

    @property
    def names_columns(self) -> bool:
        return self.image_column is not None or self.label_column is not None

    @property
    def kept_classes(self) -> list[str]:
        return as_names(self.keep_class)

    @property
    def one_frame(self) -> int | None:
        return None if self.frame == "all" else self.frame

    def note(self, choice: str) -> None:
        if choice not in self.choices:
            self.choices.append(choice)

    def leave_out(
        self, where: object, images: Sequence[object], why: str, advice: str = ""
    ) -> None:
        """`why` follows a count of images, as in "3 images with no label"."""
        if images:
            self.left_out[things := f"images {why}"] += len(images)
            counted, names = _named(len(images), things), listing([*map(str, images)], 3)
            log.warning("%s: leaving out %s%s:%s", where, counted, advice, names)

    def account(self) -> tuple[str, str]:
        """What it chose, and what it left out."""
        counts = (self.left_out + self.passed_over).items()
        return "; ".join(self.choices), "; ".join(_named(n, things) for things, n in counts)


def at_scale(reading: Mapping[str, Any], learnt: float | None) -> dict[str, Any]:
    """Keywords for `read_dataset`, with which slides give tiles of the side that a model learnt."""
    asked = ReadingOptions(tile_microns=reading.get("tile_microns")).tile_microns
    return {**reading, "tile_microns": tile_side(learnt, asked)}


def as_names(given: Names | None) -> list[str]:
    return [composed(str(name)) for name in ([given] if isinstance(given, str) else given or ())]


def _named(count: int, things: str) -> str:
    """`things` are in the plural, which the first word that ends in s shows."""
    one = re.sub(r"s\b", "", things, count=1)
    return f"{count:,} {one if count == 1 else things}"
