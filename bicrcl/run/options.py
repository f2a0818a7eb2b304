"""What `bicrcl-train`, or `bicrcl.train`, can be asked."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SkipValidation, create_model

from bicrcl.config import Config
from bicrcl.data.options import Data, LessonOptions, TileMicronsOption
from bicrcl.runtime.options import DeviceOption
from bicrcl.utils.validation import Flag, Names, Options, PathLike, Renames, expected, option

Paths = Annotated[PathLike | Sequence[PathLike], expected("a path or a list of paths")]
Integer = Annotated[int, expected("a whole number")]
Sizes = Annotated[list[int], expected("a list of whole numbers")]
Order = Annotated[list[str | int], expected("a list of names")]
Share = Annotated[float, Field(ge=0, lt=1), expected("a share between 0 and 1, such as 0.2")]
TaskSizesOption = Annotated[Sizes | None, option("Classes per task.", "10,10,6")]
TestOption = Annotated[Data, option("Score on these images.", "DATA")]
ConfigOption = Annotated[PathLike | None, option("Beats the preset.", "FILE.toml")]


class Corrections(Options):
    """The run that a call builds on, and what it asks to have done to that first."""

    from_run: PathLike | None = option(
        "Go on from this run, with its settings.", "RUN", flag="--from"
    )
    merge: Paths | None = option(
        "With --from: join a run that went on from the same base.", "RUN", repeated=True
    )
    forget: Data = option("With --from: take out these images, or receipts.", "DATA")
    rename: Renames | None = option(
        "With --from: rename a class, or combine it with NEW.", "OLD=NEW", repeated=True
    )
    retire: Names | None = option("With --from: withdraw a class.", "NAME", repeated=True)

    @property
    def merges(self) -> list[PathLike]:
        return [self.merge] if isinstance(self.merge, str | os.PathLike) else [*(self.merge or ())]


class DataOptions(LessonOptions):
    """The options that are about one call's data, not about the model."""

    tasks: Integer | None = option("Split the classes into this many tasks.", "N")
    task_sizes: TaskSizesOption = None
    class_order: Order | None = option("By default the order comes from the seed.", "A,B,...")
    test: TestOption = None
    holdout: Share | None = option("With no test images: set this share aside.", "0.2")

    def as_json(self) -> dict[str, Any]:
        return dict(self) | {k: absolute(getattr(self, k)) for k in ("images", "test", "receipts")}


if TYPE_CHECKING:
    ConfigFields = Options
else:  # `config.override` checks them, with those of the file
    ConfigFields = create_model(
        "ConfigFields",
        __base__=Options,
        **{field.name: (SkipValidation[field.type], None) for field in fields(Config)},
    )


def _numbers(window: object) -> object:
    """A flag gives them as text."""
    with suppress(ValueError):
        return [*map(float, window.split(","))] if isinstance(window, str) else window
    return window


Window = Annotated[
    Literal["auto", "own"] | Annotated[list[float], Field(min_length=2, max_length=2)],
    expected("a centre and a width in Hounsfield units, such as 40,400"),
    BeforeValidator(_numbers),
]


class SettingOptions(ConfigFields):
    """Changes to the settings of the preset, of the file, or of the run that is built on."""

    epochs: SkipValidation[int | None] = option("For every task; 0 fits the heads only.", "N")
    multi_label: Flag = option("An image may have several findings, or none.")
    tile_microns: SkipValidation[TileMicronsOption] = None
    window: Window | None = option("For all CT; else from its first images.", "CENTRE,WIDTH")


class TrainOptions(SettingOptions, DataOptions, Corrections):
    config: ConfigOption = None
    resume: Flag = option("Go on after an interruption.")
    device: DeviceOption = "auto"


def absolute(data: Data) -> str | None:
    """Data in memory has no path, and must be given again."""
    return str(Path(data).absolute()) if isinstance(data, str | os.PathLike) else None
