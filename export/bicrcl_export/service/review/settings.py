"""What `bicrcl-review` was started with."""

from pathlib import Path
from typing import Any

from pydantic import Field

from bicrcl_export.service.updating.options import Places, TeachingOptions


class Settings(TeachingOptions, Places):
    bundle: Path
    sources: list[Path]  # the incoming images, and folders of them
    reading: dict[str, Any] = Field(default_factory=dict)  # how to read `reference`

    @property
    def frame(self) -> int | None:
        return self.reading.get("frame")

    def for_update(self) -> dict[str, Any]:
        return self.given(Places) | self.given(TeachingOptions) | self.reading
