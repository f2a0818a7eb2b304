"""TIFF with more than 8 bits, much of which Pillow cannot open, or opens wrongly."""

import io
import logging
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps

from .files import MAX_PIXELS, ImageError, check_size, pick_frame
from .intensity import from_array

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2
ALPHA = (1, 2)  # kinds of extra sample

logging.getLogger("tifffile").disabled = True  # its messages quote the file's tags


def read_deep_tiff(data: bytes, frame: int | None) -> tuple[Image.Image | None, int, int]:
    """The picture, or None if Pillow is to read it; the frame; and its EXIF orientation."""
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        if not (frames := len(file.pages)):
            raise ImageError("truncated TIFF")
        first: Any = file.pages[0]
        slide = first.is_svs or first.is_ndpi or (first.is_tiled and (frames > 1 or first.subifds))
        kind = "a whole-slide image" if slide else "a TIFF stack"
        index = pick_frame(kind, frames, frame) if slide or frames > 1 else 0
        page: Any = file.pages[index]
        check_size(page.imagewidth, page.imagelength)
        check_size(page.tilewidth, page.tilelength * max(page.tiledepth, 1))
        alphas = sum(kind in ALPHA for kind in page.extrasamples)
        channels = page.samplesperpixel - alphas
        if page.imagedepth > 1 or (page.photometric <= BLACK_IS_ZERO and channels not in (1, 3)):
            raise ImageError("a TIFF volume, or one of several channels; save one as an image")
        if np.max(page.bitspersample) <= 8 and page.sampleformat == 1:
            return None, index, 1
        if page.photometric > RGB or page.size > 4 * MAX_PIXELS or page.samplesperpixel > 4:
            raise ImageError("a TIFF of over 8 bits must be grey or RGB")
        if any(
            at + n > len(data) for at, n in zip(page.dataoffsets, page.databytecounts, strict=False)
        ):
            raise ImageError("truncated TIFF")
        values = page.asarray(maxworkers=1)
        values = np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values
        picture = from_array(values[..., :3] if channels > 3 else values)
        if page.photometric == WHITE_IS_ZERO:
            picture = ImageOps.invert(picture.convert("L"))
        return picture, index, int(page.tags.valueof("Orientation", 1))
