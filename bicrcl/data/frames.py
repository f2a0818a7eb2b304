"""Files that hold no picture, such as DICOM's reports, and files that hold many."""

import os
from dataclasses import replace

from bicrcl.data.imageset import ImageSet, own_group
from bicrcl.data.options import Reading
from bicrcl.data.sample import Sample
from bicrcl.errors import BicrclError
from bicrcl.images import SUFFIXES, ImageError, NoPicture, frame_count
from bicrcl.utils.iterators import map_ahead
from bicrcl.utils.progress import log

NOT_DICOM = SUFFIXES - {".dcm", ".dicom"}


def only_pictures(
    parts: dict[str, ImageSet], reading: Reading, where: object
) -> dict[str, ImageSet]:
    found = {}
    for name, images in parts.items():
        rows = [row for row, sample in enumerate(images.samples) if may_be_dicom(sample)]
        counts = map_ahead(frames_in, (images.samples[row] for row in rows), 64)
        none = {row for row, count in zip(rows, counts, strict=True) if not count}
        reading.passed_over["DICOM objects with no picture"] += len(none)
        if len(none) < len(images) or not images:
            found[name] = (
                images.take(r for r in range(len(images)) if r not in none) if none else images
            )
    if not found:
        raise BicrclError(f"{where}: holds only DICOM objects with no picture, such as reports")
    return found


def every_frame(images: ImageSet) -> ImageSet:
    """A file's frames are much alike, so they stay in one group."""
    counts = list(map_ahead(frames_in, images.samples, 64))
    if max(counts, default=1) == 1:
        return images
    grouped = replace(images, groups=images.groups or [*map(own_group, images.samples)])
    samples = [
        sample.at_frame(frame if count > 1 else None)
        for sample, count in zip(images.samples, counts, strict=True)
        for frame in range(count)
    ]
    rows = (row for row, count in enumerate(counts) for _ in range(count))
    return replace(grouped.take(rows), samples=samples)


def without_blank_frames(images: ImageSet) -> ImageSet:
    """Of scanned images. Stacks of every class may be padded with the same black frame."""
    if count := sum(sample.blank for sample in images.samples):
        log.info("Leaving out %d frames that are all one colour", count)
    return images.take(row for row, sample in enumerate(images.samples) if not sample.blank)


def may_be_dicom(sample: Sample) -> bool:
    return sample.is_file and os.path.splitext(str(sample))[1].lower() not in NOT_DICOM  # noqa: PTH122


def frames_in(sample: Sample) -> int:
    try:
        return frame_count(str(sample)) if sample.is_file else 1
    except NoPicture:
        return 0
    except ImageError:  # it is named when its pixels are read
        return 1
