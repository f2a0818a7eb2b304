"""What a study, or any other benchmark that trains models of its own, can be asked."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from bicrcl.config import FAST
from bicrcl.data.options import Count, GroupByOption, ReadingOptions
from bicrcl.run.options import ConfigOption, TaskSizesOption, TestOption
from bicrcl.runtime.options import DeviceOption
from bicrcl.utils.validation import Flag, Ordinal, option

STUDIES = "methods, ablations, adapters, order, tasks, memory, gate, authors, all; or single rows."


class TrialOptions(ReadingOptions):
    preset: str | None = option("Base settings.", "default|fast|paper")
    config: ConfigOption = None

    @property
    def settings(self) -> dict[str, Any]:
        """Keywords for `bicrcl.train`."""
        return {name: value for name, value in self.given().items() if name in ("preset", "config")}


class StudyOptions(TrialOptions):
    out: Path = option("For the results. Run again to go on after an interruption.", "FOLDER", ...)
    study: list[str] = option(STUDIES, "A,B", ("bi-crcl",))
    protocol: str | None = option("colon, blood, skin8, medmnist-sub, covid or mixed-28.", "NAME")
    tasks: Count | None = option("Without a protocol, 4 unless set.", "N")
    task_sizes: TaskSizesOption = None
    seeds: list[Ordinal] = option("Each has its own class order.", "1,2,3", ())
    backbone: list[str] = option("Repeat it to compare.", "NAME_OR_FOLDER", (), repeated=True)
    depth: int | None = option("Keep the backbone's first N blocks.", "N")
    image_size: int | None = option("Side of the input.", "PX")
    epochs: int | None = option("For every task; 0 fits the heads only.", "N")
    per_class: Count | None = option("Draw so many training images.", "N")
    test_per_class: Count | None = option("Score on so many at most.", "N")
    validation: Flag = option("Score on validation images, to choose settings.")
    last_only: Flag = option("Score only the last task.")
    test: TestOption = None
    cache: Path | None = option("For features; OUT/cache unless set.", "FOLDER")
    cache_gb: Annotated[float, Field(ge=0)] = option("The cache stops growing here.", default=20)
    device: DeviceOption = "auto"


class DepthOptions(TrialOptions):
    backbone: str | None = option("In place of the preset's.", "NAME_OR_FOLDER")
    image_size: int | None = option("Side of the input.", "PX")
    per_class: Count = option("Images to fit, and to score, at most.", "N", 200)
    device: DeviceOption = "auto"


class GateOptions(TrialOptions):
    site: list[str] = option("Also teach five a class from this site.", "DATA", (), repeated=True)
    multi_label: Flag = option("DATA is a table of several findings an image.")
    reference: Count = option("Reference images of each class.", "N", 18)
    learnt: Annotated[int, Field(ge=10)] = option("The most of a class to learn first.", "N", 100)
    draws: Count = option("Lessons of each kind.", "N", 20)
    seed: Ordinal = option("Of the parts and the lessons.", "N", 0)


class ReviewOptions(TrialOptions):
    test: TestOption = None
    only: Literal["speed", "search"] | None = option("Else both.")
    held_back: list[str] = option("The classes to search for; else each in turn.", "A,B", ())
    incoming: Annotated[int, Field(ge=100)] = option("The most images to time it on.", "N", 10_000)


class FindingsOptions(TrialOptions):
    test: Path = option("Other patients' images, to score on.", "DATA", ...)
    group_by: GroupByOption = None
    image_size: int | None = option("Side of the input.", "PX")
    tasks: Count = option("To learn the findings in.", "N", 4)
    probe: str = option("The peer's backbone, for timm.", "NAME", f"hf-hub:{FAST.backbone}")
    only: Literal["known", "tasks", "probe"] | None = option("Else all three.")
