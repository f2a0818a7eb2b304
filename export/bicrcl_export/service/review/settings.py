"""What `bicrcl-review` was started with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bicrcl_export.service.updating.options import Places, TeachingOptions


@dataclass(frozen=True)
class Settings:
    bundle: Path
    sources: list[Path]  # the incoming images, and folders of them
    run: Path
    reference: Path
    work: Path
    teaching: TeachingOptions
    reading: dict[str, Any] = field(default_factory=dict)  # how to read `reference`, and frames

    def for_update(self) -> dict[str, Any]:
        places = {name: getattr(self, name) for name in Places.model_fields}
        return places | self.teaching.given() | self.reading
