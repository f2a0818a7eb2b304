"""The fast way from a file to pixels, for models whose setting `resize` is "simd"."""

import importlib

import numpy as np
from PIL import Image

from . import memory
from .files import MAX_PIXELS
from .formats import jpeg_segments
from .wavelet import halvings

PACKAGE = "cykooz_resizer"
BASELINE, START_OF_SCAN = 0xC0, 0xDA
# JFIF's header, a colour profile, a comment and the tables. EXIF and Adobe's are not among them.
HARMLESS = {0xE0, 0xE2, 0xFE, 0xDB, 0xC4, 0xDD}


def available() -> bool:
    """The resizer has no wheel for Linux on Arm, so there it is not installed unasked."""
    try:
        return all(map(importlib.import_module, (PACKAGE, "imagecodecs")))
    except ImportError:
        return False


def read_plain_jpeg(data: bytes, least_side: int | None = None) -> np.ndarray | None:
    """What Pillow would give, with no copies on the way; None if there is more to the file."""
    import imagecodecs

    if not (data.startswith(b"\xff\xd8\xff\xe0") and data.endswith(b"\xff\xd9")):
        return None
    pixels, plain = 0, False
    for head in jpeg_segments(data):
        if head[1] == START_OF_SCAN and plain:
            memory.PIXELS.reserve(pixels)
            try:
                return imagecodecs.jpeg8_decode(data)
            except imagecodecs.Jpeg8Error:
                break
        if head[1] == BASELINE and not plain:
            shape = int.from_bytes(head[5:7]), int.from_bytes(head[7:9])
            if halvings(shape, least_side):  # only Pillow can decode at a scale
                break
            pixels = shape[0] * shape[1]
            plain = head[4] == 8 and 0 < pixels <= MAX_PIXELS and head[9] in (1, 3)
        elif head[1] not in HARMLESS:
            break
    return None


def resized(image: np.ndarray | Image.Image, size: int) -> np.ndarray:
    """Grey or RGB, by Pillow's bicubic filter in 16-bit integers: the same on every CPU."""
    import cykooz_resizer as simd

    if isinstance(image, Image.Image):
        (width, height), colour = image.size, image.mode == "RGB"
    else:
        (height, width), colour = image.shape[:2], image.ndim == 3
    kind = simd.PixelType.U8x3 if colour else simd.PixelType.U8
    bicubic = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.catmull_rom))
    resizer, narrow = simd.Resizer(), []
    # The width first, as Pillow mostly does. Each pass rounds and clips, so the order shows.
    for rows in memory.strips(height, width):
        count = rows.stop - rows.start
        source = simd.ImageData(width, count, kind, _bytes_of(image, rows))
        resizer.resize(source, target := simd.ImageData(size, count, kind), bicubic)
        narrow.append(target)
    if len(narrow) > 1:
        target = simd.ImageData(size, height, kind, b"".join(n.get_buffer() for n in narrow))
    resizer.resize(target, square := simd.ImageData(size, size, kind), bicubic)
    return np.frombuffer(square.get_buffer(), np.uint8).reshape((size, size, 3)[: 2 + colour])


def _bytes_of(image: np.ndarray | Image.Image, rows: slice) -> bytes:
    if isinstance(image, np.ndarray):
        return image[rows].tobytes()
    box = (0, rows.start, image.width, rows.stop)
    return (image if box == (0, 0, *image.size) else image.crop(box)).tobytes()
