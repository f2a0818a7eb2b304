"""From any depth and colour space to the 8-bit grey or RGB that a viewer shows."""

import contextlib
import io

import numpy as np
from PIL import Image

from .files import ImageError, check_size

WHITES = (1, 255, 1023, 4095, 16383, 65535)  # floats from 0 to 1, then the usual bit depths
LEAST_SPAN = 1 / 3


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """A file seldom says how many of its 16 bits are used, so the values have to.

    They are scaled from the smallest usual depth that holds them. If they are negative, or
    would then use only a small part of the range, they are stretched over all of it.
    """
    if values.dtype == np.uint8:
        return values
    low, high = float(values.min()), float(values.max())
    if not np.isfinite(high - low):
        raise ImageError("the image holds NaN or infinite values")
    white = next((white for white in WHITES if high <= white), None)
    if white and low >= 0 and (low == high or high - low >= LEAST_SPAN * white):
        low, high = 0, white
    return between(values, low, high)


def between(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = values.astype(np.float64)
    scaled -= black
    scaled *= 255 / (white - black or 1)
    return scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def from_array(array: np.ndarray) -> Image.Image:
    """[H, W], or [H, W, channels]: grey, grey and alpha, RGB or RGBA."""
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise ImageError(f"expected an array [H, W] or [H, W, 1 to 4], not {list(array.shape)}")
    if array.dtype.kind not in "buif":
        raise ImageError(f"expected an array of real numbers, not of {array.dtype}")
    check_size(array.shape[1], array.shape[0])
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim == 3 and array.shape[2] != 3 and array.dtype != np.uint8:
        alpha = array[:, :, -1:]
        opaque = next((white for white in WHITES if alpha.max() <= white), alpha.max())
        array = np.concatenate([to_eight_bits(array[:, :, :-1]), between(alpha, 0, opaque)], 2)
    return Image.fromarray(to_eight_bits(array))


def to_grey_or_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # Pillow would clip at 255
        picture = from_array(np.asarray(picture))
    elif picture.mode == "CMYK" and picture.info.get("icc_profile"):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):  # a viewer ignores a broken profile too
            profiles = io.BytesIO(picture.info["icc_profile"]), ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, *profiles, outputMode="RGB") or picture
    elif picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")
