"""The fast way from a file to pixels, for models whose setting `resize` is "simd"."""

import importlib

import numpy as np

from .files import MAX_PIXELS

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


def read_plain_jpeg(data: bytes) -> np.ndarray | None:
    """What Pillow would give, with no copies on the way; None if there is more to the file."""
    import imagecodecs

    if not (data.startswith(b"\xff\xd8\xff\xe0") and data.endswith(b"\xff\xd9")):
        return None
    at, plain = 2, False
    while len(head := data[at : at + 10]) == 10 and head[0] == 0xFF:
        if head[1] == START_OF_SCAN and plain:
            try:
                return imagecodecs.jpeg8_decode(data)
            except imagecodecs.Jpeg8Error:
                break
        if head[1] == BASELINE and not plain:
            pixels = int.from_bytes(head[5:7]) * int.from_bytes(head[7:9])
            plain = head[4] == 8 and 0 < pixels <= MAX_PIXELS and head[9] in (1, 3)
        elif head[1] not in HARMLESS:
            break
        at += 2 + int.from_bytes(head[2:4])
    return None


def resized(values: np.ndarray, size: int) -> np.ndarray:
    """Grey or RGB, by Pillow's bicubic filter in 16-bit integers: the same on every CPU."""
    import cykooz_resizer as simd

    height, width, *channels = values.shape
    kind = simd.PixelType.U8x3 if channels else simd.PixelType.U8
    bicubic = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.catmull_rom))
    resizer, source = simd.Resizer(), simd.ImageData(width, height, kind, values.tobytes())
    # The width first, as Pillow mostly does. Each pass rounds and clips, so the order shows.
    for rows in (height, size):
        resizer.resize(source, target := simd.ImageData(size, rows, kind), bicubic)
        source = target
    return np.frombuffer(source.get_buffer(), np.uint8).reshape(size, size, *channels)
