"""The one decoder: training, prediction and Triton all turn files into pixels here.

Export copies this folder into the Triton repository, so it imports nothing else from the package.
"""

import io
import os

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from . import simd
from .files import (
    FORMATS,
    MAX_PIXELS,
    SUFFIXES,
    Frame,
    ImageError,
    check_size,
    is_dicom,
    is_tiff,
    looks_like_an_image,
    pick_frame,
    read_file,
)
from .intensity import from_array, to_grey_or_rgb

__all__ = [
    "SUFFIXES",
    "Frame",
    "ImageError",
    "ImageLike",
    "decode",
    "looks_like_an_image",
    "picture_of",
    "read_file",
]

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
ORIENTATION = 0x0112


def decode(image: ImageLike, size: int, resize: str = "pillow") -> np.ndarray:
    """The whole image, resized with no crop, as uint8 RGB [size, size, 3]."""
    if resize == "simd":
        values = simd.resized(_values(image), size)
    else:
        picture = _shown(image, _frame_of(image))
        values = np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC))
    # Grey becomes RGB only now: the pixels are the same, for a third of the work.
    return values if values.ndim == 3 else np.stack([values] * 3, -1)


def picture_of(image: ImageLike, frame: int | None = None) -> Image.Image:
    """What a viewer would show, in RGB. `frame` picks from a file that holds several."""
    return _shown(image, _frame_of(image, frame)).convert("RGB")


def _frame_of(image: ImageLike, otherwise: int | None = None) -> int | None:
    return image.frame if isinstance(image, Frame) else otherwise


def _values(image: ImageLike) -> np.ndarray:
    frame = _frame_of(image)
    if isinstance(image, str | os.PathLike | bytes):
        image = read_file(image)
        if (values := simd.read_plain_jpeg(image)) is not None:
            return values
    return np.asarray(_shown(image, frame))


def _shown(image: ImageLike, frame: int | None) -> Image.Image:
    """Grey or RGB."""
    try:
        picture = _open(image, frame)
        if picture is image:  # the caller's, which must not change
            picture = ImageOps.exif_transpose(picture)
        else:
            ImageOps.exif_transpose(picture, in_place=True)
        return to_grey_or_rgb(picture)
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"the image is far over {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # the codecs raise many types for a damaged file
        raise ImageError(f"damaged image: {error}") from error


def _open(image: ImageLike, frame: int | None) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray):
        return from_array(image)
    if not isinstance(image, str | os.PathLike | bytes):
        raise ImageError(f"expected a path, bytes, PIL image or array, not {type(image).__name__}")
    data = read_file(image)
    # DICOM comes first: its preamble may hold a TIFF header.
    if is_dicom(data):
        from .dicom import read_dicom

        return read_dicom(data, frame)
    if is_tiff(data):
        from .tiff import read_deep_tiff

        picture, frame, orientation = read_deep_tiff(data, frame)
        if picture is not None:
            picture.getexif()[ORIENTATION] = orientation
            return picture
    return _with_pillow(data, frame)


def _with_pillow(data: bytes, frame: int | None) -> Image.Image:
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ImageError(
            f"not an image in a supported format ({', '.join(FORMATS)}, DICOM)"
        ) from None
    # A camera's MPO file is a JPEG with previews attached, not a stack.
    frames = 1 if picture.format == "MPO" else getattr(picture, "n_frames", 1)
    if frames > 1:
        picture.seek(pick_frame(f"a {picture.format}", frames, frame))
    check_size(*picture.size)
    try:
        picture.load()
    except OSError as error:
        cause = "truncated" if "truncated" in str(error).lower() else "damaged"
        raise ImageError(f"{cause} {picture.format}") from error
    if (
        picture.format == "PNG"
        and data[24] == 16
        and picture.mode.startswith("RGB")
        and frames == 1
    ):
        import imagecodecs  # Pillow keeps only the top 8 bits, which turns 12-bit colour black

        deep = from_array(imagecodecs.png_decode(data))
        deep.getexif()[ORIENTATION] = picture.getexif().get(ORIENTATION, 1)
        return deep
    return picture
