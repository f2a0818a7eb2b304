"""One image, by reference: where it lies, which part of it is meant, and in which view."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from bicrcl.data.views import View
from bicrcl.images.decoding import Window
from bicrcl.slides.slide import Slide

TILE = re.compile(r"(.+)#xywh=(\d{1,9}),(\d{1,9}),([1-9]\d{0,8}),([1-9]\d{0,8})")  # its name


class Stack(Protocol):
    """Images that are not files of their own, such as an `.npz` file's, or a program's."""

    path: Path
    name: str

    def read(self, index: int) -> Any: ...


class Region(NamedTuple):
    """In the pixels of the whole image."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class Sample:
    """Two samples are equal if they name the same pixels in the same way."""

    file: str | Stack | Slide
    frame: int | None = None  # which of its images, where the file holds several
    region: Region | None = None
    view: View = ()
    # Scanning finds the rest. The key is of the decoded pixels, so it stays when a file is saved
    # again. It opens the image's sealed rows, so it is a secret: only a receipt may hold it.
    key: bytes = field(default=b"", compare=False, repr=False)
    file_hash: bytes = field(default=b"", compare=False, repr=False)  # of the bytes as they lie
    patient: str | None = field(default=None, compare=False, repr=False)  # None unless DICOM
    size: tuple[int, int] = field(default=(0, 0), compare=False)  # its width and height
    blank: bool = field(default=False, compare=False)  # a file's frame that is all one colour
    window: Window | None = field(default=None, compare=False)  # None unless it is a slice of CT

    def __str__(self) -> str:
        if isinstance(file := self.file, Slide):
            return f"{file.path}#xywh={','.join(map(str, self.region or ()))}"
        return file if isinstance(file, str) else f"{file.path}:{file.name}[{self.frame}]"

    @property
    def is_file(self) -> bool:
        return isinstance(self.file, str)

    @property
    def slide(self) -> Path | None:
        """The one that it is a tile of."""
        return self.file.path if isinstance(self.file, Slide) else None

    def at_frame(self, frame: int | None) -> "Sample":
        """The same file, with the frame to take if it holds several."""
        return replace(self, frame=frame) if self.is_file and frame is not None else self


def as_sample(image: Any, frame: int | None = None) -> Any:
    """A path becomes a sample. An image in memory stands for itself."""
    if isinstance(image, str | os.PathLike):
        return Sample(os.fspath(image), frame)
    return image.at_frame(frame) if isinstance(image, Sample) else image


def path_of(image: Any) -> str | None:
    """What an answer calls it. An image in memory has no name."""
    return str(image) if isinstance(image, Sample | str | os.PathLike) else None
