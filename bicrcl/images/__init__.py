"""The one decoder: training, prediction and Triton all turn files into pixels here.

Export copies this folder into the Triton repository, so it imports nothing else from the package.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

import numpy as np
from PIL import Image, ImageOps

from . import memory, pillow, simd
from .decoding import AS_STORED, Decoding
from .files import ImageError, NoPicture, as_image_errors, looks_like_an_image, opened, read_file
from .formats import HEAD, SUFFIXES, is_dicom, is_tiff
from .intensity import Warn, from_array, to_grey_or_rgb

__all__ = [
    "AS_STORED",
    "SUFFIXES",
    "Decoding",
    "ImageError",
    "ImageLike",
    "NoPicture",
    "decode",
    "decode_with_size",
    "dicom_tag",
    "dicom_tags",
    "frame_count",
    "looks_like_an_image",
    "picture_of",
    "read_file",
]

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray


def decode(
    image: ImageLike,
    size: int,
    decoding: Decoding = AS_STORED,
    warn: Warn = None,
    frame: int | None = None,
) -> np.ndarray:
    """The whole image, resized with no crop, as uint8 RGB [size, size, 3].

    `warn` is told if the picture may not be the one that was meant.
    """
    return decode_with_size(image, size, decoding, warn, frame)[0]


def decode_with_size(
    image: ImageLike, size: int, decoding: Decoding, warn: Warn = None, frame: int | None = None
) -> tuple[np.ndarray, tuple[int, int]]:
    """As `decode`, with the width and the height of the whole picture."""
    with memory.reserving():
        values, whole_size = _resized(image, size, decoding, warn, frame)
    # Grey becomes RGB only now: the pixels are the same, for a third of the work.
    return values if values.ndim == 3 else np.stack([values] * 3, -1), whole_size


def picture_of(
    image: ImageLike, frame: int | None = None, warn: Warn = None, decoding: Decoding = AS_STORED
) -> Image.Image:
    """What a viewer would show, in RGB. `frame` picks from a file that holds several.

    It is reduced if `decoding` allows that.
    """
    with memory.reserving():
        return _shown(image, frame, warn, decoding)[0].convert("RGB")


def frame_count(image: ImageLike) -> int:
    """How many pictures it holds, from its headers alone. A picture may still fail to decode.

    Raises `NoPicture` for a report or the like, and `ImageError` for a slide or a damaged header.
    """
    if not isinstance(image, str | os.PathLike | bytes):
        return 1
    with as_image_errors("image"), opened(image) as file:
        return _reader(file.read(HEAD)).count_frames(file)


def dicom_tag(image: str | os.PathLike[str] | bytes, keyword: str) -> str | None:
    """One top-level attribute, such as PatientID, read without the pixels.

    None if it is blank or missing, or the file is damaged or is no DICOM file.
    """
    return dicom_tags(image, [keyword]).get(keyword)


def dicom_tags(image: str | os.PathLike[str] | bytes, keywords: Sequence[str]) -> dict[str, str]:
    """Those of several that `dicom_tag` would find, from one reading."""
    # pydicom raises many types; the decoder will name the damage.
    with suppress(Exception), opened(image) as file:
        if is_dicom(head := file.read(HEAD)):
            return _reader(head).read_tags(file, keywords)
    return {}


def _resized(
    image: ImageLike, size: int, decoding: Decoding, warn: Warn, frame: int | None
) -> tuple[np.ndarray, tuple[int, int]]:
    is_fast = decoding.resize == "simd"
    if is_fast and frame is None and isinstance(image, str | os.PathLike | bytes):
        image = read_file(image)
        if (values := simd.read_plain_jpeg(image, decoding.least_side)) is not None:
            return simd.resized(values, size), (values.shape[1], values.shape[0])
    picture, whole_size = _shown(image, frame, warn, decoding)
    if is_fast:
        return simd.resized(picture, size), whole_size
    return np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC)), whole_size


def _shown(
    image: ImageLike, frame: int | None, warn: Warn, decoding: Decoding
) -> tuple[Image.Image, tuple[int, int]]:
    """Grey or RGB, and its size had it not been reduced."""
    with as_image_errors("image"):
        picture = _open(image, frame, decoding)
        stored_size = picture.size
        width, height = picture.info.pop("whole_size", stored_size)
        if picture is image:  # the caller's, which must not change
            picture = ImageOps.exif_transpose(picture)
        else:
            ImageOps.exif_transpose(picture, in_place=True)
        whole_size = (width, height) if picture.size == stored_size else (height, width)
        return to_grey_or_rgb(picture, warn), whole_size


def _open(image: ImageLike, frame: int | None, decoding: Decoding) -> Image.Image:
    if isinstance(image, Image.Image):
        memory.PIXELS.reserve(image.width * image.height)
        return image
    if isinstance(image, np.ndarray):
        return from_array(image)
    if not isinstance(image, str | os.PathLike | bytes):
        raise ImageError(f"expected a path, bytes, PIL image or array, not {type(image).__name__}")
    if frame is not None:
        with opened(image) as file:
            reader = _reader(file.read(HEAD))
            if reader is not pillow and (picture := reader.read_frame(file, frame, decoding)):
                return picture
    data = read_file(image)
    return _reader(data).read(data, frame, decoding)


def _reader(head: bytes) -> ModuleType:
    """Each has `count_frames` and `read`. The first two are slow to import, and can `read_frame`
    without the file's others."""
    if is_dicom(head):  # it comes first, as its preamble may hold a TIFF header
        from . import dicom

        return dicom
    if is_tiff(head):
        from . import tiff

        return tiff
    return pillow
