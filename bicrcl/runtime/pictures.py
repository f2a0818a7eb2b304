"""From what a caller names to the pictures in it: a folder's files, and a file's frames."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from bicrcl.data.folders import find_images
from bicrcl.data.frames import frames_in, may_be_dicom
from bicrcl.data.options import Frames
from bicrcl.data.sample import Sample, as_sample
from bicrcl.errors import BicrclError
from bicrcl.utils.progress import log

T = TypeVar("T")


class Pictures:
    """It passes over a folder's objects that have no picture, such as reports, and counts them.

    One that is named stays, to get an error: a caller's list and its answers must line up. That
    does not hold with `pass_over`, or for all frames.
    """

    def __init__(self, frame: Frames | None, pass_over: bool = False) -> None:
        self.frame, self.pass_over = frame, pass_over or frame == "all"
        self.found = self.passed_over = 0

    def of_all(self, images: Iterable[Any]) -> Iterator[Any]:
        for image in images:
            for file in expand_folder(image):
                yield from self.of(file, in_folder=file is not image)
        self.report()

    def of(self, image: Any, in_folder: bool = False) -> list[Any]:
        sample = as_sample(image, None if self.frame == "all" else self.frame)
        pictures = [sample]
        if isinstance(sample, Sample) and sample.is_file and (self.pass_over or in_folder):
            if self.frame == "all" and sample.frame is None:
                if (count := frames_in(sample)) != 1:
                    pictures = [*map(sample.at_frame, range(count))]
            elif may_be_dicom(sample) and not frames_in(sample):
                pictures = []
        self.found += len(pictures)
        self.passed_over += not pictures
        return pictures

    def report(self) -> None:
        if self.passed_over and not self.found:
            raise BicrclError("there are only DICOM objects with no picture, such as reports")
        report_passed_over(self.passed_over)


def report_passed_over(count: int) -> None:
    if count:
        log.info("Passed over %d DICOM object%s with no picture", count, "s" * (count > 1))


def expand_folder(image: T) -> Sequence[T | str]:
    """A folder's images, at any depth and sorted by path. Anything else stands for itself."""
    if not (isinstance(image, str | os.PathLike) and os.path.isdir(image)):  # noqa: PTH112
        return [image]
    if not (found := find_images(Path(image))):
        raise BicrclError(f"{image}: holds no images")
    return found
