"""From what a caller names to the pictures in it: a list's items, their files, and their frames."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image

from bicrcl.data.datasets import is_table, read_rows
from bicrcl.data.folders import expand_folder
from bicrcl.data.frames import pictures_in
from bicrcl.data.grouping import Grouping
from bicrcl.data.options import Frames, TableOptions
from bicrcl.data.sample import Sample, as_sample
from bicrcl.data.sources.objects import is_tensor
from bicrcl.errors import BicrclError
from bicrcl.images.files import DISC_INDEX, head_of
from bicrcl.images.formats import is_dicom_index
from bicrcl.utils.progress import log
from bicrcl.utils.validation import expected

Groups = Annotated[
    str | Sequence[str | int], expected("a column, a pattern, or a name for each image")
]


class Pictures:
    """It passes over a folder's objects that have no picture, such as reports, and counts them.

    One that is named stays, to get an error: a caller's list and its answers must line up. That
    does not hold with `pass_over`, or for all frames, but always does for a table's rows.
    `table` are the fields of `TableOptions`.
    """

    def __init__(
        self, data: Any, frame: Frames | None, pass_over: bool = False, **table: Any
    ) -> None:
        self._data, self._frame, self._table = data, frame, TableOptions(**table)
        self._pass_over = pass_over or frame == "all"
        self.passed_over = 0

    def __iter__(self) -> Iterator[Any]:
        images, _ = read_rows(self._data, self._table, self._frame, None)
        return chain.from_iterable(self._by_file(_as_many(images)))

    def grouped(self, groups: Groups, classes: list[str]) -> tuple[list[Any], list[str]]:
        """Every picture, and the name of its group."""
        rule = groups if isinstance(groups, str) else None
        images, column = read_rows(self._data, self._table, self._frame, rule)
        files, groups = [*self._by_file(_as_many(images))], column or groups
        pictures = [*chain.from_iterable(files)]
        if isinstance(groups, str):
            grouping = Grouping(groups)
            return pictures, grouping.of_all([*map(grouping.file_of, pictures)], classes)
        if len(groups) != len(files):
            raise BicrclError(f"there are {len(files)} images, but {len(groups)} groups")
        return pictures, [str(name) for name, own in zip(groups, files, strict=True) for _ in own]

    def _by_file(self, images: Iterable[Any]) -> Iterator[list[Any]]:
        found, every, indexes = 0, self._frame == "all", []
        cause = "there are only DICOM objects with no picture, such as reports"
        for image in images:
            for file in expand_folder(image):
                sample = as_sample(file, None if self._frame == "all" else self._frame)
                may_pass = isinstance(sample, Sample) and (self._pass_over or file is not image)
                pictures = pictures_in(sample, every) if may_pass else [sample]
                pictures = pictures or [sample] * is_table(self._data)
                found += len(pictures)
                self.passed_over += not pictures
                if not pictures and is_dicom_index(head_of(Path(str(sample)))):
                    indexes.append(f"{sample}: {DISC_INDEX}")
                yield pictures
        if self.passed_over and not found:
            raise BicrclError(indexes[0] if indexes else cause)
        for index in indexes:  # a list of a disc's files has it too
            log.warning("%s", index)
        report_passed_over(self.passed_over)


def report_passed_over(count: int) -> None:
    if count:
        log.info("Passed over %d DICOM object%s with no picture", count, "s" * (count > 1))


def _as_many(images: Any) -> Iterable[Any]:
    if isinstance(images, np.ndarray) and images.dtype.kind in "OU":  # paths, or several sizes
        return images.ravel().tolist()
    if isinstance(images, np.ndarray) or is_tensor(images):
        return images if images.ndim == 4 else [images]
    if isinstance(images, str | os.PathLike | bytes | Image.Image):
        return [images]
    # These can be iterated, but would give keys, lines, numbers, a table's columns or planes.
    if not isinstance(images, Mapping | io.IOBase | bytearray) and getattr(images, "ndim", 1) == 1:
        with contextlib.suppress(TypeError):
            return iter(images)
    raise BicrclError(
        "images must be a path, bytes, a PIL image, an array, a list of those or a table, "
        f"not {type(images).__name__}"
    )
