"""Read every image once before training, so that no fault ends a long run halfway."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, BinaryIO, cast

import numpy as np
from PIL import Image

from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import image_of
from bicrcl.data.sample import Sample
from bicrcl.errors import BicrclError, listing
from bicrcl.images import ImageError, dicom_tag, memory, picture_of, read_file
from bicrcl.images.files import opened, remembered
from bicrcl.images.formats import HEAD, is_dicom
from bicrcl.utils.iterators import map_ahead
from bicrcl.utils.progress import log, progress_bar

LEAST_CONTRAST = 8  # levels of 255


def scan_images(parts: Sequence[ImageSet], skip_unreadable: bool) -> list[ImageSet]:
    """Name all the unreadable images of all the parts at once, and warn of doubtful ones."""
    readable, problems, doubtful = _read_all(parts)
    if problems and not skip_unreadable:
        raise BicrclError(
            f"{len(problems)} images cannot be read; mend or remove them, or pass "
            f"--skip-unreadable:{listing(problems, 1000)}"
        )
    if problems:
        log.warning("skipping %d unreadable images:%s", len(problems), listing(problems, 1000))
    if doubtful:
        log.warning("%d images may not be read as you meant:%s", len(doubtful), listing(doubtful))
    return readable


def scanned(samples: Sequence[Sample]) -> list[Sample]:
    """Each with its key. One that cannot be read stays as it is, for the caller to report."""

    def with_key(sample: Sample) -> Sample:
        return sample if sample.key or isinstance(found := _scan(sample), ImageError) else found[0]

    return [*map_ahead(with_key, samples, 64)]


def check_readable(samples: Sequence[Sample]) -> None:
    """For the commands that cannot skip an image."""
    files = [sample for sample in samples if sample.is_file]
    read_whole(ImageSet(files, [""] * len(files)))


def read_whole(images: ImageSet) -> ImageSet:
    if all(images.keys):  # as receipts have
        return images
    (readable,), problems, _ = _read_all([images])
    if problems:
        raise BicrclError(f"mend or remove the images that cannot be read:{listing(problems)}")
    return readable


def with_ct_window(config: Config, images: ImageSet) -> Config:
    """The first scanned CT that a run learns fixes its window, unless that was given.

    It is the narrowest that holds each class's usual one, so it hides nothing that those show.
    """
    ends = defaultdict(list)
    for sample, label in zip(images.samples, images.labels, strict=True):
        if sample.window:
            centre, width = sample.window
            ends[label].append((centre - width / 2, centre + width / 2))
    if config.window != "auto" or not ends:
        return config
    usual = np.array([np.median(own, 0) for own in ends.values()])
    black, white = float(usual.min()), float(usual.max())
    window = (black + white) / 2, max(white - black, 1)
    log.info("All CT will be shown through the window %g,%g; --window sets another", *window)
    return replace(config, window=window)


def _read_all(parts: Sequence[ImageSet]) -> tuple[list[ImageSet], list[str], list[str]]:
    """The readable images; a line for each unreadable one; and one for each doubtful one."""
    problems, doubtful, readable = [], [], []
    with progress_bar("checking images", sum(map(len, parts))) as bar:
        for images in parts:
            samples = {}
            for row, found in enumerate(map_ahead(_scan, images.samples, 64)):
                if isinstance(found, ImageError):
                    problems.append(f"{images.samples[row]}: {found}")
                else:
                    samples[row], doubts = found
                    doubtful += [f"{samples[row]}: {'; '.join(doubts)}"] * bool(doubts)
                bar.update()
            readable.append(replace(images.take(samples), samples=[*samples.values()]))
    return readable, problems, doubtful


def _scan(sample: Sample) -> tuple[Sample, list[str]] | ImageError:
    """The sample with its key, size and patient, and any doubts of how it was read."""
    doubts: list[str] = []
    try:
        with memory.reserving():
            image, frame = image_of(sample)
            if isinstance(image, str | os.PathLike) and frame is None:
                image = read_file(image)
            picture = picture_of(image, frame, doubts.append)
            if faint := _is_nearly_one_colour(picture):
                doubts.append("it decodes to nearly one colour")
            key, patient = _key(picture), None
            if isinstance(image, str | os.PathLike):
                with opened(image) as file:
                    file_hash, first, patient = _whole_file(file)
                if key != first:
                    file_hash = _digest(file_hash, b"%d" % (frame or 0))
            else:
                content = picture if isinstance(image, Image.Image) else image
                file_hash = _digest(content if isinstance(content, bytes) else content.tobytes())
                if sample.is_file and isinstance(image, bytes):
                    patient = _patient(image, image)
            blank = faint and sample.is_file and frame is not None and bool(picture.getcolors(1))
            found: dict[str, Any] = {"key": key, "file_hash": file_hash, "patient": patient}
            found["window"] = picture.info.get("ct_window")
            return replace(sample, size=picture.size, blank=blank, **found), doubts
    except ImageError as error:
        return ImageError(str(error))  # without its traceback, which holds the whole image


@remembered
def _whole_file(file: BinaryIO) -> tuple[bytes, bytes, str | None]:
    """Its hash, its first frame's key and its patient: once for all the frames of a long loop."""
    file_hash = hashlib.file_digest(cast(Any, file), "sha256").digest()[:16]
    file.seek(0)
    return file_hash, _key(picture_of(file.name, 0)), _patient(file.name, file.read(HEAD))


def _patient(image: str | bytes, head: bytes) -> str | None:
    return dicom_tag(image, "PatientID") or "" if is_dicom(head) else None


def _key(picture: Image.Image) -> bytes:
    return _digest(b"bicrcl pixels %d %d " % picture.size, picture.tobytes())


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()[:16]


def _is_nearly_one_colour(picture: Image.Image) -> bool:
    """In every channel, but for a hundredth of the pixels at each end."""
    sample = np.asarray(picture.resize((32, 32), Image.Resampling.NEAREST)).reshape(-1, 3)
    ranked, few = np.sort(sample, 0, kind="stable"), len(sample) // 100
    return bool((ranked[-1 - few] - ranked[few]).max() < LEAST_CONTRAST)
