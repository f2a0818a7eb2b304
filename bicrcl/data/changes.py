"""What exports, viewers, scanners and laboratories do to an image, with no effect on its diagnosis.

Each takes and gives uint8 [height, width, 3].
"""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

DENSITIES = -np.log(np.arange(1, 257, dtype=np.float32) / 256)  # of each of a channel's levels


def jpeg(pixels: np.ndarray, quality: float, down: float = 0, right: float = 0) -> np.ndarray:
    """Its blocks begin so many pixels from the file's own, as they do once a picture is cropped."""
    top, left = int(down), int(right)
    padded = np.pad(pixels, ((top, 0), (left, 0), (0, 0)), "edge")
    return _saved(padded, "JPEG", quality=int(quality))[top:, left:]


def jpeg_2000(pixels: np.ndarray, ratio: float) -> np.ndarray:
    """In so many times fewer bytes than its pixels take."""
    colour = is_colour(pixels)
    options = {"quality_layers": [ratio], "irreversible": True, "mct": int(colour)}
    return _saved(pixels if colour else pixels[..., 0], "JPEG2000", **options)


def shrunk(pixels: np.ndarray, share: float) -> np.ndarray:
    """To that share of its width and its height."""
    size = [max(round(side * share), 1) for side in pixels.shape[1::-1]]
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def sharpened(pixels: np.ndarray, radius: float, percent: float) -> np.ndarray:
    mask = ImageFilter.UnsharpMask(radius, int(percent), threshold=0)
    return np.asarray(Image.fromarray(pixels).filter(mask))


def exposed(pixels: np.ndarray, gamma: float, red: float, green: float, blue: float) -> np.ndarray:
    """Raised to a power, and then with a gain for each channel."""
    levels = np.outer([red, green, blue], 255 * (np.arange(256) / 255) ** gamma)
    return np.asarray(Image.fromarray(pixels).point(levels.round().clip(0, 255).ravel().tolist()))


def stained(pixels: np.ndarray, *mix: float) -> np.ndarray:
    """Its optical densities are mixed by a 3 × 3 matrix, as by other dyes. Grey has no stain."""
    if not is_colour(pixels):
        return pixels
    densities = DENSITIES[pixels] @ np.reshape(mix, (3, 3)).astype(np.float32).T
    return (256 * np.exp(-densities) - 1).round().clip(0, 255).astype(np.uint8)


def is_colour(pixels: np.ndarray) -> bool:
    return any((pixels[..., 0] != pixels[..., channel]).any() for channel in (1, 2))


def _saved(pixels: np.ndarray, kind: str, **options: Any) -> np.ndarray:
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return np.asarray(Image.open(file).convert("RGB"))
