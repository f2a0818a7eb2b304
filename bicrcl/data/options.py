"""The options with which every command, and Python, reads DATA, and the account of one reading."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from bicrcl.errors import listing
from bicrcl.slides.scale import MicronsPerPixel, TileMicrons, tile_side
from bicrcl.utils.progress import log
from bicrcl.utils.validation import Flag, Options, PathLike, Text, expected

Masks = Literal["skip", "keep"]
Frames = Annotated[
    Annotated[int, Field(ge=0)] | Literal["all"], expected('a whole number from 0, or "all"')
]
Count = Annotated[int, Field(ge=1), expected("a whole number from 1")]
Data = Any  # a path, or images and labels in memory


class ReadingOptions(Options):
    """Every default is None, so that --resume can tell what a call leaves out."""

    images: PathLike | None = None
    image_column: Text | None = None
    label_column: Text | None = None
    split_column: Text | None = None  # or "folders" for those in the paths, or "none"
    class_level: Count | None = None
    encoding: Text | None = None
    frame: Frames | None = None
    masks: Masks | None = None
    literal_labels: Flag = None
    tile_microns: TileMicrons | None = None
    mpp: MicronsPerPixel | None = None
    outline_tiles: Count | None = None

    def reading(self) -> dict[str, Any]:
        """Keywords for `read_dataset`, without the fields of a subclass."""
        return {name: getattr(self, name) for name in ReadingOptions.model_fields}


class Reading(ReadingOptions):
    """One reading of DATA. It notes what it chose and what it left out, for the user to check."""

    group_by: str | None = None
    for_scoring: bool = False  # then an outline gives all its tiles, however large it is
    choices: list[str] = Field(default_factory=list)
    left_out: Counter[str] = Field(default_factory=Counter)  # images, with a warning
    passed_over: Counter[str] = Field(default_factory=Counter)  # other things, by their names

    @property
    def names_columns(self) -> bool:
        return self.image_column is not None or self.label_column is not None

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


def _named(count: int, things: str) -> str:
    """`things` are in the plural, which the first word that ends in s shows."""
    one = re.sub(r"s\b", "", things, count=1)
    return f"{count:,} {one if count == 1 else things}"
