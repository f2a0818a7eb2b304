"""Files that hold no picture, such as DICOM's reports, and files that hold many."""

import os
from dataclasses import replace
from functools import partial
from itertools import chain

from bicrcl.data.imageset import ImageSet, own_group
from bicrcl.data.options import Reading
from bicrcl.data.sample import Sample
from bicrcl.errors import BicrclError
from bicrcl.images import SUFFIXES, ImageError, NoPicture, frame_count
from bicrcl.utils.iterators import map_ahead
from bicrcl.utils.progress import log

NOT_DICOM = SUFFIXES - {".dcm", ".dicom"}


def pictures_in(sample: Sample, every_frame: bool = False) -> list[Sample]:
    """None for an object with no picture. A file of one frame stands for itself."""
    divisible = every_frame and sample.is_file and sample.frame is None
    if not (divisible or _may_be_dicom(sample)):
        return [sample]
    try:
        count = frame_count(str(sample))
    except NoPicture:
        return []
    except ImageError:  # it is named when its pixels are read
        return [sample]
    return [*map(sample.at_frame, range(count))] if divisible and count != 1 else [sample]


def only_pictures(
    parts: dict[str, ImageSet], reading: Reading, where: object
) -> dict[str, ImageSet]:
    found = {}
    for name, images in parts.items():
        rows = [row for row, sample in enumerate(images.samples) if _may_be_dicom(sample)]
        pictures = map_ahead(pictures_in, (images.samples[row] for row in rows), 64)
        none = {row for row, some in zip(rows, pictures, strict=True) if not some}
        reading.passed_over["DICOM objects with no picture"] += len(none)
        if len(none) < len(images) or not images:
            found[name] = images.take(row for row in range(len(images)) if row not in none)
    if not found:
        raise BicrclError(f"{where}: holds only DICOM objects with no picture, such as reports")
    return found


def every_frame(images: ImageSet) -> ImageSet:
    """A file's frames are much alike, so they stay in one group."""
    frames = [*map_ahead(partial(pictures_in, every_frame=True), images.samples, 64)]
    if all(len(own) == 1 for own in frames):
        return images
    grouped = replace(images, groups=images.groups or [*map(own_group, images.samples)])
    rows = (row for row, own in enumerate(frames) for _ in own)
    return replace(grouped.take(rows), samples=[*chain.from_iterable(frames)])


def without_blank_frames(images: ImageSet) -> ImageSet:
    """Of scanned images. Stacks of every class may be padded with the same black frame."""
    if count := sum(sample.blank for sample in images.samples):
        log.info("Leaving out %d frames that are all one colour", count)
    return images.take(row for row, sample in enumerate(images.samples) if not sample.blank)


def _may_be_dicom(sample: Sample) -> bool:
    return sample.is_file and os.path.splitext(str(sample))[1].lower() not in NOT_DICOM  # noqa: PTH122
