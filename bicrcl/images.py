"""The one decoder: training, prediction and Triton all turn files into pixels here.

Export copies this file into the Triton repository, so it imports only NumPy and Pillow.
"""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".jp2", ".ppm", ".pgm"}
    | {".dcm"}  # listed so that these are refused by name, not passed over in silence
)
MAX_PIXELS = 80_000_000
MAX_BYTES = 256 * 2**20

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray


class ImageError(ValueError):
    """An image cannot be read. The message is the cause; the caller knows the name."""


def decode(image: ImageLike, size: int) -> np.ndarray:
    """The whole image, resized with no crop, as uint8 RGB [size, size, 3]."""
    return np.asarray(picture_of(image).resize((size, size), Image.Resampling.BICUBIC))


def picture_of(image: ImageLike) -> Image.Image:
    """What a viewer would show, in RGB."""
    try:
        return _to_rgb(_open(image))
    except ImageError:
        raise
    except Exception as error:  # Pillow's plugins raise many types for a damaged file
        raise ImageError(getattr(error, "strerror", None) or f"damaged image: {error}") from error


def read_file(image: str | os.PathLike[str] | bytes) -> bytes:
    """Its content, if that is of a size that an image can have."""
    try:
        length = len(image) if isinstance(image, bytes) else Path(image).stat().st_size
        if length > MAX_BYTES:
            raise ImageError(f"{length:,} bytes is over the limit of {MAX_BYTES:,}")
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
    except OSError as error:
        raise ImageError(error.strerror or str(error)) from error
    if not data:
        raise ImageError("empty file")
    return data


def _open(image: ImageLike) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if not isinstance(image, str | os.PathLike | bytes):
        raise ImageError(f"expected a path, bytes, PIL image or array, not {type(image).__name__}")
    data = read_file(image)
    if data[128:132] == b"DICM":
        raise ImageError("DICOM is not supported; convert it to PNG")
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ImageError(f"not an image in a supported format ({', '.join(FORMATS)})") from None
    except Image.DecompressionBombError:
        raise ImageError(f"the image is far over {MAX_PIXELS:,} pixels") from None
    if picture.width * picture.height > MAX_PIXELS:
        raise ImageError(f"{picture.width} x {picture.height} is over {MAX_PIXELS:,} pixels")
    # A camera's MPO file is a JPEG with previews attached, not a stack.
    if picture.format != "MPO" and getattr(picture, "n_frames", 1) > 1:
        raise ImageError(f"{picture.format} with several frames; save one frame as an image")
    try:
        picture.load()
    except OSError as error:
        cause = "truncated" if "truncated" in str(error).lower() else "damaged"
        raise ImageError(f"{cause} {picture.format}") from error
    return picture


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ImageError(f"expected an array [H, W] or [H, W, 1, 3 or 4], not {list(array.shape)}")
    if array.dtype != np.uint8:
        raise ImageError(f"expected an array of uint8, not {array.dtype}; scale it to 0-255")
    return Image.fromarray(array)


def _to_rgb(picture: Image.Image) -> Image.Image:
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):
        # Pillow would clip at 255, which turns a 12-bit image white.
        values = np.asarray(picture, dtype=np.float64)
        if not np.isfinite(values).all():
            raise ImageError("the image holds NaN or infinite values")
        values = (values - values.min()) * (255 / (np.ptp(values) or 1))
        picture = Image.fromarray(values.round().astype(np.uint8))
    elif picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")
