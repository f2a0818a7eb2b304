"""What `bicrcl-review` was started with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Settings:
    bundle: Path
    sources: list[Path]  # the incoming images, and folders of them
    run: Path
    reference: Path
    work: Path
    group_by: str | None = None  # finds an image's patient: a pattern, or a DICOM keyword
    margin: float | None = None  # the gate's, as are the next two
    new_recall: float | None = None
    allow_missing: bool = False
    device: str = "auto"
    backbone: str | None = None
    reading: dict[str, Any] = field(default_factory=dict)  # how to read `reference`

    @property
    def frame(self) -> int | None:
        return self.reading.get("frame")

    def for_update(self) -> dict[str, Any]:
        names = "run", "reference", "work", "group_by", "margin", "new_recall", "device", "backbone"
        return {name: getattr(self, name) for name in names} | self.reading
